"""A worker's row in the registry."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Collection
from importlib.metadata import version

from pgflowq.db.listener import Listener
from pgflowq.db.statements import statements
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.service import DedicatedConnection, Trouble

SQL = statements(__file__)


class Heartbeat:
    def __init__(
        self,
        line: DedicatedConnection,
        worker_id: str,
        worker: WorkerSettings,
        catalog: Catalog,
        listener: Listener,
    ) -> None:
        self.interval = min(2.0, worker.lease / 4)
        self._line = line
        self._lease = worker.lease
        self._catalog = catalog
        self._listener = listener
        self._identity = {
            "worker_id": worker_id,
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "version_ids": catalog.own_versions,
            "concurrency": worker.concurrency,
            "environment": worker.environment,
            "git_commit": worker.git_commit,
            "pinned_only": worker.pinned_only,
            "pgflowq_version": version("pgflowq"),
        }

    async def beat(
        self, status: str, held: Collection[InFlightTask], trouble: Trouble | None = None
    ) -> bool:
        """Say that the worker lives, and return whether an operator has asked it to drain."""
        state = self._identity | {
            "status": status,
            "queues": list(self._catalog.channels),
            "step_ids": list(self._catalog.steps),
            "running_tasks": len(held),
            "hears_notifications": self._listener.hearing,
        }
        if trouble:
            state["stuck_seconds"] = time.monotonic() - trouble.since
            state["unable_to"] = trouble.unable_to
        slots = [assignment.job.token for assignment in held if assignment.step.spec["limit"]]
        rows = await self._line.fetch(SQL["beat"], [json.dumps(state), self._lease, slots])
        return bool(rows[0][0])
