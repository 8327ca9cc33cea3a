"""Makes a long history of finished runs in a database that an earlier release wrote."""

from pgflowq.db.statements import statements

SQL = statements(__file__)


def copy_run(connection, run_id, count):
    connection.execute(SQL["copy_a_run"], {"run_id": run_id, "count": count})
    connection.execute("analyze")


def copy_whole_run(connection, run_id, count):
    """Copy a run with its rows in every table, at any schema version."""
    for (table,) in connection.execute(SQL["tables_of_runs"]).fetchall():
        connection.execute(SQL["copy_rows"].format(table=table), {"run_id": run_id, "count": count})
