"""Where the moments of a run lie on its timeline, in per cent of its width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta


@dataclass(frozen=True)
class Timeline:
    start: datetime
    end: datetime
    pauses: Sequence[tuple[datetime, datetime]]
    """From each stop to its retry. They take no width, or a day's pause would hide every step."""

    @property
    def length(self) -> timedelta:
        return self._elapsed(self.end) or timedelta.resolution

    @property
    def left_out(self) -> timedelta:
        return self.end - self.start - self._elapsed(self.end)

    def position(self, moment: datetime) -> float:
        return 100 * (self._elapsed(moment) / self.length)

    def _elapsed(self, moment: datetime) -> timedelta:
        paused = (min(moment, until) - since for since, until in self.pauses if since < moment)
        return moment - self.start - sum(paused, timedelta())
