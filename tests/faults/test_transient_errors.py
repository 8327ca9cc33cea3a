"""An error that passes, such as a timeout, fails no work."""

import pytest

from pgflowq import App, Context, RunFailed
from tests.keys.hand import Hand
from tests.support.celery_site import OURS, CelerySite

app = App()


@app.task(max_attempts=1)
def remember(ctx: Context) -> int:
    return ctx.checkpoint("answer", lambda: 42)


def refuse_writes(sql, table, error, times=3, write="insert", when="true"):
    name = f"public.refuse_{table.partition('.')[2]}"
    sql(f"""
        create sequence {name};
        create function {name}() returns trigger language plpgsql as $$
        begin if nextval('{name}') <= {times} then raise {error}; end if; return new; end $$;
        create trigger refuse before {write} on {table}
        for each row when ({when}) execute function {name}()
    """)


@pytest.mark.slow
def test_a_checkpoint_and_a_result_outlast_statement_timeouts(url, sql, start_worker):
    app.configure(database_url=url)
    refuse_writes(sql, "pgflowq.ended_checkpoints", "query_canceled")
    refuse_writes(sql, "pgflowq.runs", "query_canceled", 4, "update", "new.status = 'completed'")
    start_worker(f"{__name__}:app", "-c", 1)
    assert remember.delay().get(60) == 42
    app.close()


def test_a_checkpoint_and_a_result_outlast_an_engine_that_is_replaced(url, sql, start_worker):
    app.configure(database_url=url)
    error = "internal_error using message = 'cache lookup failed for type 1'"
    refuse_writes(sql, "pgflowq.ended_checkpoints", error, 1)
    refuse_writes(sql, "pgflowq.runs", error, 1, "update", "new.status = 'completed'")
    start_worker(f"{__name__}:app", "-c", 1)
    assert remember.delay().get(60) == 42
    app.close()


@pytest.mark.parametrize("pool", [OURS, pytest.param("prefork", marks=pytest.mark.slow)])
def test_a_celery_chain_outlasts_a_lock_timeout(url, sql, tmp_path, pool):
    with CelerySite(url, tmp_path) as site:
        result = (site.add.s(1, 2) | site.echo.s()).delay()
        refuse_writes(sql, "pgmq.q_celery", "lock_not_available")
        site.start_worker(pool=pool)
        assert result.get(timeout=60) == 3


@pytest.mark.parametrize("error", ["deadlock_detected", "out_of_memory", "program_limit_exceeded"])
def test_a_pending_run_fails_only_for_its_own_data(url, sql, error):
    own, hand = App(url), Hand(sql)
    flow = own.flow("ledger", ordered_by="account", queue="default")
    flow.step(name="first")(lambda: None)
    flow.step(name="second")(lambda: None)
    run = flow.start({"account": 1})
    refuse_writes(sql, "pgmq.q_default", error)
    for _ in range(4):
        hand.drain()
        hand.pass_time(60)
    if error == "program_limit_exceeded":
        with pytest.raises(RunFailed, match="PostgreSQL refused to begin it"):
            run.get(0)
    else:
        assert run.status() == "completed"
    own.close()
