"""Every error from pgflowq's own connection is a PgflowqError."""

import pickle
from contextlib import closing

import psycopg
import pytest

from pgflowq import App, PgflowqError


def add(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize("sqlstate", ["53100", "53200", "54001", "40P01", "XX001", "ZZ999"])
def test_a_failed_start_raises_our_error_and_psycopgs_in_one(app, sql, sqlstate):
    task = app.task(add)
    task.delay(1, 2)
    sql(f"""
        create function public.refuse() returns trigger language plpgsql as $$
        begin raise 'no room' using errcode = '{sqlstate}', hint = 'Make some.'; end $$;
        create trigger refuse before insert on pgflowq.runs execute function public.refuse()
    """)
    with pytest.raises(PgflowqError, match=r"no room\. Make some\.") as raised:
        task.delay(1, 2)
    cause = raised.value.__cause__
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, type(cause))
        assert isinstance(error, PgflowqError)
        assert (error.sqlstate, error.diag.message_primary) == (sqlstate, "no room")


def test_a_lock_timeout_is_still_caught_by_psycopgs_class(url):
    with closing(App(f"{url}?options=-clock_timeout%3D50")) as app, psycopg.connect(url) as rival:
        run = app.task(add).delay(1, 2)
        rival.execute("select from pgflowq.runs for update")
        with pytest.raises(psycopg.errors.LockNotAvailable, match="lock timeout") as raised:
            run.cancel()
    assert isinstance(raised.value, PgflowqError)
