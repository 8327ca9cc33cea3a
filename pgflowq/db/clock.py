"""The database's time, for what a process must stamp before it sends it: the ids of new runs.

Runs are ordered, searched, counted and deleted by the time in their ids. So that time has to be the
database's, however wrong the clock of the machine that starts them.
"""

from __future__ import annotations

import time
from typing import NamedTuple

READ_CLOCK = "select (extract(epoch from clock_timestamp()) * 1000000)::bigint * 1000"
"""The database's time in nanoseconds, for `DatabaseClock.set`."""

# Two clocks drift apart by a few hundredths of a second in this time, at worst.
_GOOD_FOR_NANOSECONDS = 600 * 10**9
_LARGEST_JUMP_NANOSECONDS = 10**8


class _Reading(NamedTuple):
    offset: int
    """What to add to this machine's time."""
    wall: int
    monotonic: int


class DatabaseClock:
    """This machine's clock, corrected by how far it was from the database's when last compared."""

    def __init__(self) -> None:
        self._reading: _Reading | None = None

    @property
    def needs_setting(self) -> bool:
        """Whether it was never set, or long ago, or this machine's clock has jumped since."""
        if not (reading := self._reading):
            return True
        elapsed = time.monotonic_ns() - reading.monotonic
        jump = time.time_ns() - reading.wall - elapsed
        return abs(elapsed) > _GOOD_FOR_NANOSECONDS or abs(jump) > _LARGEST_JUMP_NANOSECONDS

    def set(self, answer: int, asked_at: int) -> None:
        """Take the answer to `READ_CLOCK`, which was sent at the `time.time_ns()` of `asked_at`."""
        now = time.time_ns()
        # A clock that agrees to within the round trip is more exact than any correction.
        offset = 0 if asked_at <= answer <= now else answer - now
        self._reading = _Reading(offset, now, time.monotonic_ns())

    def time_ns(self) -> int:
        assert self._reading
        return time.time_ns() + self._reading.offset
