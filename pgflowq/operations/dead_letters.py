"""Messages that could not be read or kept killing their worker."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from pgflowq.broker.queues import ensure_queue
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.errors import QueueError
from pgflowq.operations.queues import face_of

SQL = statements(__file__)

_BATCH = 500


class DeadLetter(NamedTuple):
    set_aside_id: int
    """The number by which the commands and the dashboard know it."""
    queue_name: str
    message_id: int
    reason: str
    set_aside_at: datetime
    body: str | None
    """Its JSON text, up to the length asked for."""
    task: str | None
    """This and the rest are from a Celery message's headers, which a long body would crowd out."""
    task_id: str | None
    args: str | None
    kwargs: str | None


def list_set_aside(
    database: Database,
    queue: str | None = None,
    *,
    before: int | None = None,
    limit: int = 100,
    body_length: int = 2000,
) -> list[DeadLetter]:
    """The newest first. `before` is the last id of the previous page."""
    if queue is not None:
        face_of(database, queue)
    params = {"queue": queue, "before": before, "limit": limit, "length": body_length}
    return list(map(DeadLetter._make, database.fetch(SQL["list"], params)))


def replay_set_aside(
    database: Database, queue: str, ids: Collection[int] | None = None, *, up_to: int | None = None
) -> int:
    """Send a Celery queue's set-aside messages again, all or those given, and count them.

    Those with an id above `up_to` stay.
    """
    if face_of(database, queue) == "flows":
        raise QueueError(
            f'Queue "{queue}" belongs to flows, where a message is set aside only if it has no '
            "task, so it would be set aside again. Discard it. To repeat a run, retry the run."
        )
    ensure_queue(database, queue, "celery")
    return _take(database, queue, ids, up_to, replay=True)


def discard_set_aside(
    database: Database, queue: str, ids: Collection[int] | None = None, *, up_to: int | None = None
) -> int:
    """Delete a queue's set-aside messages, all or those given, and count them.

    Those with an id above `up_to` stay.
    """
    face_of(database, queue)
    return _take(database, queue, ids, up_to, replay=False)


def _take(
    database: Database, queue: str, ids: Collection[int] | None, up_to: int | None, replay: bool
) -> int:
    wanted = None if ids is None else list(ids)
    # What is set aside anew while this goes on lies above the newest id, and stays.
    ((newest, missing),) = database.fetch(SQL["survey"], {"queue": queue, "ids": wanted})
    if missing:
        raise QueueError(
            f'Queue "{queue}" has no set-aside message {", ".join(map(str, missing))}, '
            "so nothing was changed. `pgflowq queues set-aside` lists them."
        )
    newest = newest if up_to is None else up_to
    total = 0
    while taken := database.fetch(SQL["take"], [queue, wanted, newest, replay, _BATCH])[0][0]:
        total += taken
    return total
