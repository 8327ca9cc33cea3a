"""How far ahead a step's tasks are claimed, which depends on how short they have proved."""

from __future__ import annotations

from typing import NamedTuple


class PrefetchTier(NamedTuple):
    budget: int
    """Its place, from 1, among the budgets of a claim."""
    longest_mean: float
    proof: int
    """How many tasks must have been timed."""
    depth: float
    """How many tasks may be claimed for each child."""
    batch: int
    """How many a child is handed at once."""


# At any pace, what is claimed ahead is about a tenth of a second of work or less.
ALONE = PrefetchTier(1, float("inf"), 0, 1, 1)
PACES = (
    ALONE,
    PrefetchTier(2, 0.1, 4, 1.5, 1),
    PrefetchTier(3, 0.02, 4, 4, 1),
    PrefetchTier(4, 0.0025, 6, 40, 10),
    PrefetchTier(5, 0.00025, 16, 500, 250),
)
OVERLAPPING = PrefetchTier(6, float("inf"), 0, 0, 0)
"""Async handlers, which are bounded by a setting instead."""

SLOW_SECONDS = 0.15
"""A task that has run this long disproves that its step is short."""

_REMEMBERED_TASKS = 64


class Stopwatch:
    """The moving mean of a step's running times."""

    __slots__ = ("_count", "_mean")

    def __init__(self) -> None:
        self._count = 0
        self._mean = 0.0

    def record(self, seconds: float) -> None:
        if self._count < _REMEMBERED_TASKS:
            self._count += 1
        self._mean += (seconds - self._mean) / self._count

    def reset(self) -> None:
        self._count = 0

    @property
    def pace(self) -> PrefetchTier:
        return next(
            pace
            for pace in reversed(PACES)
            if self._count >= pace.proof and self._mean <= pace.longest_mean
        )
