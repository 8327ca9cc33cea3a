"""Stops a handler at its step's timeout, as far as that can be done without killing a process."""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.process.child import Interrupted

_DEBUGGERS = {"bdb", "pydevd", "_pydevd_bundle"}
"""The modules behind pdb, and behind the debuggers of PyCharm and VS Code."""


class Timeout:
    """Makes one call of a task's handler, and sets the task's `stop_reason` if that overruns."""

    def __init__(self, task: InFlightTask) -> None:
        self._task = task
        self._seconds = task.step.spec["timeout"]
        self._may_interrupt = False
        self._is_waived = False

    def call(self, handler: Callable[[], Any]) -> Any:
        if self._seconds is None:
            return handler()
        if threading.current_thread() is not threading.main_thread():
            with self._timer(self._seconds, lambda: None):  # No signal can reach the handler.
                return handler()
        # A signal also ends a sleep or a blocking read. SIGALRM belongs to pytest-timeout.
        ident, earlier = threading.get_ident(), signal.signal(signal.SIGUSR2, self._interrupt)
        try:
            with self._timer(self._seconds, lambda: signal.pthread_kill(ident, signal.SIGUSR2)):
                try:
                    self._may_interrupt = True
                    self._interrupt()  # A very short timeout may have passed already.
                    return handler()
                finally:
                    self._may_interrupt = False
        finally:
            signal.signal(signal.SIGUSR2, earlier or signal.SIG_DFL)

    async def acall(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        if self._seconds is None:
            return await handler()
        loop, running = asyncio.get_running_loop(), asyncio.current_task()
        assert running
        try:
            with self._timer(self._seconds, lambda: loop.call_soon_threadsafe(running.cancel)):
                return await handler()
        except asyncio.CancelledError as error:
            if self._task.stop_reason:  # The loop would drop the traceback of a cancelled task.
                raise Interrupted(self._task.why_stopped()) from error
            raise

    @contextmanager
    def _timer(self, seconds: float, stop: Callable[[], object]) -> Iterator[None]:
        def expire() -> None:
            self._is_waived = _is_in_debugger()
            if not self._is_waived:
                self._task.stop_reason = "timeout"
                stop()

        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            yield
        finally:
            # A handler that held the GIL to its end has kept the timer from firing.
            is_late = time.monotonic() > deadline
            timer.cancel()
            timer.join()
            if is_late and not self._is_waived:
                self._task.stop_reason = "timeout"

    def _interrupt(self, *_: object) -> None:
        if self._may_interrupt and self._task.stop_reason:
            self._may_interrupt = False
            raise Interrupted(self._task.why_stopped())


def _is_in_debugger() -> bool:
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] in _DEBUGGERS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )
