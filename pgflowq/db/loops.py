"""Calling into an asyncio event loop from the threads that wait on the database."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress


def on_loop(callback: Callable[..., object], *args: object) -> Callable[..., None]:
    """Wrap a callback so that another thread can have the running loop call it."""
    loop = asyncio.get_running_loop()

    def call(*more: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback, *(args + more))

    return call
