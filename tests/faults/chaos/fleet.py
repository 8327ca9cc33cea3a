"""The workers of the chaos run, and every process that they have had."""

import itertools
import os
import sys
from contextlib import suppress

import psutil

from tests.faults.chaos import agents, canvases, ledger
from tests.support.celery_site import Process

_CHILDREN = "2"

FLOWS = "flows"
"""`pgflowq worker` for the flows."""
CELERY = "celery"
"""`celery worker`."""
EMBEDDED = "embedded"
"""`pgflowq worker` for the Celery app, on the same queue. Every second one serves the flows too."""


class Fleet:
    """Workers of one kind. Leaving its `with` block kills whatever is left of them."""

    def __init__(self, kind):
        self.kind = kind
        self.workers = []
        self._numbers = itertools.count(1)
        self._processes = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.take_census()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for worker in self.workers:
            worker.popen.wait()

    def add_worker(self):
        number = next(self._numbers)
        name = f"{self.kind}{number}"
        command = [sys.executable, "-m", *self._arguments(name, number), "-c", _CHILDREN]
        environment = os.environ | {"C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1"}
        environment[ledger.FLEET_VARIABLE] = self.kind
        self.workers.append(Process(name, command, environment, ledger.directory()))

    def wait_until_ready(self):
        for worker in self.workers:
            worker.wait_for_log(" ready")

    def family(self, worker):
        """A worker's supervisor and then its descendants."""
        family = []
        if worker.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                supervisor = psutil.Process(worker.popen.pid)
                family = [supervisor, *supervisor.children(recursive=True)]
        self._processes.update(family)
        return family

    def children(self, worker):
        """The processes that run handlers. Those of `pgflowq worker` are forked by a go-between."""
        return self.family(worker)[1 if self.kind == CELERY else 2 :]

    def take_census(self):
        for worker in self.workers:
            self.family(worker)

    def kill_supervisor(self, worker):
        self.take_census()
        worker.popen.kill()
        worker.popen.wait()
        self.workers.remove(worker)

    def quitters(self):
        """The workers that have exited although nothing told them to."""
        return [worker for worker in self.workers if worker.popen.poll() is not None]

    def ask_to_stop(self):
        self.take_census()
        for worker in self.workers:
            worker.popen.terminate()

    def survivors(self):
        for worker in self.workers:
            worker.popen.poll()
        return list(filter(_is_alive, self._processes))

    def _arguments(self, name, number):
        of_celery, node = ["-A", f"{canvases.__name__}:app"], ["-n", f"{name}@chaos"]
        if self.kind == CELERY:
            return ["celery", *of_celery, "worker", *node, "-l", "info"]
        worker = ["pgflowq", "worker", "--lease", str(canvases.LEASE_SECONDS)]
        # That module adds its flows to the app of `flows`.
        of_flows = ["-A", f"{agents.__name__}:app"]
        if self.kind == FLOWS:
            return [*worker, *of_flows]
        return [*worker, *of_celery, *node, *(of_flows if number % 2 == 0 else [])]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
