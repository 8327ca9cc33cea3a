"""One pool and one listener for each database, however many connections and backends use it."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar
from urllib.parse import quote, urlencode

import psycopg

from pgflowq.broker.timeouts import connect_options, cut_off_when_late
from pgflowq.db.connection import Connection
from pgflowq.db.database import RETRY_SECONDS, Database, Params, Rows, retry_seconds_for_wait
from pgflowq.db.statements import statements
from pgflowq.db.url import resolve_url
from pgflowq.errors import DatabaseUnavailable, PgflowqError

T = TypeVar("T")
SQL = statements(__file__)
logger = logging.getLogger("pgflowq.broker")

SWEEP_SECONDS = 5.0
_SWEEP_BATCH = 500
_LOCATION = ("service", "host", "hostaddr", "port", "dbname")

_lock = threading.RLock()
_databases: dict[str, SharedDatabase] = {}
_abandoned: deque[SharedDatabase] = deque()
_patience: ContextVar[float] = ContextVar("pgflowq_patience")


class SharedDatabase(Database):
    """A database that stays open for as long as it has a user."""

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(lambda: _as_url({**connect_options(), **options}))
        self._key = _as_url(options)
        self.location = [options.get(name) for name in _LOCATION]
        """Which database this is, whatever the way of connecting to it."""
        self.sweep_at = 0.0
        self.has_alternative = False
        """Whether kombu has another URL to turn to, if this one raises."""
        self._users = 0

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with super().connection() as connection, cut_off_when_late(connection):
            yield connection

    def fetch_once(self, statement: str, params: Params = None) -> Rows:
        fetch = partial(self._fetch_restoring_tables, statement, params)
        return self.retry(fetch) if self._must_wait() else fetch()

    def retry(self, action: Callable[[], T], retry_seconds: float = RETRY_SECONDS) -> T:
        """Inside a task, go on until the database is back.

        Celery gives a publish three tries in under a second. Then it fails a task that has done
        its work, drops the rest of its chain and acknowledges it.
        """
        if not self._must_wait():
            return super().retry(action, _patience.get(retry_seconds))

        def act() -> T:
            try:
                return action()
            except DatabaseUnavailable as error:
                logger.warning("a task is waiting for the database: %s", error)
                raise

        return super().retry(act, _patience.get(math.inf))

    def _must_wait(self) -> bool:
        celery_state = sys.modules.get("celery._state")
        task = celery_state and celery_state.get_current_worker_task()
        return bool(task and not task.request.is_eager and not self.has_alternative)

    def _fetch_restoring_tables(self, statement: str, params: Params) -> Rows:
        try:
            return super().fetch_once(statement, params)
        except psycopg.errors.UndefinedTable:
            super().fetch_once(SQL["restore_tables"])
            return super().fetch_once(statement, params)

    def leave(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            del _databases[self._key]
        self.close()

    def leave_later(self) -> None:
        """Leave from a finalizer, which may have interrupted anything and can take no lock."""
        _abandoned.append(self)

    def sweep_if_due(self) -> None:
        """Delete a batch of expired results, queues and revokes. Every user takes a turn."""
        if time.monotonic() < self.sweep_at:
            return
        self.sweep_at = time.monotonic() + SWEEP_SECONDS
        try:
            if self.fetch_once(SQL["sweep"], [_SWEEP_BATCH]) == [(True,)]:
                self.sweep_at = time.monotonic() + 0.05
        except PgflowqError as error:
            logger.debug("could not sweep: %s", error)


@contextmanager
def waiting_until(deadline: float) -> Iterator[None]:
    """Make the reads inside carry on through an outage until a wait's deadline, and no longer."""
    remaining = None if deadline == math.inf else deadline - time.monotonic()
    token = _patience.set(retry_seconds_for_wait(remaining))
    try:
        yield
    finally:
        _patience.reset(token)


def database_url(url: str | None) -> str:
    """The URL itself, or for a bare `pgflowq://` that of the database that `App()` would use."""
    return str(resolve_url(None if url == "pgflowq://" else url))


def share_database(options: Mapping[str, str]) -> SharedDatabase:
    """Become a user of the database that libpq's `options` lead to. This does not connect."""
    key = _as_url(options)
    with _lock:
        if key not in _databases:
            _databases[key] = SharedDatabase(options)
        database = _databases[key]
        database._users += 1
        while _abandoned:
            _abandoned.popleft().leave()
        return database


def _as_url(options: Mapping[str, str]) -> str:
    return f"postgresql://?{urlencode(sorted(options.items()), quote_via=quote)}"


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
