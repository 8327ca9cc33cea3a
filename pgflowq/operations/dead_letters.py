"""Dead letters: messages that could not be read, or that kept killing their worker.

They are moved out of their queue into a table, from which an operator replays or discards them.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from pgflowq.broker.queues import ensure_queue
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.errors import QueueError
from pgflowq.operations.queues import queue_kind

SQL = statements(__file__)

_BATCH = 500


class DeadLetter(NamedTuple):
    dead_letter_id: int
    """The id that the commands and the dashboard show. It is not the message's id in its queue."""
    queue_name: str
    message_id: int
    reason: str
    created_at: datetime
    body: str | None
    """Its JSON text, up to the length asked for."""
    task: str | None
    """This field and the next three come from a Celery message's headers, even if `body` is cut."""
    task_id: str | None
    args: str | None
    kwargs: str | None


def list_dead_letters(
    database: Database,
    queue: str | None = None,
    before: int | None = None,
    limit: int = 100,
    body_length: int = 2000,
) -> list[DeadLetter]:
    """List dead letters, newest first. `before` is the last id of the previous page."""
    if queue is not None:
        queue_kind(database, queue)
    params = {"queue": queue, "before": before, "limit": limit, "length": body_length}
    return list(map(DeadLetter._make, database.fetch(SQL["list"], params)))


def replay_dead_letters(
    database: Database, queue: str, ids: Collection[int] | None = None, *, up_to: int | None = None
) -> int:
    """Send a Celery queue's dead letters again, all or those given, and return their number.

    Those with an id above `up_to` stay.
    """
    if queue_kind(database, queue) == "flows":
        raise QueueError(
            f'Queue "{queue}" belongs to flows, where a message becomes a dead letter only if it '
            "has no task, so it would become one again. Discard it. To repeat a run, retry the run."
        )
    ensure_queue(database, queue, "celery")
    return _remove(database, queue, ids, up_to, replay=True)


def discard_dead_letters(
    database: Database, queue: str, ids: Collection[int] | None = None, *, up_to: int | None = None
) -> int:
    """Delete a queue's dead letters, all or those given, and return their number.

    Those with an id above `up_to` stay.
    """
    queue_kind(database, queue)
    return _remove(database, queue, ids, up_to, replay=False)


def _remove(
    database: Database, queue: str, ids: Collection[int] | None, up_to: int | None, replay: bool
) -> int:
    wanted = None if ids is None else list(ids)
    # Stop at the id that is newest now, or a message that keeps failing would be replayed forever.
    ((newest, missing),) = database.fetch(
        SQL["newest_and_missing"], {"queue": queue, "ids": wanted}
    )
    if missing:
        raise QueueError(
            f'Queue "{queue}" has no dead letter {", ".join(map(str, missing))}, '
            "so nothing was changed. `pgflowq queues dead-letters` lists them."
        )
    newest = newest if up_to is None else up_to
    statement = "select pgflowq.take_dead_letters(%s, %s::bigint[], %s::bigint, %s, %s::integer)"
    total = 0
    while removed := database.fetch(statement, [queue, wanted, newest, replay, _BATCH])[0][0]:
        total += removed
    return total
