import json

import psycopg
import pytest

from tests.schema.engine.cases_app import CASES, FLOWS, app
from tests.support.workers import Worker


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    return tmp_path_factory.mktemp("received")


@pytest.fixture(scope="module")
def runs(module_url, received):
    app.configure(database_url=module_url)
    env = {"RECEIVED": str(received)}
    with Worker("tests.schema.engine.cases_app:app", module_url, "-c", 2, env=env):
        runs = {case["name"]: FLOWS[case["name"]].start(case["input"]) for case in CASES}
        for run in runs.values():
            run.wait(timeout=120)
    yield runs
    app.close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, runs, received):
    run, expected = runs[case["name"]], case["expect"]
    assert run.status() == expected["status"]
    if expected["status"] == "failed":
        return
    assert run.get() == expected["output"]
    steps = run.steps()
    assert steps.keys() == expected["steps"].keys()
    for name, step in expected["steps"].items():
        state = steps[name]
        assert (state.status, state.output, state.skip_reason) == (
            step["status"],
            step.get("output"),
            step.get("skip_reason"),
        )
        if "received" in step:
            assert json.loads((received / f"{case['name']}.{name}").read_text()) == step["received"]


def test_nothing_is_left_behind(runs, module_url):
    with psycopg.connect(module_url) as connection:
        left = connection.execute("""
            select (select count(*) from pgflowq.step_tasks where status in ('queued', 'started')),
                (select sum(queue_length) from pgmq.metrics_all())
        """)
        assert left.fetchall() == [(0, 0)]
