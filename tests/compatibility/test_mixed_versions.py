"""The released package on the current schema, beside the current one, as during a deploy."""

import json
import os
import sys
from contextlib import ExitStack

import pytest

from tests.support.celery_site import Process
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

FLOWS = "tests.compatibility.flows_app"
CELERY = "tests.compatibility.celery_app"


@pytest.mark.parametrize(("first", "second"), [("released", "current"), ("current", "released")])
def test_flows_pass_between_versions(first, second, checkouts, python, start_worker, url, sql):
    workers = {
        version: start_worker(f"{FLOWS}:app", "-c", 1, "-Q", queue, cwd=checkouts[version])
        for queue, version in [("first", first), ("second", second)]
    }
    for producer, checkout in checkouts.items():
        assert json.loads(python(producer, url, "-m", FLOWS)) == {
            "producer": str(checkout),
            "relay": {"summary": [str(checkouts[first]), str(checkouts[second]), 14, "approved"]},
            "retried": 2,
            "failed": "RunFailed",
            "cancelled": "RunCancelled",
            "resumed": {"square": [4]},
            "workflow": {"square": [9]},
        }
    undone = "select output from pgflowq.step_states where step_name = 'undo'"
    eventually(lambda: sql(undone) == [("sold out",)] * 2)

    # The schedule goes on firing when only the released worker is left.
    workers["current"].process.terminate()
    assert workers["current"].wait() == 0
    sql("delete from pgflowq.firings")
    eventually(lambda: sql("select 1 from pgflowq.firings where outcome = 'started'"))
    workers["released"].process.terminate()
    assert workers["released"].wait() == 0


def test_celery_tasks_pass_between_versions(checkouts, python, url, tmp_path):
    environment = os.environ | {"PGFLOWQ_DATABASE_URL": url, "C_FORCE_ROOT": "1"}
    with ExitStack() as stack:
        workers = []
        for version, checkout in checkouts.items():
            name = f"{version}@test"
            command = [sys.executable, "-m", "celery", "-A", CELERY, "worker", "-n", name]
            command += ["-Q", version, "-c", "1", "-l", "info"]
            workers.append(Process(name, command, environment, tmp_path, cwd=checkout))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.wait_until_ready()

        outcomes = [list(map(str, checkouts.values())), 1, "ValueError('planned')"]
        for producer, checkout in checkouts.items():
            assert json.loads(python(producer, url, "-m", CELERY)) == {
                "producer": str(checkout),
                "released": outcomes,
                "current": outcomes,
                "pinged": ["current@test", "released@test"],
            }
        assert [worker.stop() for worker in workers] == [0, 0]


@pytest.mark.timeout(600)  # It starts Python once for each command.
def test_released_commands_read_the_current_schema(python, start_worker, url, sql):
    start_worker(f"{FLOWS}:app", "-c", 1)
    python("current", url, "-m", FLOWS)
    ((run_id,),) = sql("select run_id::text from pgflowq.runs where flow_name = 'relay'")
    shown_by_command = {
        "runs": "relay",
        f"show {run_id}": "summary",
        f"graph {run_id}": "summary",
        "queues list": "second",
        "queues set-aside --json": "[]",
        "workers list --json": "second",
        "workers health": "",
        "workflows list": "often",
        "workflows show often --json": "often",
        "release list --json": "[]",
        "settings list": "retention",
        "metrics": 'queue="first"',
        "telemetry status": "off",
        "telemetry preview": "runs",
        "prune --older-than 1d --dry-run": "0",
        "doctor --json": "[",
    }
    for command, shown in shown_by_command.items():
        assert shown in python("released", url, "-m", "pgflowq", *command.split()), command
