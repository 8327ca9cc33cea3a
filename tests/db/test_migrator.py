import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from click.testing import CliRunner

from pgflowq import App, SchemaError
from pgflowq.cli import main
from pgflowq.db import migrator
from pgflowq.db.cluster import find_binaries
from pgflowq.db.database import Database
from tests.support.waiting import wait_until_blocked

FILES = sorted(migrator.SCHEMA_DIRECTORY.glob("migrations/*.sql"))
MIGRATIONS = [path.stem for path in FILES if not path.stem.endswith(".before")]
FUNCTIONS = """
    select pg_get_functiondef(oid) from pg_proc
    where pronamespace = 'pgflowq'::regnamespace order by 1
"""


@pytest.fixture
def url(empty_url):
    return empty_url


def has_schema(sql):
    return sql("select to_regnamespace('pgflowq') is not null") == [(True,)]


def test_of_many_that_start_at_once_one_migrates_and_all_succeed(url, sql):
    with ThreadPoolExecutor(16) as threads, psycopg.connect(url) as rival:
        rival.execute(migrator.SQL["lock_and_configure"])
        results = [threads.submit(Database(url).migrate) for _ in range(16)]
        wait_until_blocked(sql, 16)
    assert sorted(result.result() for result in results) == [[]] * 15 + [MIGRATIONS]
    assert Database(url).migrate() == []


def test_a_migration_that_fails_leaves_nothing(url, sql):
    sql("create schema pgflowq; create table pgflowq.runs ()")
    with pytest.raises(SchemaError, match=r'changed nothing: relation "runs" already exists'):
        Database(url).migrate()
    assert sql("select to_regnamespace('pgmq'), to_regclass('pgflowq.queues')") == [(None, None)]


def test_the_printed_sql_gives_the_same_schema_through_psql(url, sql, module_url):
    script = CliRunner().invoke(main, ["migrate", "--sql"]).stdout
    psql = [find_binaries() / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=script, text=True, check=True, stdout=subprocess.DEVNULL)
    assert Database(url).migrate() == []
    with psycopg.connect(module_url) as migrated:
        assert sql(FUNCTIONS) == migrated.execute(FUNCTIONS).fetchall()


def test_pgmq_below_1_5_is_refused(url, sql):
    sql("""
        create schema pgmq;
        create table pgmq.meta (queue_name varchar);
        create type pgmq.message_record as (
            msg_id bigint, read_ct integer, enqueued_at timestamptz, vt timestamptz, message jsonb
        );
    """)
    with pytest.raises(SchemaError, match=r"older than 1\.5.*ALTER EXTENSION"):
        Database(url).migrate()
    assert not has_schema(sql)


def test_a_pgmq_that_is_there_keeps_its_messages(url, sql):
    sql(migrator.packaged_pgmq())
    sql("select pgmq.create('theirs'); select pgmq.send('theirs', '7')")
    Database(url).migrate()
    assert sql("select message from pgmq.read('theirs', 0, 1)") == [(7,)]


def test_first_use_sets_up_an_empty_database_and_refuses_an_old_or_a_new_one(url, sql):
    app = App(url)
    assert not has_schema(sql)
    assert app.list_runs() == []
    app.close()
    assert has_schema(sql)

    sql("delete from pgflowq.migrations where version = %s", migrator.code_version())
    with pytest.raises(SchemaError, match="pgflowq migrate"):
        App(url).list_runs()
    sql("insert into pgflowq.migrations (version, name, oldest_client) values (999, 'next', 999)")
    with pytest.raises(SchemaError, match="too new"):
        App(url).list_runs()
