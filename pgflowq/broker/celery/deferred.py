"""Writes that are collected in place of being made, so that they can share a transaction."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

Send = tuple[str, list[Any]]
"""A statement that puts a message in one queue, and its parameters."""


@dataclass(slots=True)
class Deferred:
    """The tasks that are sent, and if there is a `task_id`, that task's successful result."""

    task_id: str | None
    sends: list[Send] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.sends or self.results)

    def add_result(self, value: bytes, life: timedelta | None, **arguments: object) -> None:
        arguments |= {"value": base64.b64encode(value), "life": life and life.total_seconds()}
        self.results.append(to_json(arguments).decode())

    def as_json(self) -> tuple[list[str], list[str]]:
        """The results and the sends, as objects for pgflowq.celery_record."""
        return self.results, [_send_as_json(*params) for _, params in self.sends]


def _send_as_json(queue: str, body: str, lane: str, *rest: Any) -> str:
    due_at, ttl, transient_id, *_ = rest
    fields = {"queue": queue, "lane": lane, "due_at": due_at, "transient_id": transient_id}
    head = to_json(fields | {"ttl": None if ttl is None else ttl.total_seconds()}).decode()
    return f'{head[:-1]},"body":{body}}}'
