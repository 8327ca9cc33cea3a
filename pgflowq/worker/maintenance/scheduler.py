"""Fires the schedules. Every worker does, and the database lets one of them have each slot."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import UTC, datetime

import psycopg

from pgflowq.client.client import Client
from pgflowq.db.loops import on_loop
from pgflowq.db.statements import statements
from pgflowq.definitions.context import WorkerSettings
from pgflowq.definitions.workflow import WorkflowDefinition, as_json
from pgflowq.errors import DatabaseUnavailable, DefinitionError, PgflowqError, QueueError
from pgflowq.releases import releases
from pgflowq.schedules.declaring import declare
from pgflowq.schedules.planning import new_run
from pgflowq.schedules.saved import Saved
from pgflowq.worker.service import wait_for

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.worker")

_REVIEW_SECONDS = 5.0
_SHORTEST_WAIT_SECONDS = 0.05


class Scheduler:
    """Sleeps until the next slot or a change, so a worker without schedules pays next to nothing.

    It borrows pooled connections. A burst worker fires only what was due in its first round, or a
    short interval would keep it alive for ever.
    """

    def __init__(
        self,
        client: Client,
        worker_id: str,
        worker: WorkerSettings,
        definitions: list[WorkflowDefinition],
    ) -> None:
        self._client = client
        self._database = client.database
        self._worker_id = worker_id
        self._worker = worker
        self._definitions = definitions
        self._horizon: datetime | None = None
        self._review_at = 0.0
        self._changed = asyncio.Event()
        self._database.listener.subscribe("pgflowq_workflows", on_loop(self._changed.set))

    async def register(self) -> None:
        """Declare the app's workflows. It takes a worker that has sent its first heartbeat."""
        if self._worker.pinned_only:
            pinned = [definition for definition in self._definitions if definition.release]
            await asyncio.to_thread(declare, self._client, pinned, "release")
        elif self._definitions:
            await asyncio.to_thread(
                declare, self._client, self._definitions, "starting", self._worker_id
            )

    async def fire(self) -> None:
        await wait_for(self._changed, await asyncio.to_thread(self._round))

    async def fire_what_is_due(self) -> bool:
        """Returns whether anything was."""
        has_fired = False
        while await asyncio.to_thread(self._round) == 0:
            has_fired = True
        return has_fired

    def _round(self) -> float:
        """Fire one slot of each workflow that is due, and return the seconds to the next round."""
        ((now, due, next_at, held),) = self._database.fetch_once(
            SQL["due"], [self._worker_id, self._horizon]
        )
        began_at = time.monotonic()
        if self._worker.burst:
            self._horizon, next_at = now, None
        waits = []
        for row in due or ():
            try:
                waits.append(self._fire(Saved(row), now.astimezone(UTC)))
            except DatabaseUnavailable:
                raise
            except (PgflowqError, psycopg.Error) as error:  # It stays due, and the others go on.
                logger.error("could not fire workflow %s: %s", row["workflow_name"], error)
        if began_at >= self._review_at and not self._worker.pinned_only:
            self._review(held)
        if next_at:
            waits.append(next_at.timestamp() - now.timestamp() - (time.monotonic() - began_at))
        return min([_REVIEW_SECONDS, *waits])

    def _fire(self, saved: Saved, now: datetime) -> float:
        definition, due_at = saved.definition, saved.next_fire_at
        name, recurrence = definition.workflow_name, definition.recurrence(due_at)
        assert due_at and recurrence
        slot, next_at = recurrence.turn(due_at, now, definition.catch_up)
        run = refusal = None
        try:
            run = new_run(
                self._database, definition, self._worker.environment, self._worker.git_commit
            )
        except (DefinitionError, QueueError) as error:
            refusal = str(error)
        ((outcome, run_id, reason, look_again_in),) = self._database.fetch_once(
            SQL["fire"],
            [name, saved.row["digest"], due_at, slot, next_at, run and as_json(run), refusal],
        )
        if outcome is None:
            return max(float(look_again_in), _SHORTEST_WAIT_SECONDS)
        fields = {"workflow": name, "scheduled_for": (slot or due_at).isoformat()}
        if outcome != "started":
            logger.warning("slot %s: %s", outcome, reason, extra=fields)
            return 0.0
        fields["run_id"] = run_id
        logger.info("workflow fired", extra=fields)
        if definition.release and (warning := releases.no_worker_warning(self._database, run_id)):
            logger.warning("%s", warning, extra=fields)
        return 0.0

    def _review(self, held: int) -> None:
        """Take back what a worker with other code has left, and retire what the code has lost."""
        if held < len(self._definitions):
            declare(self._client, self._definitions, "running", self._worker_id)
        kept = [definition.workflow_name for definition in self._definitions]
        params = [self._worker_id, list(self._client.app.flows), kept]
        for (name,) in self._database.fetch_once(SQL["retire"], params):
            logger.info("workflow is gone from the code", extra={"workflow": name})
        self._review_at = time.monotonic() + _REVIEW_SECONDS
