"""The results that a worker has yet to record, and the order in which to try them."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.service import Trouble

Batch = list[InFlightTask]

_TASKS_PER_BATCH = 1000
_BYTES_PER_BATCH = 4_000_000
_LIGHT_BYTES = 16_000
# Results that are held back stop a worker's claims only once they threaten its memory.
_MOST_TASKS = 50_000
_MOST_BYTES = 256_000_000


@dataclass(slots=True)
class _Setback:
    cause: str
    since: float = field(default_factory=time.monotonic)
    failed_tries: int = 0


class Backlog:
    """Keeps results that could not be stored apart from new ones, which do not wait for them."""

    def __init__(self) -> None:
        self._sizes: dict[InFlightTask, int] = {}
        self._bytes = 0
        self._new: deque[InFlightTask] = deque()
        self._retries: deque[Batch] = deque()
        self._is_turn_of_retries = False
        self._behind_locks: dict[str, Batch] = {}
        self._held_back: dict[InFlightTask, _Setback] = {}
        self._held_back_bytes = 0
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def is_full(self) -> bool:
        """Whether claiming more would only pile up results."""
        return len(self._sizes) > min(
            len(self._held_back) + _TASKS_PER_BATCH, _MOST_TASKS
        ) or self._bytes > min(self._held_back_bytes + 8 * _BYTES_PER_BATCH, _MOST_BYTES)

    @property
    def has_batch(self) -> bool:
        return bool(self._new or self._retries)

    @property
    def locked_runs(self) -> list[str]:
        return list(self._behind_locks)

    @property
    def trouble(self) -> Trouble | None:
        """What keeps back the result that has been held back for longest."""
        for assignment, setback in self._held_back.items():
            task = f"{assignment.step.label} in run {assignment.job.run_id}"
            return Trouble(setback.since, f"record the result of {task}: {setback.cause}")
        return None

    def is_light(self, assignment: InFlightTask) -> bool:
        """Whether a result is small and has given no trouble, so that storing it will be quick."""
        return self._sizes[assignment] <= _LIGHT_BYTES and assignment not in self._held_back

    def add(self, finished: Batch) -> None:
        for assignment in finished:
            size = len(assignment.result.output or assignment.result.traceback or "")
            self._sizes[assignment] = size
            self._bytes += size
            if assignment.job.run_id in self._behind_locks:
                self.wait_for_lock(assignment)
            else:
                self._new.append(assignment)
        self._changed.set()

    async def wait_for_batch(self) -> None:
        while not self.has_batch:
            self._changed.clear()
            await self._changed.wait()

    def take(self) -> Batch:
        """The next results to try, if any. New results and retries take turns."""
        self._is_turn_of_retries = not self._is_turn_of_retries
        if self._retries and (self._is_turn_of_retries or not self._new):
            return self._retries.popleft()
        batch: Batch = []
        size = 0
        while self._new and len(batch) < _TASKS_PER_BATCH and size <= _BYTES_PER_BATCH:
            batch.append(self._new.popleft())
            size += self._sizes[batch[-1]]
        return batch

    def remove(self, batch: Batch) -> None:
        for assignment in batch:
            size = self._sizes.pop(assignment)
            self._bytes -= size
            if self._held_back.pop(assignment, None):
                self._held_back_bytes -= size

    def retry(self, batch: Batch, cause: str, delay: float = 0) -> None:
        """Try a batch again in two halves, so that a result which spoils it ends up alone.

        The halves are of equal weight, since the largest result is the likeliest culprit.
        """
        for assignment in batch:
            self._hold_back(assignment, cause)
        light = sorted(batch, key=self._sizes.__getitem__)
        heavy: Batch = []
        excess = sum(self._sizes[assignment] + 1 for assignment in batch)
        while excess > 0:
            heavy.append(light.pop())
            excess -= 2 * (self._sizes[heavy[-1]] + 1)
        for half in filter(None, [light, heavy]):
            asyncio.get_running_loop().call_later(delay, self._make_due, half)

    def count_failure(self, assignment: InFlightTask, cause: str) -> int:
        """Note that a result has failed by itself, and return how often it has."""
        setback = self._hold_back(assignment, cause)
        setback.failed_tries += 1
        return setback.failed_tries

    def wait_for_lock(self, assignment: InFlightTask) -> None:
        """Keep a result, and those of its run that follow, until `unlock` is called."""
        self._hold_back(assignment, "another transaction has locked the run")
        self._behind_locks.setdefault(assignment.job.run_id, []).append(assignment)

    def unlock(self, run_id: str) -> None:
        self._new += self._behind_locks.pop(run_id)
        self._changed.set()

    def _hold_back(self, assignment: InFlightTask, cause: str) -> _Setback:
        if assignment not in self._held_back:
            self._held_back[assignment] = _Setback(cause)
            self._held_back_bytes += self._sizes[assignment]
        self._held_back[assignment].cause = cause
        return self._held_back[assignment]

    def _make_due(self, batch: Batch) -> None:
        self._retries.append(batch)
        self._changed.set()
