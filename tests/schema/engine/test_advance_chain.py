"""The short cut for a link of a chain is held to what settling and then claiming would do."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.schema.engine.driver import EVERY_STEP, WORKER_ID, Driver, driver_on, report, spec
from tests.support.waiting import wait_until_blocked

TABLES = ("pgflowq.runs", "pgflowq.step_states", "pgflowq.step_tasks", "pgmq.q_q")
# What comes from a clock or a sequence differs between two tries, but not whether it is set.
DRAWN = {
    "started_at", "finished_at", "queued_at", "enqueued_at", "vt",
    "started_event", "ended_event", "token", "message_id", "msg_id",
}  # fmt: skip
LARGE = [str(number) for number in range(5000)]


@pytest.fixture
def engine(sql):
    return Driver(sql)


def first_of_chain(engine, first=(), second=(), others=(), input=(1,), **shared):
    steps = [spec("a", **dict(first)), spec("b", ["a"], **dict(second)), *others]
    version = engine.register({"name": "chain", "steps": steps})
    engine.start(version, input, **shared)
    (job,) = engine.claim()
    return job


def outcome_of(engine, action):
    """The jobs that an action returns and all that it writes, before it is rolled back."""
    engine.sql("begin")
    found = {"jobs": [job._asdict() for job in action()]}
    for table in TABLES:
        found[table] = [row for (row,) in engine.sql(f"select to_jsonb(t) from {table} t")]
    events = engine.sql("select step_name, status from pgflowq.events order by event_id")
    engine.sql("rollback")
    return events, {name: sorted(map(comparable, rows)) for name, rows in found.items()}


def comparable(row):
    if isinstance(claim := row.get("headers", {}).get("leased"), list):
        row["headers"]["leased"] = claim[1]  # The worker, between a token and a time.
    return json.dumps({key: bool(value) if key in DRAWN else value for key, value in row.items()})


def advance_chain(engine, report, steps=EVERY_STEP, room=1):
    return engine.sql(
        f"""select token, look_again_in from pgflowq.advance_chain(
            jsonb_populate_record(null::pgflowq.report, %s), %s, 'q', {steps}, %s::integer[], '1h'
        )""",
        *(json.dumps(report), WORKER_ID, [room]),
    )


def assert_same_as_the_long_way(engine, report):
    def long_way():
        engine.settle(report)
        return engine.claim()

    expected = outcome_of(engine, long_way)
    assert outcome_of(engine, lambda: engine.settle_and_claim(report)) == expected


@pytest.mark.parametrize(
    ("chain", "output"),
    [
        ({}, {"z": 1, "a": [2]}),
        ({}, None),
        ({"input": LARGE}, LARGE),
        ({"priority": 7}, 1),
        ({"environment": "staging", "scheduled_for": "2030-01-01", "trace_context": {"a": "0"}}, 1),
        ({"first": {"if_": [1]}, "second": {"interruptible": False}}, 1),
        ({"others": [spec("c", ["b"]), spec("undo", ["a", "b", "c"], "failure")]}, 1),
    ],
    ids=["plain", "no output", "large", "priority", "context", "options", "longer"],
)
def test_a_plain_link_takes_the_short_cut(engine, chain, output):
    done = report(first_of_chain(engine, **chain), output=output)
    assert_same_as_the_long_way(engine, done)
    assert len(advance_chain(engine, done)) == 2


@pytest.mark.parametrize(
    "chain",
    [
        {"first": {"kind": "map"}},
        {"second": {"kind": "map"}},
        {"second": {"kind": "wait"}},
        {"second": {"queue": "other"}},
        {"second": {"if_": {"a": "no"}, "when_unmet": "skip"}},
        {"second": {"if_not": {"a": [1]}, "when_unmet": "skip"}},
        {"second": {"start_delay": 3600}},
        {"second": {"limit": "vendor"}},
        {"others": [spec("c", ["a"], queue="other")]},
        {"others": [spec("c", ["a", "b"])]},
        {"selected_steps": ["a"]},
    ],
    ids=str,
)
def test_any_other_link_goes_the_long_way(engine, chain):
    done = report(first_of_chain(engine, **chain), output=[1])
    assert advance_chain(engine, done) == []
    assert_same_as_the_long_way(engine, done)


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda engine, job: engine.sql("select pgflowq.cancel_run(%s)", job.run_id),
        lambda engine, job: engine.sql("select pgflowq.pause_queue('q', true)"),
        lambda engine, job: engine.sql("select pgflowq.start_flow('chain', priority => 9)"),
        lambda engine, job: (engine.settle(report(job, "lost")), engine.claim()),
        lambda engine, job: engine.settle_and_claim(report(job, output=2)),
    ],
    ids=["cancelled", "paused", "another task is due", "claimed again", "handed on already"],
)
def test_what_happened_meanwhile_is_respected(engine, meanwhile):
    job = first_of_chain(engine, first={"interruptible": False})
    meanwhile(engine, job)
    assert advance_chain(engine, report(job, output=1)) == []
    assert_same_as_the_long_way(engine, report(job, output=1))


def test_a_worker_is_handed_only_what_it_can_run_and_has_room_for(engine):
    job = first_of_chain(engine)
    assert advance_chain(engine, report(job), steps=f"""'{{"{job.step_id}": 1}}'""") == []
    assert advance_chain(engine, report(job), room=0) == []
    assert advance_chain(engine, report(job, "failed")) == []


def test_the_worker_learns_when_a_delayed_task_is_due(engine, sql):
    job = first_of_chain(engine)
    sql("select pgflowq.start_flow('chain', start_delay => '1h')")
    _, outlook = advance_chain(engine, report(job))
    assert outlook == (None, pytest.approx(3600, abs=300))


def test_a_task_that_was_handed_on_is_recovered_when_its_lease_runs_out(engine, sql):
    (job,) = engine.settle_and_claim(report(first_of_chain(engine)))
    lease = [job.message_id], [job.lease_token]
    assert sql("select * from pgflowq.renew_leases('q', %s::int8[], %s::int[], '0')", *lease) == []
    ((lost,),) = sql("select reports from pgflowq.find_lost_tasks('{q}', '1h')")
    engine.settle(*lost)
    (again,) = engine.claim()
    assert (again.step_id, again.lost_leases) == (job.step_id, 1)


@pytest.mark.usefixtures("read_committed")
def test_a_cancel_that_holds_the_lock_leaves_nothing_to_hand_on(engine, sql, url):
    job = first_of_chain(engine)
    with ThreadPoolExecutor() as threads, psycopg.connect(url, autocommit=True) as worker:
        with psycopg.connect(url) as operator:
            operator.execute("select pgflowq.cancel_run(%s)", [job.run_id])
            handing_on = threads.submit(driver_on(worker).settle_and_claim, report(job))
            wait_until_blocked(sql, 1)
        assert handing_on.result() == []
    assert engine.leftovers() == (0, 0)
