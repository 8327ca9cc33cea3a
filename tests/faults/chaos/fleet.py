"""The workers of the chaos run, and every process that they have had."""

import itertools
import os
import sys
from contextlib import suppress

import psutil

from tests.faults.chaos import agents, canvases, ledger
from tests.support.celery_site import Process

_CHILDREN = "2"


class Fleet:
    """Workers of one face. Leaving its `with` block kills whatever is left of them."""

    def __init__(self, face):
        self.face = face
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
        name = f"{self.face}{next(self._numbers)}"
        command = [sys.executable, "-m", *self._arguments(name), "-c", _CHILDREN]
        environment = os.environ | {"C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1"}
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
        """The processes that run handlers. A flow worker's are forked by a go-between."""
        return self.family(worker)[2 if self.face == "flows" else 1 :]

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

    def _arguments(self, name):
        if self.face == "flows":
            lease = str(canvases.LEASE_SECONDS)
            # That module adds its flows to the app of `flows`.
            return ["pgflowq", "worker", "-A", f"{agents.__name__}:app", "--lease", lease]
        app = f"{canvases.__name__}:app"
        return ["celery", "-A", app, "worker", "-n", f"{name}@chaos", "-l", "info"]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
