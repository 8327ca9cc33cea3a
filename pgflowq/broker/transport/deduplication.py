"""Numbers each task that is sent, so that a retry of one that did arrive adds no second message."""

from __future__ import annotations

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pgflowq.errors import DatabaseUnavailable

# A sender has one row. While a snapshot is held open, each send walks all its earlier versions.
_SENDS_PER_SENDER = 64


class DedupKey(NamedTuple):
    """Identifies one send. A sender sends one at a time, so the database keeps its last number."""

    sender: str | None = None
    number: int = 0


_unused: deque[DedupKey] = deque()
_unconfirmed: ContextVar[tuple[str, DedupKey] | None] = ContextVar(
    "pgflowq_unconfirmed", default=None
)


@contextmanager
def dedup_key_for(body: str) -> Iterator[DedupKey]:
    """A new key, or the same again if this thread's last send had this body and raised."""
    unconfirmed = _unconfirmed.get()
    dedup_key = unconfirmed[1] if unconfirmed and unconfirmed[0] == body else _new_key()
    try:
        yield dedup_key
    except DatabaseUnavailable:
        _unconfirmed.set((body, dedup_key))
        raise
    if unconfirmed:
        _unconfirmed.set(None)
    if dedup_key.number < _SENDS_PER_SENDER:
        _unused.append(DedupKey(dedup_key.sender, dedup_key.number + 1))


def _new_key() -> DedupKey:
    try:
        return _unused.pop()
    except IndexError:
        return DedupKey(uuid.uuid4().hex, 1)


def _forget_inherited_keys() -> None:
    _unused.clear()
    _unconfirmed.set(None)


os.register_at_fork(after_in_child=_forget_inherited_keys)
