"""How far ahead tasks are claimed: about a tenth of a second of work, by their recent times.

A task's depth is how many like it may be claimed for each child.
"""

from __future__ import annotations

import math
from collections import Counter, deque

ALONE = 1
"""No prefetch: a task is claimed only for a child that is free."""
UNTRIED = 64
"""The depth of a step that has too few times of its own, while the worker's tasks are short."""
OVERLAPPING = 0
"""That of async handlers, whose number is bounded by `--async-concurrency` instead."""
_MEASURED = (2, 8, 32, 128, 500, 1000)
"""Any other depth is rounded down to one of these, so that similar steps share a budget."""

DEPTHS = (ALONE, UNTRIED, OVERLAPPING, *_MEASURED)
"""A claim has a budget for each, in this order. `claim_tasks` knows the first two."""

SLOW_SECONDS = 0.15
"""Once a prefetched task has run this long, its step goes back to `ALONE`."""

_SECONDS_AHEAD = 0.1
_FEWEST_TIMES = 4
_REMEMBERED_TIMES = 64
_REMEMBERED_KEYS = 500


class Stopwatch:
    """The moving mean of a step's running times. They count on the worker's, `overall`, too."""

    __slots__ = ("_count", "_mean", "_overall")

    def __init__(self, overall: Stopwatch | None = None) -> None:
        self._overall = overall
        self._count = 0
        self._mean = 0.0

    def record(self, seconds: float) -> None:
        if self._count < _REMEMBERED_TIMES:
            self._count += 1
        self._mean += (seconds - self._mean) / self._count
        if self._overall:
            self._overall.record(seconds)

    def start_over(self, seconds: float) -> None:
        """Forget the times, because a task that they called short has run so long already."""
        self._count, self._mean = 0, seconds
        if self._overall:
            self._overall.start_over(seconds)

    @property
    def expected(self) -> float:
        """The seconds that the next task will probably take, or infinity if there is no telling."""
        if self._count >= _FEWEST_TIMES:
            return self._mean
        return max(self._mean, self._overall.expected) if self._overall else math.inf

    def allows(self, depth: int) -> bool:
        return (depth - 1) * self.expected <= _SECONDS_AHEAD

    def depth(self, deepest: float = math.inf) -> int:
        """The greatest depth that the times allow, up to `deepest`."""
        choices = _MEASURED if self._count >= _FEWEST_TIMES else (UNTRIED,)
        return max((d for d in choices if d <= deepest and self.allows(d)), default=ALONE)


class RecentKeys:
    """The keys of a step's latest claimed tasks, for a step whose keys take turns.

    What has been claimed ahead runs before any newcomer. So a child may have about two tasks of the
    busiest key ahead of it, however quick they are.
    """

    def __init__(self) -> None:
        self.deepest = 2.0
        """How many tasks may be claimed for each child."""
        self._keys: deque[str] = deque(maxlen=_REMEMBERED_KEYS)

    def record(self, keys: list[str]) -> None:
        self._keys.extend(keys)
        self.deepest = 2 * len(self._keys) / max(Counter(self._keys).values())
