"""How the statements that run for every task are sent."""

import pytest

from pgflowq.db.database import fetch_rows
from pgflowq.db.statements import Prepared, array_literal

_COUNT = "select count(*) from pg_prepared_statements"


def test_only_a_statement_that_asks_for_it_is_prepared(database):
    with database.connect() as connection:
        for number in range(10):
            assert fetch_rows(connection, Prepared("select %s + 1"), [number]) == [(number + 1,)]
            assert fetch_rows(connection, "select %s + 2", [number]) == [(number + 2,)]
        assert fetch_rows(connection, _COUNT, None) == [(1,)]


def test_a_prepared_statement_outlasts_a_migration_that_adds_a_column(database, sql):
    function = "create function public.pair({}) language sql as 'select {}'"
    statement = Prepared("select b from public.pair()")
    sql(function.format("out a integer, out b integer", "1, 2"))
    with database.connect() as connection:
        assert fetch_rows(connection, statement, None) == [(2,)]
        sql("drop function public.pair")
        sql(function.format("out new text, out a integer, out b integer", "null, 3, 4"))
        assert fetch_rows(connection, statement, None) == [(4,)]


@pytest.mark.parametrize("values", [[], [""], ["NULL", 'a "b", {c}', "\\", "\n é"]])
def test_an_array_literal_arrives_unchanged(database, values):
    assert database.fetch("select %s::text[]", [array_literal(values)]) == [(values,)]
