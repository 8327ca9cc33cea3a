"""A worker reads claimed rows by name, so a later schema may give them more columns."""

from tests.worker import app as handlers

ADD_A_FIRST_COLUMN = [
    "create table pgflowq.wider_row (added_later text, like pgflowq.claim_row)",
    "alter function pgflowq.claim_tasks rename to claim_narrow_rows",
    """
    create function pgflowq.claim_tasks(
        uuid, text[], jsonb, integer[], interval, text, boolean, jsonb, text
    )
    returns setof pgflowq.wider_row language sql
    as $$ select 'new', * from pgflowq.claim_narrow_rows($1, $2, $3, $4, $5, $6, $7, $8, $9) $$
    """,
]


def test_a_new_column_in_claimed_rows_does_not_disturb_a_worker(worker, sql, path):
    run = handlers.mark.delay(path)
    for statement in ADD_A_FIRST_COLUMN:
        sql(statement)
    assert worker("-c", 1, "--burst").wait() == 0
    assert run.status() == "completed"
