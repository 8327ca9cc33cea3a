"""Runs Celery's tasks in a child, as a process of Celery's own prefork pool would."""

from __future__ import annotations

import multiprocessing
import os
import pickle
from functools import partial
from typing import Any

import billiard
from billiard.einfo import ExceptionInfo
from billiard.pool import MaybeEncodingError
from celery.concurrency.prefork import process_destructor, process_initializer
from celery.exceptions import SoftTimeLimitExceeded

from pgflowq.worker.celery.deferring import Deferrer


class CeleryRunner:
    soft_timeout_error: type[Exception] = SoftTimeLimitExceeded

    def __init__(self, app: Any, hostname: str) -> None:
        self._app = app
        self.hostname = hostname
        self._deferrer = Deferrer(app)

    def start(self, index: int, is_spawned: bool) -> None:
        """Set the child up, which sends `worker_process_init`. `index` counts the pool from 0."""
        process = billiard.current_process()
        process.index = index
        process.name = multiprocessing.current_process().name = f"ForkPoolWorker-{index + 1}"
        if is_spawned:
            os.environ["FORKED_BY_MULTIPROCESSING"] = "1"
            self._app.loader.init_worker()
        self._deferrer.wrap_tasks()
        process_initializer(self._app, self.hostname)

    def stop(self) -> None:
        process_destructor(os.getpid(), 0)

    def run(self, call: bytes) -> bytes:
        """Returns, pickled: whether the call returned, its value or error, and deferred writes."""
        try:
            target, args = pickle.loads(call)
            value, writes = self._deferrer.call(self._app.tasks[args[0]], partial(target, *args))
            outcome = True, value, writes
        except Exception:
            outcome = False, ExceptionInfo(), None
        try:
            return pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            failure = MaybeEncodingError(error, outcome[1])
            info = ExceptionInfo((MaybeEncodingError, failure, error.__traceback__))
            return pickle.dumps((False, info, outcome[2]))
