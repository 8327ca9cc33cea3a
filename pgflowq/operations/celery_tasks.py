"""Celery's tasks as an operator sees them. Nothing here needs Celery, or the app's code.

A task that has not begun is a message in a queue. A running one is in its worker's heartbeat, and
a finished one is a row of the result backend. No index has their names, so each search is bounded.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pgflowq.db.database import Database
from pgflowq.db.statements import statements

SQL = statements(__file__)

Read = Callable[..., list[Any]]
"""Runs a statement with keyword parameters, and returns its rows as named tuples."""

Stage = Literal["waiting", "scheduled", "reserved", "running", "finished", "failed"]

REACH = 10_000
"""How many messages or results one search looks at."""

_LARGEST_VALUE_BYTES = 1_000_000


@dataclass
class CeleryTask:
    state: str
    """A stage before "finished", or Celery's own word for a stored state, such as "SUCCESS"."""
    task_id: str | None
    name: str | None = None
    args: str | None = None
    """Its `argsrepr`. The arguments themselves are never read."""
    kwargs: str | None = None
    queue: str | None = None
    message_id: int | None = None
    key_prefix: str = ""
    result_key: str | None = None
    worker: str | None = None
    since: datetime | None = None
    """When it was sent, began to run, or had its state stored."""
    eta: datetime | None = None
    retries: str | None = None
    is_revoked: bool = False
    error: str | None = None
    traceback: str | None = None
    result: str | None = None
    """The stored result as JSON, which only `find_result` reads."""
    why_hidden: Literal["size", "format"] | None = None


class Position(NamedTuple):
    """Where a page ended: a time, and a message's queue and id or else a result's key."""

    at: datetime | None = None
    key: str | None = None
    message_id: int | None = None


class Page(NamedTuple):
    tasks: list[CeleryTask]
    next: Position | None = None
    is_cut_short: bool = False
    """Whether the search gave up before it had filled the page."""


def list_tasks(
    read: Read, stage: Stage, queue: str | None, name: str | None, after: Position, size: int
) -> Page:
    """A page of the tasks at a stage whose names contain `name`. Results have no queue."""
    if stage == "running":
        tasks = [
            task
            for task in running_tasks(read)
            if queue in (None, task.queue) and (name or "") in (task.name or "")
        ]
        start = after.message_id or 0
        following = Position(message_id=start + size) if len(tasks) > start + size else None
        return Page(tasks[start : start + size], following)
    # One row more than the page holds says whether another page follows.
    reach = REACH if name or stage == "failed" else size + 1
    params = {"name": name, "wanted": size + 1, "reach": reach, **after._asdict()}
    if stage in ("finished", "failed"):
        read(SQL["follow_the_index"])
        rows = read(SQL["results"], only_failed=stage == "failed", **params)
        found = [_stored(row) if row.matches else None for row in rows]
        positions = [Position(row.expires_at, row.key) for row in rows]
    else:
        rows = read(SQL["messages"], stage=stage, queue=queue, **params)
        found = [row.task and _message(row.task) for row in rows]
        positions = [Position(row.at, row.queue, row.message_id) for row in rows]
    tasks = [task for task in found[:size] if task]
    if stage == "reserved":  # With `acks_late`, a running task still has its message.
        running = {task.task_id for task in running_tasks(read)}
        tasks = [task for task in tasks if task.task_id not in running]
    if len(rows) > size:
        return Page(tasks, positions[size - 1])
    return Page(tasks, positions[-1], True) if rows and rows[-1].is_last_seen else Page(tasks)


def running_tasks(read: Read, task_id: str | None = None) -> list[CeleryTask]:
    """The tasks that live workers ran at their last heartbeats, oldest first."""
    return [CeleryTask("running", **row._asdict()) for row in read(SQL["running"], id=task_id)]


def find_message(
    read: Read, task_id: str, queue: str | None, message_id: int | None, everywhere: bool
) -> tuple[CeleryTask | None, bool]:
    """A task's message, and whether that answer is certain. `queue` and `message_id` are a hint."""
    if queue and message_id is not None:
        (row,) = read(SQL["message"], queue=queue, message_id=message_id)
        if row.task and row.task["task_id"] == task_id:
            return _message(row.task), True
    (row,) = read(SQL["find_message"], id=task_id, reach=2**62 if everywhere else REACH // 2)
    return row.task and _message(row.task), row.is_complete


def find_result(read: Read, task_id: str, key: str | None) -> CeleryTask | None:
    """A task's stored state. `key` is a hint. Its value is read only if that is plain JSON."""
    for row in read(SQL["result"], id=task_id, key=key, largest=_LARGEST_VALUE_BYTES):
        task = _stored(row)
        if row.value is None:
            task.why_hidden = "size"
            return task
        try:
            meta = json.loads(row.value.decode())
            task.result = _printable(json.dumps(meta["result"], ensure_ascii=False))
        except (ValueError, LookupError, TypeError, RecursionError):
            task.why_hidden = "format"
            return task
        # An earlier release stored no summary.
        task.state = _printable(str(meta.get("status", task.state)))
        if isinstance(traceback := meta.get("traceback"), str):
            task.traceback = _printable(traceback)
        return task
    return None


def revoke_task(database: Database, task_id: str, key_prefix: str, terminate: bool) -> None:
    """Keep a task from starting. With `terminate`, also stop it if it runs."""
    database.fetch(
        "select pgflowq.revoke_celery_task(%s, %s, %s)", [task_id, key_prefix, terminate]
    )


def _message(fields: dict[str, Any]) -> CeleryTask:
    times: dict[str, Any] = {name: _moment(fields[name]) for name in ("since", "eta")}
    return CeleryTask(**fields | times)


def _stored(row: Any) -> CeleryTask:
    details: Any = row.details or {}
    return CeleryTask(
        details.get("state") or ("SUCCESS" if row.succeeded else "unknown"),
        row.key.partition("celery-task-meta-")[2],
        row.task_name,
        since=row.stored_at,
        result_key=row.key,
        **{name: details.get(name) for name in ("args", "kwargs", "worker", "error", "traceback")},
    )


def _moment(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        if text and (moment := datetime.fromisoformat(text)).tzinfo:
            return moment.astimezone(UTC)
    return None


def _printable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no page can hold."""
    return text.encode(errors="replace").decode()
