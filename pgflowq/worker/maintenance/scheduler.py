"""Fires the schedules. Every worker does, and the database lets one of them have each tick."""

from __future__ import annotations

import asyncio
import time
from datetime import UTC, datetime

import psycopg

from pgflowq.db.loops import on_loop
from pgflowq.definitions.workflow import as_json
from pgflowq.errors import DatabaseUnavailable, DefinitionError, PgflowqError, QueueError
from pgflowq.releases import releases
from pgflowq.schedules.declaring import declare
from pgflowq.schedules.planning import new_run
from pgflowq.schedules.stored import WorkflowRow
from pgflowq.worker.logs import logger
from pgflowq.worker.service import WorkerState, wait_for

_DUE = "select * from pgflowq.due_workflows(%s, %s)"
_FIRE = """
    select outcome, run_id::text, reason, look_again_in
    from pgflowq.fire_workflow(%s, %s, %s, %s, %s, %s::jsonb, %s)
"""
_RETIRE = "select pgflowq.retire_workflows(%s, %s::text[], %s::text[])"

_RECONCILE_SECONDS = 5.0
_SHORTEST_WAIT_SECONDS = 0.05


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
        if self._settings.pinned_only:
            pinned = [definition for definition in self._definitions if definition.release]
            await asyncio.to_thread(declare, client, pinned, "release")
        elif self._definitions:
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
        ((now, due, next_at, declared),) = self._database.fetch_once(_DUE, params)
        began_at = time.monotonic()
        if self._settings.burst:
            self._horizon, next_at = now, None
        waits = []
        for row in due or ():
            try:
                waits.append(self._fire(WorkflowRow(row), now.astimezone(UTC)))
            except DatabaseUnavailable:
                raise
            except (PgflowqError, psycopg.Error) as error:  # It stays due, and the others go on.
                logger.error("could not fire workflow %s: %s", row["workflow_name"], error)
        if began_at >= self._reconcile_at and not self._settings.pinned_only:
            self._reconcile(declared)
        if next_at:
            waits.append(next_at.timestamp() - now.timestamp() - (time.monotonic() - began_at))
        return min([_RECONCILE_SECONDS, *waits])

    def _fire(self, stored: WorkflowRow, now: datetime) -> float:
        """Fire or skip a workflow's due tick, and return the seconds until the next look."""
        definition, due_at = stored.definition, stored.next_fire_at
        name, recurrence = definition.workflow_name, definition.recurrence(due_at)
        assert due_at and recurrence
        tick, next_at = recurrence.plan_firing(due_at, now, definition.catch_up)
        run = refusal = None
        try:
            run = new_run(
                self._database, definition, self._settings.environment, self._settings.git_commit
            )
        except (DefinitionError, QueueError) as error:
            refusal = str(error)
        params = [name, stored.row["digest"], due_at, tick, next_at, run and as_json(run), refusal]
        ((outcome, run_id, reason, look_again_in),) = self._database.fetch_once(_FIRE, params)
        if outcome is None:
            return max(float(look_again_in), _SHORTEST_WAIT_SECONDS)
        fields = {"workflow": name, "scheduled_for": (tick or due_at).isoformat()}
        if outcome != "started":
            logger.warning("tick %s: %s", outcome, reason, extra=fields)
            return 0.0
        fields["run_id"] = run_id
        logger.info("workflow fired", extra=fields)
        if definition.release and (warning := releases.no_worker_warning(self._database, run_id)):
            logger.warning("%s", warning, extra=fields)
        return 0.0

    def _reconcile(self, declared: int) -> None:
        """Declare our workflows again if other code replaced any, and retire the removed ones."""
        if declared < len(self._definitions):
            declare(self._worker.client, self._definitions, "running", self._worker.id)
        kept = [definition.workflow_name for definition in self._definitions]
        params = [self._worker.id, list(self._worker.client.app.flows), kept]
        for (name,) in self._database.fetch_once(_RETIRE, params):
            logger.info("workflow is gone from the code", extra={"workflow": name})
        self._reconcile_at = time.monotonic() + _RECONCILE_SECONDS
