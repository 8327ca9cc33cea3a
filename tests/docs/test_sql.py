"""docs/reference/sql.md is a contract: its statements run, and what it lists exists."""

import re

import psycopg
import pytest

from pgflowq import App
from pgflowq.db.failures import ERRORS_BY_SQLSTATE
from tests.docs.pages import ROOT, blocks
from tests.support.apps import register

PAGE = ROOT / "docs/reference/sql.md"


def test_its_statements_run(url, sql):
    app = App(url)
    for name in "site_report", "send_email":
        app.flow(name).wait_for("go")
    register(app)
    app.close()
    sql("create table sites (url text)")
    *changes, events = blocks(PAGE, "sql")
    for block in changes:
        sql(block)
    sql("insert into sites values ('new')")
    assert sql("select input from pgflowq.runs order by run_id desc limit 1") == [({"url": "new"},)]
    assert [row[:2] for row in sql(events)] == [(None, "started"), ("go", "started")]


def test_its_columns_exist(sql):
    tables = re.findall(r"^\| `([a-z_]+)` \| A [^|]+ \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
    assert len(tables) == 9
    for table, columns in tables:
        assert sql(f"select {columns.replace('`', '')} from pgflowq.{table}") == []


def test_its_errors_are_those_that_python_raises():
    listed = re.findall(r"^\| `(\w{5})` \| .+ \| `(\w+)` \|$", PAGE.read_text(), re.MULTILINE)
    assert dict(listed) == {code: kind.__name__ for code, kind in ERRORS_BY_SQLSTATE.items()}


@pytest.mark.parametrize(
    ("call", "sqlstate"),
    [
        ("start_flow('unknown')", "PQ001"),
        ("cancel_run(run_id => gen_random_uuid())", "PQ003"),
        ("retry_run(run_id => gen_random_uuid(), force => true)", "PQ003"),
        ("signal(run_id => gen_random_uuid(), step_name => 'go', payload => '1')", "PQ003"),
    ],
)
def test_its_functions_refuse_with_their_sqlstates(call, sqlstate, module_url):
    with psycopg.connect(module_url) as connection, pytest.raises(psycopg.Error) as refusal:
        connection.execute(f"select pgflowq.{call}")
    assert refusal.value.sqlstate == sqlstate
