"""Run ids begin with their time, so a span of time is a range of the primary key."""

from __future__ import annotations

import uuid
from datetime import datetime

_LATEST_MILLISECOND = 2**48 - 1


def first_id_at(moment: datetime) -> uuid.UUID:
    """An id below those of all runs started from this moment on, and above all earlier ones."""
    milliseconds, fraction = divmod(max(round(moment.timestamp() * 1e6), 0), 1000)
    # After the version, 7, comes the rest of the time in quarters of a microsecond.
    return uuid.UUID(
        int=min(milliseconds, _LATEST_MILLISECOND) << 80 | (0x7000 + 4 * fraction) << 64
    )
