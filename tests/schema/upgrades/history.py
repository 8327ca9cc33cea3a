"""Makes a long history of finished runs in a database that the first release wrote."""

from pgflowq.db.statements import statements

SQL = statements(__file__)


def copy_run(connection, run_id, count):
    connection.execute(SQL["copy_a_run"], {"run_id": run_id, "count": count})
    connection.execute("analyze")
