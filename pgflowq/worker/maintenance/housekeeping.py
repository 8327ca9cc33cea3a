"""The chores that any worker does for all: no other process has to run for them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from pgflowq.broker.leases import LeaseKeeper
from pgflowq.client.client import Client
from pgflowq.db.loops import on_loop
from pgflowq.db.statements import statements
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.service import DedicatedConnection, wait_for

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.worker")

_POLLED_PER_ROUND = 8
_SLOW_ROUND_SECONDS = 5.0


class Housekeeper:
    """Polls behind the notifications, recovers lost tasks, ends waits and follows new versions."""

    def __init__(
        self,
        line: DedicatedConnection,
        client: Client,
        worker: WorkerSettings,
        catalog: Catalog,
        leases: LeaseKeeper,
        look_at: Callable[[str], None],
    ) -> None:
        self._line = line
        self._listener = client.database.listener
        self._worker = worker
        self._catalog = catalog
        self._leases = leases
        self._look_at = look_at
        self._rotation: deque[str] = deque()
        self._stirred: set[str] = set()
        self._were_stirred: set[str] = set()
        self._new_versions = asyncio.Event()
        self._listener.subscribe("pgflowq_versions", on_loop(self._new_versions.set))
        self._subscribe()

    async def sweep(self) -> None:
        """One round a second, of the queues that have had news or leases, and a few more."""
        polled = self._next_in_rotation()
        for queue in polled:
            self._look_at(queue)
        began_at = time.monotonic()
        if self._leases.may_recover:
            await self._recover_lost_tasks(polled)
        while await self.expire_waits():
            pass
        interval = min(1.0, self._worker.lease / 4)
        await asyncio.sleep(max(interval, 10 * min(time.monotonic() - began_at, interval / 4)))

    async def expire_waits(self) -> int:
        return int((await self._line.fetch(SQL["expire_waits"]))[0][0])

    async def mend(self) -> None:
        """Put back queues and messages that were removed behind the engine's back."""
        ((resent, _),) = await self._line.fetch(SQL["mend"], [list(self._catalog.channels)])
        if resent:
            logger.warning("sent %d tasks again whose messages were missing", resent)

    async def mend_slowly(self) -> None:
        await self.mend()
        await asyncio.sleep(_SLOW_ROUND_SECONDS)

    async def learn_versions(self) -> None:
        known = self._catalog.steps
        await asyncio.to_thread(self._catalog.refresh)
        if self._catalog.steps is not known:
            self._subscribe()

    async def follow_versions(self) -> None:
        await wait_for(self._new_versions, _SLOW_ROUND_SECONDS)
        await self.learn_versions()

    async def _recover_lost_tasks(self, polled: list[str]) -> None:
        # A lease may follow its news by a moment, so a queue is looked at in two rounds.
        queues = sorted({*polled, *self._stirred, *self._were_stirred})
        stirred, self._stirred = self._stirred, set()
        self._were_stirred |= stirred
        ((reports, leased),) = await self._line.fetch(
            SQL["find_lost_tasks"], [queues, self._worker.lease]
        )
        self._were_stirred = stirred
        self._stirred.update(leased)
        # The search may itself have been held up by an outage.
        if reports != "[]" and self._leases.may_recover:
            ((count,),) = await self._line.fetch(SQL["settle_lost_tasks"], [reports])
            if count:
                logger.warning("recovered %d tasks whose worker was lost", count)

    def _subscribe(self) -> None:
        served = set(self._rotation)
        for queue, channel in self._catalog.channels.items():
            if queue not in served:
                self._rotation.append(queue)
                self._listener.subscribe(channel, on_loop(self._hear, queue))
            self._hear(queue)

    def _hear(self, queue: str) -> None:
        self._stirred.add(queue)
        self._look_at(queue)

    def _next_in_rotation(self) -> list[str]:
        queues = list(self._rotation)[:_POLLED_PER_ROUND]
        self._rotation.rotate(-len(queues))
        return queues
