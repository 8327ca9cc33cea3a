"""Tells a handler's own code from its branches: the asyncio tasks and threads that it starts."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

enclosing_checkpoints: ContextVar[tuple[str, ...]] = ContextVar("enclosing", default=())
"""The names of the checkpoints whose functions the running code is a part of."""


class Branches:
    """`trunk` is the asyncio task or the thread that has called the handler."""

    def __init__(self, trunk: object) -> None:
        self._trunk = trunk
        self._open_in_trunk = 0

    def is_in_trunk(self) -> bool:
        try:
            task = asyncio.current_task()
        except RuntimeError:  # This thread runs no event loop.
            task = None
        return (task or threading.current_thread()) is self._trunk

    def is_in_checkpoint(self) -> bool:
        """A thread inherits no context, so it belongs to the checkpoint that the trunk is in."""
        return bool(self._open_in_trunk or enclosing_checkpoints.get())

    @contextmanager
    def checkpoint(self, name: str) -> Iterator[None]:
        """Encloses the call of a checkpoint's function."""
        is_in_trunk = self.is_in_trunk()
        self._open_in_trunk += is_in_trunk
        outside = enclosing_checkpoints.set((*enclosing_checkpoints.get(), name))
        try:
            yield
        finally:
            enclosing_checkpoints.reset(outside)
            self._open_in_trunk -= is_in_trunk
