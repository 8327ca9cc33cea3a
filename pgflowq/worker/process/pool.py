"""Keeps a worker's children alive: starts them, notices their deaths and replaces them."""

from __future__ import annotations

import asyncio
import signal
from collections import deque
from collections.abc import Callable
from typing import Any

from pgflowq.errors import ConfigurationError
from pgflowq.worker.process.child_handle import ChildProcess
from pgflowq.worker.process.fork_server import ForkServer
from pgflowq.worker.process.protocol import Channel

_START_TRIES = 3
_RESTART_SECONDS = 0.5


class ProcessPool:
    """`on_death` gets each child that ends, and `on_failure` the reason why no more can start."""

    def __init__(
        self,
        fork_server: ForkServer,
        size: int,
        make_child: Callable[[int], ChildProcess],
        on_death: Callable[[ChildProcess, str], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.children: list[ChildProcess] = []
        self._size = size
        self._make_child = make_child
        self._on_death = on_death
        self._on_failure = on_failure
        self._awaiting_pid: deque[ChildProcess] = deque()
        self._failed_starts = 0
        self._all_gone = asyncio.Event()
        self._events = Channel(fork_server.events, self._on_events, self._on_fork_server_died)
        for _ in range(size):
            self._add()

    async def close(self, hook_seconds: float) -> None:
        """Tell the children to exit, and wait about as long as an idle one and its hooks need."""
        self._size = 0
        for child in self.children:
            if child.is_ready:
                child.dismiss()
            else:
                child.kill()
        if self.children:
            all_gone = asyncio.create_task(self._all_gone.wait())
            await asyncio.wait([all_gone], timeout=2 + hook_seconds)
        self._events.close()
        for child in self.children:
            child.close()

    def _add(self) -> None:
        if len(self.children) < self._size:
            taken = {child.index for child in self.children}
            child = self._make_child(min(set(range(self._size)) - taken))
            self.children.append(child)
            self._awaiting_pid.append(child)

    def _on_events(self, events: list[Any]) -> None:
        for pid, exit_code in events:
            if exit_code is None:
                self._awaiting_pid.popleft().pid = pid
            elif child := next((c for c in self.children if c.pid == pid), None):
                self._remove(child, _cause_of_death(exit_code))

    def _remove(self, child: ChildProcess, cause: str) -> None:
        child.is_retiring = True
        child.read_remaining_messages()
        self.children.remove(child)
        self._on_death(child, cause)
        child.close()
        if not self._size:
            if not self.children:
                self._all_gone.set()
        elif child.is_ready:
            self._failed_starts = 0
            self._add()
        else:
            self._failed_starts += 1
            if self._failed_starts < _START_TRIES * self._size:
                asyncio.get_running_loop().call_later(_RESTART_SECONDS, self._add)
            else:
                self._on_failure(ConfigurationError(f"Children cannot start: the last {cause}."))

    def _on_fork_server_died(self) -> None:
        self._size = 0
        for child in list(self.children):
            child.kill()
            self._remove(child, "was orphaned")
        self._on_failure(ConfigurationError("The process that forks the children was killed."))


def _cause_of_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    name = signal.Signals(-exit_code).name if -exit_code in set(signal.Signals) else -exit_code
    return f"was killed by signal {name}"
