"""Resuming a limit from SQL, inside the caller's transaction."""

import psycopg
import pytest


def test_a_resume_whose_snapshot_could_hide_a_held_lane_is_refused(app, hand, url, sql):
    @app.task(limit=app.limit("one", concurrency=1, per="tenant"))
    def call(tenant: str) -> None: ...

    call.delay("a")
    sql("select pgflowq.pause_limit('one', null, 'a')")
    with psycopg.connect(url) as caller:
        caller.execute("set transaction isolation level repeatable read")
        caller.execute("select from pgflowq.runs")
        assert hand.take() == []
        with pytest.raises(psycopg.DatabaseError, match="READ COMMITTED"):
            caller.execute("select pgflowq.resume_limit('one', 'a')")
    sql("select pgflowq.resume_limit('one', 'a')")
    assert len(hand.take()) == 1
