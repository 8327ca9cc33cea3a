"""When a cron expression fires in a time zone.

croniter finds the times on the wall clock. Which instants those are, when the clocks change, is
decided here: a fixed time fires once, at its first occurrence or when the gap ends, and an
expression with a wildcard hour follows real time.
"""

from __future__ import annotations

import datetime as dt
import difflib
import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pgflowq.errors import DefinitionError

__all__ = ["next_occurrence"]

_LONGEST_EXPRESSION = 500
# croniter would draw these anew each time, so no two workers would agree on a tick.
_RANDOM_FIELD = re.compile(r"\b[rh]\b", re.IGNORECASE)
_RANGE = re.compile(r"\b(\w+)-(\w+)(/\d+)?")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_WEEKDAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
_NUMBERS = {"l": 31} | {
    name: number for number, name in [*enumerate(_MONTHS, 1), *enumerate(_WEEKDAYS)]
}


def next_occurrence(expression: str, after: datetime, timezone: str = "UTC") -> datetime:
    """Find when a cron expression next fires.

    When the clocks change, a fixed hour fires once: the first time that it occurs, or as the gap
    ends. An expression with a wildcard hour follows real time.

    Args:
        expression: Five fields, such as `"30 2 * * *"`, or an alias such as `"@daily"`.
        after: A datetime with a time zone.
        timezone: The IANA zone whose clocks the expression is read by.

    Returns:
        The first firing later than `after`, with the zone's offset at that moment.

    Raises:
        DefinitionError: The expression is malformed or can never occur, the zone is unknown, or
            `after` has no time zone.
    """
    zone = _zone(timezone)
    after = in_utc(after, "after=")
    hours = _hour_field(expression)
    follows_real_time = "*" in hours or hours == "0-23"

    local = after.astimezone(zone)
    # In the first pass through a repeated hour, earlier times on the clock are still to come.
    to_be_repeated = local.replace(fold=1).astimezone(UTC) - after
    later: list[datetime] = []
    for wall in _wall_times(expression, local.replace(tzinfo=None) - to_be_repeated):
        instants = _instants(wall, zone)
        if not follows_real_time:
            instants = instants[:1] or [_end_of_gap(wall, zone)]
        later += [instant for instant in instants if instant > after]
        if instants and instants[0] > after:
            break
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


def _hour_field(expression: str) -> str:
    if not isinstance(expression, str) or len(expression) > _LONGEST_EXPRESSION:
        raise DefinitionError(
            f"A cron expression is text of up to {_LONGEST_EXPRESSION} characters."
        )
    fields = expression.lower().split()
    if len(fields) == 1 and fields[0].startswith("@"):
        return "*" if fields[0] == "@hourly" else "0"
    if len(fields) != 5:
        for_seconds = " For seconds, use every=." if len(fields) > 5 else ""
        raise DefinitionError(
            f"The cron expression {expression!r} needs five fields (minute, hour, day of month, "
            f"month, day of week) and has {len(fields)}.{for_seconds}"
        )
    if _RANDOM_FIELD.search(expression):
        raise DefinitionError(f"The cron expression {expression!r} is random. Give a fixed value.")
    return fields[1]


def _wall_times(expression: str, after: datetime) -> Iterator[datetime]:
    from croniter import CroniterBadDateError, croniter  # Only schedules pay for the import.

    plain = _RANGE.sub(_single_value, " ".join(expression.lower().split()))
    try:
        # As in cron, a day field that begins with `*` narrows the other. croniter calls that a bug.
        times = croniter(plain, after, implement_cron_bug=True)
    except ValueError as error:
        raise DefinitionError(f"The cron expression {expression!r} is malformed: {error}") from None
    try:
        while True:
            yield times.get_next(datetime)
    except (CroniterBadDateError, ValueError, OverflowError):
        raise DefinitionError(
            f"The cron expression {expression!r} can never occur. Check its day and month."
        ) from None


def _single_value(range: re.Match[str]) -> str:
    """Write a range of one value as that value, since croniter would read it as the whole field."""
    first, last = (
        int(end) if end.isdecimal() else _NUMBERS.get(end, end) for end in range.group(1, 2)
    )
    return range[1] if first == last else range[0]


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
