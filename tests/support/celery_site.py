"""A Celery deployment on one database: a client app, and real `celery` processes."""

import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.celery_app import SETTINGS_VARIABLE, make_app
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
APP = "tests.support.celery_app:app"
OURS = "pgflowq"
"""In place of a pool's name, this asks for `pgflowq worker`."""
PATCHED = "patched"
"""In place of a pool's name, this asks for prefork in a process that gevent has patched."""

_numbers = itertools.count(1)


def pgflowq_url(url):
    return url.replace("postgresql://", "pgflowq://", 1)


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, name, command, environment, directory, cwd=ROOT):
        self.name = name
        self.ready_text = f"{name} ready."
        self._log = directory / f"{name}.log"
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                command, env=environment, cwd=cwd, stdin=subprocess.DEVNULL,
                stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        def has_text():
            has_ended = self.popen.poll() is not None
            assert text in self.log or not has_ended, self.log
            return text in self.log

        eventually(has_text)
        return self

    def wait_until_ready(self):
        return self.wait_for_log(self.ready_text)

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def stop(self):
        """A warm shutdown. Returns the exit code."""
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()


class CelerySite:
    """Use it in a `with` block, which ends its processes and prints their logs.

    `settings` are Celery's, and `lease` is the transport's `visibility_timeout`. The tasks are
    those of `celery_app`, as attributes: `site.add.delay(1, 2)`.
    """

    def __init__(self, url, directory, *, lease=None, **settings):
        options = {"visibility_timeout": lease, "polling_interval": lease and lease / 2}
        self.settings = {
            "broker_url": pgflowq_url(url),
            "result_backend": pgflowq_url(url),
            "test_directory": str(directory),
            **settings,
            "broker_transport_options": options | settings.get("broker_transport_options", {}),
        }
        self.app = make_app(self.settings)
        self.directory = directory
        self._processes = []

    def __getattr__(self, name):
        try:
            return self.app.tasks[name]
        except KeyError:
            raise AttributeError(name) from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            print(f"--- {process.name}\n{process.log}")
        if self.app.conf.result_backend == "rpc://" and self.app.backend.result_consumer._consumer:
            self.app.backend.result_consumer.stop()  # It would go on reconnecting.
        self.app.pool.force_close_all()
        self.app.pool._closed = False  # Sites with one URL share it. kombu 5.3 has no close_pool.
        self.app.pool.setup()
        self.app.close()

    def start_worker(self, *arguments, pool="prefork", concurrency=1, wait=True, **settings):
        """Start `celery worker`. It skips mingle, which takes a second, unless given `--mingle`."""
        if pool == OURS:
            return self.start_our_worker(*arguments, concurrency=concurrency, wait=wait, **settings)
        name = f"worker{next(_numbers)}@test"
        mingle = [] if "--mingle" in arguments else ["--without-mingle"]
        if pool == PATCHED:
            pool, settings["launcher"] = "prefork", ("-m", "gevent.monkey", "--module")
        worker = self.start_celery(
            "worker", "-n", name, "-P", pool, "-c", str(concurrency), "-l", "info", *mingle,
            *(argument for argument in arguments if argument != "--mingle"),
            name=name, **settings,
        )  # fmt: skip
        return worker.wait_until_ready() if wait else worker

    def start_our_worker(self, *arguments, app=APP, concurrency=1, wait=True, **settings):
        """Start `pgflowq worker`. `app` may be a module that adds to this site's app."""
        name = f"worker{next(_numbers)}@test"
        worker = self.start_python(
            "-m", "pgflowq", "worker", "-A", app, "-n", name, "--log-level", "info",
            *(["-c", str(concurrency)] if concurrency else []), *arguments, name=name, **settings,
        )  # fmt: skip
        worker.ready_text = "worker ready"
        return worker.wait_until_ready() if wait else worker

    def start_workers(self, count, *arguments, **options):
        workers = [self.start_worker(*arguments, wait=False, **options) for _ in range(count)]
        return [worker.wait_until_ready() for worker in workers]

    def start_celery(self, *arguments, launcher=("-m",), **options):
        return self.start_python(*launcher, "celery", "-A", APP, *arguments, **options)

    def start_python(self, *arguments, name=None, **settings):
        """Start Python, where `tests.support.celery_app.app` is this site's app."""
        environment = os.environ | {
            SETTINGS_VARIABLE: json.dumps(self.settings | settings),
            "C_FORCE_ROOT": "1",
            "PYTHONUNBUFFERED": "1",
        }
        name = name or f"process{next(_numbers)}"
        process = Process(name, [sys.executable, *arguments], environment, self.directory)
        self._processes.append(process)
        return process

    def run_celery(self, *arguments, **settings):
        """Run a `celery` command, and return its output."""
        process = self.start_celery(*arguments, **settings)
        assert process.popen.wait(60) == 0, process.log
        return process.log

    def starts(self, label):
        """Each start of the tasks with this label: `at`, `worker` and the delivery's details."""
        file = self.directory / f"{label}.starts"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def wait_for_starts(self, label, count=1):
        eventually(lambda: len(self.starts(label)) >= count)
        return self.starts(label)

    def send(self, name, *args, **options):
        """Send a task that only the worker's app has."""
        return self.app.send_task(name, args, **options)

    def ask(self, worker, command, **arguments):
        """A worker's reply to a command of Celery's remote control."""
        (reply,) = self.app.control.broadcast(
            command, arguments, destination=[worker.name], reply=True, timeout=60
        )
        return reply[worker.name]

    def open_gate(self, label, worker=None):
        (self.directory / ".".join(filter(None, [label, worker and worker.name, "gate"]))).touch()
