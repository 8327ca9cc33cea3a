"""SIGHUP to a worker of flows."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.waiting import eventually
from tests.support.workers import ROOT
from tests.worker import app as handlers
from tests.worker.app import notes, open_gate


def start_gated(path):
    run = handlers.gated.delay(path)
    eventually(lambda: notes(path))
    return run


def test_the_running_task_finishes_and_the_worker_restarts(worker, path):
    first = worker("-c", 1, "--grace", 600)
    run = start_gated(path)
    supervisor = psutil.Process(first.pid)
    for process in [*supervisor.children(recursive=True), supervisor]:
        process.send_signal(signal.SIGHUP)
    first.wait_for_log("draining")
    later = handlers.describe.delay()
    open_gate(path)
    assert (run.wait(60), later.wait(60), len(notes(path))) == ("completed", "completed", 1)
    assert first.log.count("worker ready") == 2


@pytest.mark.slow
@pytest.mark.parametrize("names", ["SIGHUP SIGTERM", "SIGTERM SIGHUP"])
def test_with_sigterm_it_neither_restarts_nor_counts_as_a_second_signal(worker, path, names):
    stopping = worker("-c", 1, "--grace", 600)
    run = start_gated(path)
    for name in names.split():
        stopping.signal(signal.Signals[name])
        stopping.wait_for_log("draining")
    open_gate(path)
    assert (stopping.wait(), run.status()) == (0, "completed")


@pytest.mark.slow
@pytest.mark.usefixtures("worker")
def test_on_a_terminal_the_worker_finishes_and_exits(url, path):
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-m", "pgflowq", "worker", "-A", "tests.worker.app:app", "-c", "1"]
    environment = os.environ | {"PGFLOWQ_DATABASE_URL": url}
    process = subprocess.Popen(command, env=environment, cwd=ROOT, stdout=its_end, stderr=its_end)
    os.close(its_end)
    try:
        run = start_gated(path)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        open_gate(path)
        process.wait(60)
        assert run.status() == "completed"
    finally:
        process.kill()
