"""When a cron expression fires in a time zone.

Its fields give the times on the wall clock. Which instants those are, when the clocks change, is
decided here: a fixed time fires once, at its first occurrence or when the gap ends, and an
expression with a wildcard hour follows real time.
"""

from __future__ import annotations

import datetime as dt
import difflib
import re
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pgflowq.cron_fields import Fields, fields_of
from pgflowq.errors import DefinitionError

__all__ = ["next_occurrence"]

_LONGEST_EXPRESSION = 500
# Other schedulers draw these at random, but every worker must agree on a slot.
_RANDOM_FIELD = re.compile(r"\b[rh]\b", re.IGNORECASE)


def next_occurrence(expression: str, after: datetime, timezone: str = "UTC") -> datetime:
    """The first firing later than `after`, with the zone's offset at that moment.

    Raises DefinitionError for an expression that is malformed or can never occur.
    """
    zone = _zone(timezone)
    after = in_utc(after, "after=")
    fields = _parsed(expression)
    hours = fields_of(expression)[1]
    follows_real_time = "*" in hours or hours == "0-23"

    local = after.astimezone(zone)
    # In the first pass through a repeated hour, earlier times on the clock are still to come.
    to_be_repeated = local.replace(fold=1).astimezone(UTC) - after
    later: list[datetime] = []
    for wall in fields.times(local.replace(tzinfo=None) - to_be_repeated):
        instants = _instants(wall, zone)
        if not follows_real_time:
            instants = instants[:1] or [_end_of_gap(wall, zone)]
        later += [instant for instant in instants if instant > after]
        if instants and instants[0] > after:
            break
    if not later:
        raise DefinitionError(
            f"The cron expression {expression!r} can never occur. Check its day and month."
        )
    found = min(later).astimezone(zone)
    return found.replace(
        tzinfo=dt.timezone(found.utcoffset() or timedelta(), found.tzname() or ""), fold=0
    )


def in_utc(moment: datetime, what: str) -> datetime:
    """Datetimes of one zone compare by their wall clocks, which is wrong in a repeated hour."""
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise DefinitionError(f"{what} takes a datetime with a time zone, not {moment!r}.")
    if not 1900 <= moment.year <= 9000:
        raise DefinitionError(f"{what} takes a time from 1900 to 9000, not {moment}.")
    return moment.astimezone(UTC)


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError, TypeError):
        known = {zone.lower(): zone for zone in available_timezones()}
        closest = difflib.get_close_matches(str(name)[:100].lower(), known, n=1)
        example = known[closest[0]] if closest else "Europe/Paris"
        raise DefinitionError(
            f'There is no time zone {name!r}. Use an IANA name, such as "{example}".'
        ) from None


def _parsed(expression: str) -> Fields:
    if not isinstance(expression, str) or len(expression) > _LONGEST_EXPRESSION:
        raise DefinitionError(
            f"A cron expression is text of up to {_LONGEST_EXPRESSION} characters."
        )
    texts = fields_of(expression)
    if expression.lstrip().startswith("@") and len(texts) == 1:
        raise DefinitionError(
            f"The cron expression {expression!r} is malformed: there is no such alias. "
            "Use @hourly, @daily, @weekly, @monthly or @yearly."
        )
    if len(texts) != 5:
        for_seconds = " For seconds, use every=." if len(texts) > 5 else ""
        raise DefinitionError(
            f"The cron expression {expression!r} needs five fields (minute, hour, day of month, "
            f"month, day of week) and has {len(texts)}.{for_seconds}"
        )
    if _RANDOM_FIELD.search(expression):
        raise DefinitionError(f"The cron expression {expression!r} is random. Give a fixed value.")
    try:
        return Fields(*texts)
    except ValueError as error:
        raise DefinitionError(f"The cron expression {expression!r} is malformed: {error}") from None


def _instants(wall: datetime, zone: ZoneInfo) -> list[datetime]:
    """When the clocks show this time: once, twice in a repeated hour, or never in a gap."""
    first, second = _readings(wall, zone)
    return sorted({first, second}) if first <= second else []


def _end_of_gap(wall: datetime, zone: ZoneInfo) -> datetime:
    late, early = (int(reading.timestamp()) for reading in _readings(wall, zone))
    jump = bisect_left(
        range(early, late),
        wall,
        key=lambda second: datetime.fromtimestamp(second, zone).replace(tzinfo=None),
    )
    return datetime.fromtimestamp(early + jump, UTC)


def _readings(wall: datetime, zone: ZoneInfo) -> tuple[datetime, datetime]:
    """A wall time by the offsets before and after a change of the clocks."""
    before, after = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    return before, after
