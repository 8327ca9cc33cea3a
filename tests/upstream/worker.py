"""Runs pytest, with `pgflowq worker` in place of the worker that Celery's fixtures would start.

Many of Celery's tests look into their worker: they connect to its signals, or read its state or
its log. So the two have to share a process. The worker handles signals and therefore gets the main
thread, as it does anywhere else, and pytest gets another.
"""

import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
from celery import signals
from celery.contrib.testing import worker as celery_testing
from celery.result import _set_task_join_will_block
from celery.utils.nodenames import anon_nodename

from pgflowq.cli.worker import worker as worker_command
from pgflowq.worker.process.signals import SHUTDOWN_SIGNALS

_BROKEN = pytest.ExitCode.INTERNAL_ERROR

app = None
"""What `-A` names. The fixture sets it."""

_requests = queue.SimpleQueue()
"""For the main thread: the worker's arguments if a test needs it, and then pytest's exit code."""
_ready, _stopping, _stopped = threading.Event(), threading.Event(), threading.Event()


def main():
    celery_testing.start_worker = _start_worker
    tests = threading.Thread(target=_run_tests, daemon=True)
    os.register_at_fork(after_in_child=lambda: _leave_worker(tests))
    tests.start()
    while isinstance(request := _requests.get(), list):
        _serve(request)
    sys.exit(request)


def _run_tests():
    code = _BROKEN
    try:
        code = pytest.main()
    finally:
        _requests.put(code)


def _serve(arguments):
    pid, failure = os.getpid(), "It was not told to stop."
    try:
        worker_command.main(arguments, standalone_mode=False)
        if _stopping.is_set():
            _stopped.set()
            return
    except Exception:
        failure = traceback.format_exc()
    # Each test that is left would wait out its timeout. pytest has captured the standard streams.
    with Path(os.environ["UPSTREAM_LOG"]).open("a") as log:
        print(f"\nThe worker {pid} has ended. {failure}", file=log)
    os._exit(_BROKEN)


@contextmanager
def _start_worker(session_app, **_):
    global app
    app = session_app
    app.set_default()
    app.conf.worker_redirect_stdouts = False  # pytest's output is no task's.
    signals.worker_ready.connect(lambda **_: _ready.set(), weak=False)
    _forward_logs_of_children()
    # These are the values that Celery's fixture gives its own worker.
    options = ["-c", "1", "-n", anon_nodename(), "--log-level", celery_testing.WORKER_LOGLEVEL]
    _requests.put(["-A", "__main__:app", *options])
    _ready.wait()
    _set_task_join_will_block(False)  # Celery would take a test's `get` for a task's.
    try:
        yield
    finally:
        _stopping.set()
        os.kill(os.getpid(), signal.SIGTERM)
        _stopped.wait()


def _forward_logs_of_children():
    """Let `caplog` see what a task logs, as Celery's fixture does."""
    records, pid, root = multiprocessing.SimpleQueue(), os.getpid(), logging.getLogger()

    class Forwarder(logging.Handler):
        def emit(self, record):
            if os.getpid() != pid:
                records.put(vars(record) | {"exc_info": None})

    def receive():
        while True:
            root.handle(logging.makeLogRecord(records.get()))

    signals.worker_process_init.connect(lambda **_: root.addHandler(Forwarder()), weak=False)
    threading.Thread(target=receive, daemon=True).start()


def _leave_worker(tests):
    """A signal to a process that a test has forked would otherwise reach the worker's loop."""
    if threading.get_ident() == tests.ident:
        signal.set_wakeup_fd(-1)
        for number in SHUTDOWN_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    main()
