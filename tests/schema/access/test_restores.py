"""A database that is moved with `--no-owner --no-acl`, as hosted services say to."""

import itertools
import subprocess
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
from click.testing import CliRunner

from pgflowq import App
from pgflowq.cli import main
from pgflowq.db import migrator
from pgflowq.db.cluster import find_binaries
from tests.support.servers import query

_numbers = itertools.count()

OPEN_SCHEMAS = """
    select distinct pronamespace::regnamespace::text from pg_proc
    where pronamespace::regnamespace::text ~ '^(pgflowq|pgmq)'
        and has_function_privilege('public', oid, 'execute')
"""
CANCEL = "select pgflowq.cancel_run(run_id) from pgflowq.runs"


def new_role(cluster, options=""):
    name = f"moved{next(_numbers)}"
    query(cluster.url(), f"create role {name} login {options}")
    return name


def new_database(cluster):
    """The URL of an ordinary role's database, in which it may make no temporary table."""
    owner = new_role(cluster)
    query(cluster.url(), f"create database {owner} template template0")
    query(cluster.url(), f"revoke all on database {owner} from public")
    query(cluster.url(), f"grant connect on database {owner} to public")
    query(cluster.url(), f"grant create on database {owner} to {owner}")
    return as_role(cluster.url(owner), owner)


def as_role(url, role):
    return f"postgresql://{role}@{url.partition('@')[2]}"


def dump(url):
    return subprocess.check_output([find_binaries() / "pg_dump", "-Fc", url])


def restore(cluster, dumped, *options):
    url = new_database(cluster)
    command = [find_binaries() / "pg_restore", "--no-owner", "--no-acl", "-1", "-d", url]
    subprocess.run([*command, *options], input=dumped, check=True)
    return url


def migrate(url):
    with closing(App(url)) as app:
        app.migrate()


@pytest.fixture(scope="module")
def source(cluster):
    """A dump with a run and two readers, one of which has been dropped since."""
    url = new_database(cluster)
    with closing(App(url)) as app:
        app.task(lambda: None, name="bill").delay()
    reader, gone = new_role(cluster), new_role(cluster)
    query(
        url,
        "select pgflowq.grant_access(role, 'reader') from unnest(%s::text[]) role",
        [reader, gone],
    )
    dumped = dump(url)
    query(as_role(url, "postgres"), f"drop owned by {gone}; drop role {gone}")
    return SimpleNamespace(dumped=dumped, reader=reader)


def test_the_restore_itself_closes_the_functions_and_gives_roles_their_access(cluster, source):
    url = restore(cluster, source.dumped)
    assert query(url, OPEN_SCHEMAS) == []
    for role in source.reader, new_role(cluster, "in role pg_read_all_data"):
        assert query(as_role(url, role), "select status from pgflowq.step_tasks") == [("queued",)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query(as_role(url, role), CANCEL)


@pytest.mark.parametrize("mend", ["migrate", "grant", "the doctor's fix"])
def test_a_partial_restore_is_found_and_mended(cluster, source, mend, tmp_path):
    contents = subprocess.check_output([find_binaries() / "pg_restore", "-l"], input=source.dumped)
    kept = [line for line in contents.splitlines() if b"MATERIALIZED VIEW DATA" not in line]
    (tmp_path / "list").write_bytes(b"\n".join(kept))
    url = restore(cluster, source.dumped, "-L", tmp_path / "list")
    assert len(query(url, OPEN_SCHEMAS)) == 4

    if mend == "migrate":
        migrate(url)
    elif mend == "grant":
        query(url, "select pgflowq.grant_access(%s, 'reader')", new_role(cluster))
    else:
        report = CliRunner().invoke(main, ["doctor"], env={"PGFLOWQ_DATABASE_URL": url})
        assert report.exit_code == 1 and "PUBLIC may call" in report.output
        assert "`select pgflowq.apply_access()`" in report.output
        query(url, "select pgflowq.apply_access()")
    assert query(url, OPEN_SCHEMAS) == []
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="cancel_run"):
        query(as_role(url, source.reader), CANCEL)


def test_a_pgmq_that_was_open_before_stays_open(cluster):
    url = new_database(cluster)
    query(url, migrator.packaged_pgmq())
    migrate(url)
    assert query(restore(cluster, dump(url)), OPEN_SCHEMAS) == [("pgmq",)]


def test_access_follows_a_renamed_role_and_not_its_former_name(cluster, url, sql, next_release):
    role = new_role(cluster)
    sql("select pgflowq.grant_access(%s, 'reader')", role)
    sql(f"alter role {role} rename to {role}_renamed; create role {role}")
    next_release("create table pgflowq.added ();")
    migrate(url)
    may_read = "select has_table_privilege(%s, 'pgflowq.added', 'select')"
    assert (sql(may_read, f"{role}_renamed"), sql(may_read, role)) == ([(True,)], [(False,)])
