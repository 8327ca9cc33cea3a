"""How far ahead a step's tasks are claimed, which depends on how long they have taken so far."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple


class PrefetchTier(NamedTuple):
    """How the tasks of a step are claimed and handed out, given how long they take."""

    budget: int
    """Its place, from 1, in a claim's budgets: how many tasks of each tier may be claimed."""
    longest_mean: float
    """The longest mean running time, in seconds, of a step in this tier."""
    min_samples: int
    """How many tasks must have been timed."""
    depth: float
    """How many tasks may be claimed for each child."""
    batch: int
    """How many a child is handed at once."""


# In every tier, what is claimed ahead is about a tenth of a second of work or less.
ALONE = PrefetchTier(1, float("inf"), 0, 1, 1)
"""No prefetch: a task is claimed only for a child that is free."""
TIERS = (
    ALONE,
    PrefetchTier(2, 0.1, 4, 2, 1),
    PrefetchTier(3, 0.02, 4, 4, 1),
    PrefetchTier(4, 0.0025, 6, 40, 10),
    PrefetchTier(5, 0.00025, 16, 500, 250),
)
OVERLAPPING = PrefetchTier(6, float("inf"), 0, 0, 0)
"""The tier of async handlers, whose number is bounded by `--async-concurrency` instead."""

SLOW_SECONDS = 0.15
"""Once a prefetched task has run this long, its step goes back to `ALONE`."""

_REMEMBERED_TASKS = 64
_REMEMBERED_KEYS = 500


@dataclass(slots=True)
class Stopwatch:
    """The moving mean of a step's running times."""

    _count: int = 0
    mean: float = 0.0

    def record(self, seconds: float) -> None:
        if self._count < _REMEMBERED_TASKS:
            self._count += 1
        self.mean += (seconds - self.mean) / self._count

    def reset(self) -> None:
        self._count = 0

    def tier(self, deepest: float) -> PrefetchTier:
        """The deepest tier that the times allow, and whose depth is no more than `deepest`."""
        return next(
            tier
            for tier in reversed(TIERS)
            if self._count >= tier.min_samples
            and self.mean <= tier.longest_mean
            and tier.depth <= deepest
        )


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
