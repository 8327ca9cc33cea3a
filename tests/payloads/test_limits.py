import json
import os
import subprocess
import sys

import psycopg
import pytest

from pgflowq import App, DefinitionError, PayloadError, RunFailed
from tests.payloads.app import (
    anything,
    app,
    attempt_number,
    inflate,
    leaves,
    raise_text,
    relay,
    return_excess,
)
from tests.payloads.conftest import APP
from tests.payloads.values import EXCESSIVE, nested
from tests.support.workers import ROOT, Worker


@pytest.fixture(scope="module")
def refusals(served_url):
    started = subprocess.run(
        [sys.executable, "-m", "tests.payloads.capped"],
        env=os.environ | {"PGFLOWQ_DATABASE_URL": served_url},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(started.stdout)


@pytest.mark.parametrize("name", EXCESSIVE)
def test_an_excessive_input_is_refused_by_name(name, refusals):
    assert EXCESSIVE[name][1] in refusals[name]


@pytest.mark.parametrize("name", EXCESSIVE)
def test_an_excessive_output_fails_by_name_and_is_not_tried_again(name, served):
    run = return_excess.delay(name)
    with pytest.raises(RunFailed) as failure:
        run.get(timeout=60)
    assert EXCESSIVE[name][1] in failure.value.message
    assert run.tasks(return_excess)[0].attempts == 1


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("to_jsonb(repeat('x', 34000000))", "max_payload_bytes"),
        ("(repeat('[', 129) || repeat(']', 129))::jsonb", "max_nesting"),
        ("(repeat('{\"a\":', 2000) || 1 || repeat('}', 2000))::jsonb", "max_nesting"),
        ("('[' || repeat('1e130000,', 100000) || '1]')::jsonb", "4300 digits"),
        ("'-1e4300'", "4300 digits"),
    ],
)
def test_an_excessive_input_from_sql_is_refused_by_name(value, limit, served):
    with pytest.raises(psycopg.Error, match=limit) as refusal:
        served.execute(f"select pgflowq.start_flow('anything', {value})")
    assert refusal.value.sqlstate == "PQ002"


def test_python_and_sql_agree_on_the_deepest_value(served):
    deepest = nested(128)
    start = "select pgflowq.start_flow('anything', %s::jsonb)"
    ((run_id,),) = served.execute(start, [json.dumps(deepest)])
    assert app.get_run(run_id).get(timeout=60) == {"same": deepest}
    assert anything.start(deepest).get(timeout=60) == {"same": deepest}
    shared = nested(100)
    for too_deep in [deepest], [shared, nested(28, shared)]:
        with pytest.raises(PayloadError, match="max_nesting"):
            anything.start(too_deep)


@pytest.mark.slow
def test_sixteen_megabytes_pass_through_input_item_and_output(served):
    values = ["é" + "x" * 16 * 2**20]
    assert relay.start(values).get(timeout=60) == {"gather": values}


def test_a_long_error_keeps_its_ends(served):
    with pytest.raises(RunFailed) as failure:
        raise_text.delay("nan", 1_000_000).get(timeout=60)
    message, traceback = failure.value.message, failure.value.traceback
    assert message.startswith("ValueError: <nan") and message.endswith("nan>")
    assert "max_error_length" in message and "in raise_text" in traceback
    assert len(message) <= 16_000 and len(traceback) <= 16_000


@pytest.mark.parametrize(
    ("limit", "size", "flow", "value"),
    [
        ("max_payload_bytes", 2000, anything, "x" * 1998),
        ("max_nesting", 150, anything, nested(150)),
        ("max_map_width", 5, inflate, [0] * 5),
    ],
    ids=["bytes", "nesting", "width"],
)
def test_a_limit_is_exact_and_adjustable(limit, size, flow, value, set_limits, sql):
    set_limits(**{limit: size - 1})
    with pytest.raises(PayloadError, match=limit):
        flow.start(value)
    assert sql("select count(*) from pgflowq.runs") == [(0,)]
    set_limits(**{limit: size})
    assert flow.start(value).status() == "started"


def test_a_wide_map_sends_each_item_once_and_in_order(set_limits, sql):
    set_limits()
    inflate.start([0] * 20_001)
    sent = """
        select count(*), count(*) filter (where msg_id = task_index + 1)
        from pgflowq.step_tasks join pgmq.q_inflate using (task_index) where msg_id = message_id
    """
    assert sql(sent) == [(20_001, 20_001)]


def test_too_many_steps_are_refused_until_the_limit_is_raised(url, sql):
    own_app = App(url)
    flow = own_app.flow("long")
    for number in range(1001):
        flow.wait_for(f"step_{number}")
    with pytest.raises(DefinitionError, match=r"1001 steps.*max_steps\) is 1000"):
        flow.start()
    assert sql("select count(*) from pgflowq.flow_versions") == [(0,)]
    sql("update pgflowq.settings set max_steps = 1001")
    assert flow.start().progress().total == 1001
    own_app.close()


class TestLowLimitsInAWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def database(cls, module_url):
        with psycopg.connect(module_url, autocommit=True) as connection:
            connection.execute("""
                update pgflowq.settings set max_payload_bytes = 100000, max_joined_bytes = 150000,
                    max_map_width = 50, max_error_length = 300
            """)
            app.configure(database_url=module_url)
            with Worker(APP, module_url, "-c", 1) as worker:
                worker.ready()
                yield connection
        app.close()

    def test_the_worker_follows_the_limits(self, database):
        with pytest.raises(RunFailed, match="100,000 bytes"):
            leaves.start(100_000).get(timeout=60)
        with pytest.raises(RunFailed) as failure:
            raise_text.delay("nan", 1000).get(timeout=60)
        assert len(failure.value.message) <= 300

    def test_a_map_that_is_too_wide_for_the_engine_fails_its_run(self, database):
        run = relay.start([0] * 51)
        with pytest.raises(RunFailed, match=r'"each".*51 items.*max_map_width'):
            run.get(timeout=60)
        assert run.tasks("each") == []

    def test_a_join_that_is_too_large_fails_by_name_and_blocks_nothing(self, database):
        run, fitting = inflate.start_many([[60_000] * 50, [60_000] * 2])
        with pytest.raises(RunFailed, match=r'"text_of".*max_joined_bytes'):
            run.get(timeout=60)
        assert fitting.get(timeout=60) == {"text_of": ["x" * 60_000] * 2}
        assert attempt_number.delay().get(timeout=60) == 1
        waiting = database.execute("select sum(queue_length) from pgmq.metrics_all()")
        assert waiting.fetchall() == [(0,)]

    def test_leaves_that_are_too_large_together_fail_by_name_until_there_is_room(self, database):
        run = leaves.start(90_000)
        with pytest.raises(RunFailed, match="max_joined_bytes"):
            run.get(timeout=60)
        database.execute("update pgflowq.settings set max_joined_bytes = 200000")
        run.retry()
        assert run.get(timeout=60) == {"left": "x" * 90_000, "right": "x" * 90_000}
        database.execute("update pgflowq.settings set max_joined_bytes = 150000")
