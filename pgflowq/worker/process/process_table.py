"""Finds and kills the processes below a given one. Only Linux has the table, in /proc."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    is_zombie: bool
    start_tick: int
    """With the pid, it tells a process from a later one that was given the same pid."""

    def started_after(self, moment: float) -> bool:
        """Whether it started after a `time.monotonic()`, or within the same tick of the clock."""
        time_asleep = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        return (self.start_tick + 1) / os.sysconf("SC_CLK_TCK") >= moment + time_asleep

    def kill(self) -> bool:
        """Return False if it is gone, or is another user's."""
        with suppress(OSError):
            if _read(self.pid).start_tick == self.start_tick:
                os.kill(self.pid, signal.SIGKILL)
                return True
        return False


class ProcessTable:
    """The processes that exist at the moment when it is made."""

    def __init__(self) -> None:
        self._processes: dict[int, Process] = {}
        self._children: dict[int, list[int]] = {}
        for pid in _all_pids():
            with suppress(OSError):
                process = self._processes[pid] = _read(pid)
                self._children.setdefault(process.parent, []).append(pid)

    def children(self, pid: int) -> list[Process]:
        return [self._processes[child] for child in self._children.get(pid, [])]

    def trees(self, roots: Iterable[int]) -> list[Process]:
        """These processes and all their descendants, less those that have ended."""
        found: dict[int, Process] = {}
        unvisited = list(roots)
        while unvisited:
            if (pid := unvisited.pop()) in self._processes and pid not in found:
                found[pid] = self._processes[pid]
                unvisited += self._children.get(pid, [])
        return [process for process in found.values() if not process.is_zombie]

    def started_by(self, leader: int) -> list[Process]:
        """What a session's leader has started. The session holds those whose parent has ended."""
        members = [p.pid for p in self._processes.values() if p.session == leader]
        return [process for process in self.trees(members) if process.pid != leader]


def _all_pids() -> list[int]:
    with suppress(OSError):
        # The /proc of another PID namespace would give the numbers of the wrong processes.
        if Path("/proc/self").readlink().name == str(os.getpid()):
            return [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]
    return []


def _read(pid: int) -> Process:
    # The fields follow the program's name, which is in brackets and may hold any character.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return Process(pid, int(fields[1]), int(fields[3]), fields[0] == b"Z", int(fields[19]))
