"""A PGMQ that an administrator has installed, used by an ordinary role."""

import itertools
from contextlib import closing

import pytest

from pgflowq import App, SchemaError
from pgflowq.db.database import Database
from tests.support.servers import query
from tests.support.workers import Worker

# No registry has PGMQ 1.5 itself. This is the shape of all that we use of it, and since it has no
# function, none can be called that only the extension's owner may call.
SHAPE_OF_1_5 = """
    create schema pgmq;
    create table pgmq.meta (
        queue_name varchar unique not null, is_partitioned boolean not null,
        is_unlogged boolean not null, created_at timestamptz not null default now()
    );
    create type pgmq.message_record as (
        msg_id bigint, read_ct integer, enqueued_at timestamptz, vt timestamptz, message jsonb,
        headers jsonb
    );
"""
AS_EXTENSION = """
    insert into pg_extension (oid, extname, extowner, extnamespace, extrelocatable, extversion)
    values (4000000000, 'pgmq', 10, 'pgmq'::regnamespace, false, %s)
"""
LAYOUT = """
    select attname, atttypid, attnotnull, attidentity, pg_get_expr(adbin, adrelid)
    from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
    where attrelid = %s::regclass and attnum > 0 order by 1
"""

_numbers = itertools.count()
app = App()


@app.task
def echo(value: int) -> int:
    return value


def hosted_database(cluster, version):
    """The URLs of the administrator and of the database's owner."""
    name = f"hosted{next(_numbers)}"
    query(cluster.url(), f"create role {name} login")
    query(cluster.url(), f"create database {name} owner {name} template template0")
    admin = cluster.url(name)
    query(admin, SHAPE_OF_1_5)
    query(admin, AS_EXTENSION, version)
    owner = admin.replace("postgres@", f"{name}@")
    with pytest.raises(SchemaError, match="may not create queues") as refusal:
        Database(owner).migrate()
    query(admin, str(refusal.value).partition("run: ")[2])
    return admin, owner


def test_an_ordinary_role_creates_uses_and_drops_a_queue(cluster):
    admin, owner = hosted_database(cluster, "1.5.1")
    app.configure(database_url=owner)
    with closing(app):
        run = echo.delay(3)
        with Worker(f"{__name__}:app", owner, "-c", 1, "--burst") as worker:
            assert worker.wait() == 0
        assert run.get(timeout=0) == 3
    assert query(admin, "select queue_name from pgmq.meta") == [("default",)]
    for existed in (True, False):
        assert query(owner, "select pgflowq.drop_queue('default')") == [(existed,)]
    assert query(admin, "select tablename from pg_tables where schemaname = 'pgmq'") == [("meta",)]
    assert query(admin, "select queue_name from pgmq.meta") == []


@pytest.mark.parametrize("version", ["1.4.4", "2.0.0"])
def test_another_version_is_refused_by_name(cluster, version):
    _, owner = hosted_database(cluster, version)
    with pytest.raises(SchemaError, match=f"has PGMQ {version}.*works with PGMQ 1.5 and"):
        Database(owner).migrate()


def test_our_queues_are_what_pgmq_would_have_made(sql):
    sql("select pgflowq.ensure_queue('ours', 'celery'), pgmq.create('theirs')")
    assert set(sql(LAYOUT, "pgmq.q_ours")) > set(sql(LAYOUT, "pgmq.q_theirs"))
    assert sql(LAYOUT, "pgmq.a_ours") == sql(LAYOUT, "pgmq.a_theirs")
    sql("select pgmq.send('ours', '7')")
    assert sql("select message from pgmq.set_vt('ours', 1, 0)") == [(7,)]
    assert sql("select pgmq.archive('ours', msg_id) from pgmq.read('ours', 0, 1)") == [(True,)]
    assert sql("select pgmq.drop_queue('ours')") == [(True,)]
