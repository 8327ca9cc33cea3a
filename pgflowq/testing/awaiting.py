"""Lets the sync helpers call async handlers, hooks and mocks."""

from __future__ import annotations

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Coroutine
from typing import Any

from pgflowq.worker.execution.event_loop import start_event_loop
from pgflowq.worker.process.child import Interrupted

# As in a worker, async handlers share one loop, whichever loop the test itself may be on.
_event_loop = functools.cache(start_event_loop)


def awaited(value: Any) -> Any:
    """The value itself, or if it is a coroutine, its result."""
    while inspect.iscoroutine(value):
        value = _result_of(value)
    return value


def _result_of(coroutine: Coroutine[Any, Any, Any]) -> Any:
    has_begun, has_ended = threading.Event(), threading.Event()

    async def run() -> Any:
        has_begun.set()
        try:
            return await coroutine
        finally:
            has_ended.set()

    loop = _event_loop()
    # A timeout that struck before the `try` would leave the coroutine running.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        running = asyncio.run_coroutine_threadsafe(run(), loop)
    except BaseException:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return running.result()
    except Interrupted:
        has_begun.wait()  # If it were cancelled before that, it would never say that it has ended.
        running.cancel()
        has_ended.wait()  # Its `finally` blocks are part of the attempt.
        raise
