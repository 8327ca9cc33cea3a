"""Ends the processes of a handler that was stopped, and spares those of the other handlers."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from pgflowq.worker.process.process_table import Process, ProcessTable

_current: ContextVar[Subprocesses] = ContextVar("pgflowq_subprocesses")


class Subprocesses:
    """The programs that are started in the context in which this was made: one attempt's."""

    __slots__ = ("_found", "_started", "began_at", "is_stopped")

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.is_stopped = False
        self._started: Sequence[subprocess.Popen[Any]] = ()
        self._found: Sequence[Process] = ()
        _current.set(self)

    def add(self, program: subprocess.Popen[Any]) -> None:
        self._started = [*self.running(), program]

    def running(self) -> list[subprocess.Popen[Any]]:
        # Not `poll`, which would take the exit status from asyncio.
        return [program for program in self._started if program.returncode is None]

    def prepare_to_kill(self, read_table: Callable[[], ProcessTable]) -> None:
        """Call it before the handler is stopped, which may kill a shell but not its command."""
        self.is_stopped = True
        if programs := self.running():
            self._found = read_table().trees(program.pid for program in programs)

    def kill(self) -> bool:
        """Return whether anything was left to kill."""
        programs = self.running()
        for program in programs:
            with suppress(OSError):
                os.kill(program.pid, signal.SIGKILL)
        killed = [process.kill() for process in self._found]
        return bool(programs) or any(killed)


def track_subprocesses() -> None:
    """Have `subprocess.Popen`, which asyncio uses too, tell each attempt what it has started.

    Async handlers share a thread, so the operating system cannot say which one started what.
    """
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_record(program: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        start(program, *args, **kwargs)
        if subprocesses := _current.get(None):
            subprocesses.add(program)

    subprocess.Popen.__init__ = start_and_record  # type: ignore[method-assign, assignment]
