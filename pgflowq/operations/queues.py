"""Queues of both faces: their figures, pausing and purging."""

from __future__ import annotations

from typing import NamedTuple

from pgflowq.broker.queues import QueueKind, ensure_queue
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.errors import QueueError, choices

SQL = statements(__file__)

# It stores Celery's remote control, events and replies, none of which is an operator's work.
_TRANSIENT_STORE = "pgflowq.transient"
_PURGE_BATCH = 1000


class QueueFigures(NamedTuple):
    name: str
    face: QueueKind
    paused: bool
    depth: int
    """Messages that are due and wait for a worker."""
    delayed: int
    running: int
    """Messages that a worker holds, prefetched ones included."""
    oldest_age: float | None
    """Seconds since the oldest waiting message fell due."""
    set_aside: int


class Purged(NamedTuple):
    cancelled_runs: int
    deleted_messages: int
    """Not counting those that went with a run."""


def list_queues(database: Database) -> list[QueueFigures]:
    queues = map(QueueFigures._make, database.fetch(SQL["figures"]))
    return [queue for queue in queues if queue.name != _TRANSIENT_STORE or queue.set_aside]


def pause_queue(database: Database, name: str) -> bool:
    """Stop workers from taking more, and return false if it was paused already."""
    _face_of_own_queue(database, name)
    return bool(database.fetch(SQL["pause"], [name, True])[0][0])


def resume_queue(database: Database, name: str) -> bool:
    """Let workers take from a queue again, and return false if it was not paused."""
    face_of(database, name)
    return bool(database.fetch(SQL["pause"], [name, False])[0][0])


def purge_queue(database: Database, name: str) -> Purged:
    """Remove what now waits in a queue, due or not. In a flow queue that cancels the runs."""
    face = _face_of_own_queue(database, name)
    ensure_queue(database, name, face)
    if face == "celery":
        return Purged(0, database.fetch_once(SQL["purge_celery"], [name])[0][0])
    reached, up_to, runs, messages = 0, None, 0, 0
    while reached is not None:
        ((up_to, reached, cancelled, deleted),) = database.fetch(
            SQL["purge_flows"], [name, reached, up_to, _PURGE_BATCH]
        )
        runs += cancelled
        messages += deleted
    return Purged(runs, messages)


def face_of(database: Database, name: str) -> QueueKind:
    """Whose queue it is. An unknown one is refused."""
    faces: dict[str, QueueKind] = dict(database.fetch(SQL["faces"]))
    if name not in faces:
        known = faces.keys() - {_TRANSIENT_STORE}
        raise QueueError(f'No queue is named "{name}". {choices(name, known)}')
    return faces[name]


def _face_of_own_queue(database: Database, name: str) -> QueueKind:
    if name == _TRANSIENT_STORE:
        raise QueueError(
            f'"{name}" carries Celery\'s remote control and replies, so it is never paused or '
            "purged. Name a task queue."
        )
    return face_of(database, name)
