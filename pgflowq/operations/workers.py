"""The registry of workers. One that serves both flows and Celery has a record for each."""

from __future__ import annotations

import time
from collections.abc import Collection
from datetime import datetime
from typing import Literal, NamedTuple

from pgflowq.broker.queues import QueueKind
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.errors import ConfigurationError

SQL = statements(__file__)

_POLL_SECONDS = 0.25


class WorkerRecord(NamedTuple):
    worker_id: str
    hostname: str
    pid: int
    status: Literal["running", "draining", "stopped", "lost"]
    """`draining` from the moment of the request; `lost` if it fell silent without stopping."""
    queues: list[str]
    concurrency: int
    running_tasks: int
    hears_notifications: bool
    environment: str | None
    git_commit: str | None
    pgflowq_version: str
    started_at: datetime
    heartbeat_at: datetime
    silent_for: float
    """Seconds since its last heartbeat, by the database's clock."""
    kind: QueueKind
    program: Literal["pgflowq worker", "celery worker"]
    node: str | None
    """Celery's name for it, such as `celery@host`."""

    @property
    def process(self) -> str:
        return f"{self.hostname}:{self.pid}"

    @property
    def is_live(self) -> bool:
        return self.status in ("running", "draining")

    @property
    def queues_in_words(self) -> str:
        """Its queues, worded to show that a draining or ended worker no longer serves them."""
        names = ", ".join(self.queues)
        return names if self.status == "running" else f"none (was {names})"


def list_workers(database: Database, *, include_ended: bool = False) -> list[WorkerRecord]:
    """The live workers, oldest first. With `include_ended`, the stopped and lost ones follow."""
    return list(map(WorkerRecord._make, database.fetch(SQL["list"], [include_ended])))


def served_queues(database: Database) -> set[str]:
    """The queues that a worker takes new tasks from, which a draining worker does not."""
    rows = database.fetch(SQL["served_queues"])
    return {name for (name,) in rows}


def drain_workers(
    database: Database,
    worker_ids: Collection[str] | None = None,
    *,
    hostname: str | None = None,
    queue: str | None = None,
    include_celery: bool = False,
) -> list[WorkerRecord]:
    """Ask the live workers that match to stop claiming, finish and exit, and return them.

    An id may be cut short, as long as only one worker has it. A `celery worker` matches only by
    its id, by a `queue`, or with `include_celery`: a deploy of flows may not start it again.
    """
    workers = list_workers(database)
    if worker_ids is not None:
        workers = list({w.worker_id: w for w in (_find(i, workers) for i in worker_ids)}.values())
    elif queue is None and not include_celery:
        workers = [worker for worker in workers if worker.program != "celery worker"]
    ids = [
        worker.worker_id
        for worker in workers
        if hostname in (None, worker.hostname) and (queue is None or queue in worker.queues)
    ]
    asked = database.fetch("select pgflowq.drain_workers(%s::uuid[])::text", [ids])
    return [w._replace(status="draining") for w in workers if (w.worker_id,) in asked]


def wait_for_workers(
    database: Database, workers: Collection[WorkerRecord], timeout: float | None
) -> list[WorkerRecord]:
    """Wait until the workers have stopped or are lost, and return any still live at the timeout."""
    awaited = {worker.worker_id for worker in workers}
    began_at = time.monotonic()
    while left := [worker for worker in list_workers(database) if worker.worker_id in awaited]:
        if timeout is not None and time.monotonic() - began_at >= timeout:
            break
        time.sleep(_POLL_SECONDS)
    return left


def _find(given: str, workers: list[WorkerRecord]) -> WorkerRecord:
    part = given.strip().lower()
    found = [w for w in workers if w.worker_id.startswith(part)]
    if not part or len(found) != 1:
        cause = "Several live workers have" if part and found else "No live worker has"
        raise ConfigurationError(
            f'{cause} the id "{given}", so none was drained. `pgflowq workers` lists them.'
        )
    return found[0]
