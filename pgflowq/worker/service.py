"""What the supervisor's services share: the worker's state, connections and retries."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from pgflowq.client.client import Client
from pgflowq.db.connection import reconnect_delays
from pgflowq.db.database import Database, Params, Rows, Session
from pgflowq.definitions.context import WorkerSettings
from pgflowq.errors import DatabaseUnavailable, PgflowqError
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.logs import logger
from pgflowq.worker.outcome_notices import OutcomeNotices

Round = Callable[[], Awaitable[None]]
"""One round of a service. It is called again as soon as it returns, so it does its own waiting."""


class Stuck(NamedTuple):
    """What a worker has been unable to do, and why, since a moment of the monotonic clock."""

    since: float
    unable_to: str


class WorkerState:
    """What each part of a worker is given. A worker that starts over gets a new one, and id."""

    def __init__(self, client: Client, settings: WorkerSettings) -> None:
        self.id = str(uuid.uuid4())
        self.client = client
        self.database = client.database
        self.settings = settings
        self.catalog = Catalog(client, settings.queues)
        self.notices = OutcomeNotices(self.catalog) if client.app.has_hooks_for_outcomes else None
        self.draining = asyncio.Event()
        """Set once the worker takes no more tasks."""
        self.connections: list[DedicatedConnection] = []

    def new_connection(self, name: str) -> DedicatedConnection:
        """A connection for one service, which the supervisor closes when the worker stops."""
        self.connections.append(DedicatedConnection(self.database, name))
        return self.connections[-1]


class DedicatedConnection:
    """One connection on a thread of its own, so that a service waits for nothing but itself.

    It uses no executor, whose two futures for each call cost half as much again as the call.
    """

    def __init__(self, database: Database, name: str) -> None:
        self.is_connected = False
        self._session = Session(database)
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._run, name=f"pgflowq-{name}", daemon=True).start()

    async def fetch(self, statement: str, params: Params = None) -> Rows:
        answer: asyncio.Future[Rows | Exception] = self._loop.create_future()
        self._jobs.put(partial(self._fetch, statement, params, answer))
        if isinstance(outcome := await answer, Exception):
            raise outcome
        return outcome

    async def connect(self) -> None:
        if not self.is_connected:
            await self.fetch("select 1")

    def disconnect(self) -> None:
        """Close the connection. The next use opens it again."""
        if self.is_connected:
            self.is_connected = False
            self._jobs.put(self._session.close)

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        with closing(self._session):
            while job := self._jobs.get():
                job()

    def _fetch(
        self, statement: str, params: Params, answer: asyncio.Future[Rows | Exception]
    ) -> None:
        if answer.cancelled():
            return
        outcome: Rows | Exception
        try:
            outcome = self._session.fetch_once(statement, params)
        except Exception as error:
            outcome = error
        self.is_connected = not isinstance(outcome, DatabaseUnavailable)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(_deliver, answer, outcome)


def _deliver(answer: asyncio.Future[Rows | Exception], outcome: Rows | Exception) -> None:
    if not answer.cancelled():
        answer.set_result(outcome)


async def repeat(what: str, run_round: Round, on_failure: Callable[[Exception], None]) -> None:
    """Repeat a round until it is cancelled, backing off while it raises a `PgflowqError`.

    `what` completes "could not ..." in the log. Any other error ends it, and goes to `on_failure`.
    """
    delays = None
    while True:
        try:
            await run_round()
        except PgflowqError as error:
            delays = delays or reconnect_delays()
            delay = next(delays)
            logger.warning("could not %s, trying again in %.1f s: %s", what, delay, error)
            await asyncio.sleep(delay)
        except Exception as error:
            return on_failure(error)
        else:
            if delays:
                logger.info("able to %s again", what)
            delays = None


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()
