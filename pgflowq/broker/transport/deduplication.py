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


class Receipt(NamedTuple):
    """A sender sends one message at a time, so the database keeps only its last number."""

    sender: str | None = None
    number: int = 0


_unused: deque[Receipt] = deque()
_in_doubt: ContextVar[tuple[str, Receipt] | None] = ContextVar("pgflowq_in_doubt", default=None)


@contextmanager
def receipt_for(body: str) -> Iterator[Receipt]:
    """A new receipt, or the same again if this thread's last send was this one and raised."""
    doubt = _in_doubt.get()
    receipt = doubt[1] if doubt and doubt[0] == body else _new_receipt()
    try:
        yield receipt
    except DatabaseUnavailable:
        _in_doubt.set((body, receipt))
        raise
    if doubt:
        _in_doubt.set(None)
    if receipt.number < _SENDS_PER_SENDER:
        _unused.append(Receipt(receipt.sender, receipt.number + 1))


def _new_receipt() -> Receipt:
    try:
        return _unused.pop()
    except IndexError:
        return Receipt(uuid.uuid4().hex, 1)


def _forget_inherited_receipts() -> None:
    _unused.clear()
    _in_doubt.set(None)


os.register_at_fork(after_in_child=_forget_inherited_receipts)
