"""Fires the schedules. Every worker does, and the database lets one of them have each tick."""

from __future__ import annotations

import asyncio
import random
import time
from datetime import UTC, datetime

from pgflowq.db.loops import on_loop
from pgflowq.releases import releases
from pgflowq.schedules.declaring import USE_SCHEDULE, declare, made_at_run_time
from pgflowq.schedules.planning import RunPlanner
from pgflowq.schedules.stored import WorkflowRow
from pgflowq.worker.logs import logger
from pgflowq.worker.maintenance.firing import fire_ticks
from pgflowq.worker.service import WorkerState, wait_for

_FIND_DUE = "select * from pgflowq.find_due_workflows(%s, %s)"
_READ_DUE = "select pgflowq.read_due_workflows(%s, %s::text[], %s)"
_RETIRE = "select pgflowq.retire_workflows(%s, %s::text[], %s::text[])"

_RECONCILE_SECONDS = 5.0
# Each firing is a subtransaction, and more than 64 of those slow down the server's other sessions.
_TICKS_PER_BATCH = 50


class Scheduler:
    """Sleeps until the next tick or a change, so a worker without schedules pays next to nothing.

    It borrows pooled connections. A burst worker fires only what was due in its first round, or a
    short interval would keep it alive for ever.
    """

    def __init__(self, worker: WorkerState) -> None:
        self._worker = worker
        self._database = worker.database
        self._settings = worker.settings
        self._definitions = worker.catalog.workflows
        self._horizon: datetime | None = None
        self._reconcile_at = 0.0
        self._changed = asyncio.Event()
        self._database.listener.subscribe("pgflowq_workflows", on_loop(self._changed.set))

    async def register(self) -> None:
        """Declare the app's workflows. The worker must have sent its first heartbeat."""
        client = self._worker.client
        if commit := self._settings.git_commit:
            await asyncio.to_thread(releases.record_workers, self._database, commit)
        if self._settings.pinned_only:
            pinned = [definition for definition in self._definitions if definition.release]
            await asyncio.to_thread(declare, client, pinned, "release")
        elif self._definitions:
            for name in await asyncio.to_thread(made_at_run_time, client, self._definitions):
                logger.warning(
                    "the code's workflow replaces one that was made at run time",
                    extra={"workflow": name},
                )
            await asyncio.to_thread(declare, client, self._definitions, "starting", self._worker.id)

    async def fire(self) -> None:
        """Fire what is due, unless the worker is draining, and wait for the next tick."""
        is_draining = self._worker.draining.is_set()
        await wait_for(self._changed, 1 if is_draining else await asyncio.to_thread(self._round))

    async def fire_what_is_due(self) -> bool:
        """Fire until nothing is due, and return whether anything was."""
        has_fired = False
        while await asyncio.to_thread(self._round) == 0:
            has_fired = True
        return has_fired

    def _round(self) -> float:
        """Fire one tick of each workflow that is due, and return the seconds to the next round."""
        params = [self._worker.id, self._horizon]
        ((now, due, next_at, declared),) = self._database.fetch_once(_FIND_DUE, params)
        began_at = time.monotonic()
        if self._settings.burst:
            self._horizon, next_at = now, None
        waits = self._fire(due, now.astimezone(UTC))
        if began_at >= self._reconcile_at and not self._settings.pinned_only:
            self._reconcile(declared)
        if next_at:
            waits.append(next_at.timestamp() - now.timestamp() - (time.monotonic() - began_at))
        return min([_RECONCILE_SECONDS, *waits])

    def _fire(self, due: list[str], now: datetime) -> list[float]:
        """Fire the named workflows in batches, and return how soon each needs another look."""
        planner = RunPlanner(self._database, self._settings.environment, self._settings.git_commit)
        batches = [due[at : at + _TICKS_PER_BATCH] for at in range(0, len(due), _TICKS_PER_BATCH)]
        # Every worker has the same list. In orders of their own they share it, and seldom collide.
        random.shuffle(batches)
        waits: list[float] = []
        for names in batches:
            if self._worker.draining.is_set():
                return []
            rows = self._database.fetch_once(_READ_DUE, [self._worker.id, names, now])
            workflows = [WorkflowRow(row) for (row,) in rows]
            # If another worker has fired them all, look again to learn their next ticks.
            waits += fire_ticks(self._database, planner, workflows, now) if rows else [0.05]
        return waits

    def _reconcile(self, declared: int) -> None:
        """Declare our workflows again if other code replaced any, and retire the removed ones."""
        if declared < len(self._definitions):
            declare(self._worker.client, self._definitions, "running", self._worker.id)
        kept = [definition.workflow_name for definition in self._definitions]
        params = [self._worker.id, list(self._worker.client.app.flows), kept]
        for (name,) in self._database.fetch_once(_RETIRE, params):
            logger.warning(
                "workflow is gone from the code, and fires no more. %s",
                USE_SCHEDULE,
                extra={"workflow": name},
            )
        self._reconcile_at = time.monotonic() + _RECONCILE_SECONDS
