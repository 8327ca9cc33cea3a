"""The five fields of a cron expression, and the times on the wall clock that match them."""

from __future__ import annotations

import re
from calendar import monthrange
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta
from itertools import product
from typing import NamedTuple

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([0-9]+))?", re.ASCII)
_NEAREST_WEEKDAY = re.compile(r"([0-9]+)w|w([0-9]+)")
_LAST = -1
# The rarest date, February 29 on a given day of the week, comes within 40 years.
_DAYS_SEARCHED = 41 * 365


class _Field(NamedTuple):
    name: str
    values: range
    names: Mapping[str, int] = {}


def _numbered(names: str, first: int) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


_MINUTE = _Field("minute", range(60))
_HOUR = _Field("hour", range(24))
_DAY = _Field("day of the month", range(1, 32), {"l": 31})
_MONTH = _Field(
    "month", range(1, 13), _numbered("jan feb mar apr may jun jul aug sep oct nov dec", 1)
)
_WEEKDAY = _Field(
    "day of the week", range(7), _numbered("sun mon tue wed thu fri sat", 0) | {"7": 0}
)


def fields_of(expression: str) -> list[str]:
    """The fields as text, in lower case, with an alias such as `@daily` written out."""
    text = expression.strip().lower()
    return _ALIASES.get(text, text).split()


class Fields:
    """Raises ValueError for a malformed field."""

    def __init__(self, minute: str, hour: str, day: str, month: str, weekday: str) -> None:
        hours, minutes = sorted(_listed(hour, _HOUR)), sorted(_listed(minute, _MINUTE))
        self._times = list(product(hours, minutes))
        self._months = _listed(month, _MONTH)
        self._days: set[int] = set()
        self._days_near: set[int] = set()
        self._weekdays: set[int] = set()
        self._nth_weekdays: set[tuple[int, int]] = set()
        days, weekdays = (["*"] if text == "?" else text.split(",") for text in (day, weekday))
        for item in days:
            self._add_day(item)
        for item in weekdays:
            self._add_weekday(item)
        is_plain = not self._days_near and not self._nth_weekdays
        self._either_day_will_do = is_plain and "*" not in days + weekdays

    def times(self, after: datetime) -> Iterator[datetime]:
        """The matching times in order. There are none if its days never occur."""
        for day in (after.date() + timedelta(days=n) for n in range(_DAYS_SEARCHED)):
            if day.month in self._months and self._matches(day):
                for hour, minute in self._times:
                    if day > after.date() or (hour, minute) > (after.hour, after.minute):
                        yield datetime.combine(day, time(hour, minute))

    def _add_day(self, item: str) -> None:
        if near := _NEAREST_WEEKDAY.fullmatch(item):
            self._days_near.add(_value(near[1] or near[2], _DAY))
        else:
            self._days.update([_LAST] if item == "l" else _values(item, _DAY))

    def _add_weekday(self, item: str) -> None:
        weekdays, has_nth, nth = item.partition("#")
        if has_nth:
            number = _value(nth, _Field("week of the month", range(1, 6)))
            self._nth_weekdays.update(product(_values(weekdays, _WEEKDAY), [number]))
        elif item.startswith("l"):
            self._nth_weekdays.add((_value(item[1:], _WEEKDAY), _LAST))
        else:
            self._weekdays.update(_values(item, _WEEKDAY))

    def _matches(self, day: date) -> bool:
        last, weekday = monthrange(day.year, day.month)[1], day.isoweekday() % 7
        by_month = (
            day.day in self._days
            or (day.day == last and _LAST in self._days)
            or any(day.day == _nearest_weekday(day, near, last) for near in self._days_near)
        )
        by_week = (
            weekday in self._weekdays
            or (weekday, (day.day + 6) // 7) in self._nth_weekdays
            or (day.day + 7 > last and (weekday, _LAST) in self._nth_weekdays)
        )
        return by_month or by_week if self._either_day_will_do else by_month and by_week


def _nearest_weekday(in_month: date, number: int, last: int) -> int:
    """The day from Monday to Friday that is nearest to a day, without leaving its month."""
    workdays = (n for n in range(1, last + 1) if in_month.replace(day=n).isoweekday() <= 5)
    return min(workdays, key=lambda n: abs(n - number))


def _listed(text: str, field: _Field) -> set[int]:
    return {value for item in text.split(",") for value in _values(item, field)}


def _values(item: str, field: _Field) -> list[int]:
    """The values of `5`, `1-5`, `*/2`, `1-5/2` or `5/2`. A range such as `fri-mon` wraps around."""
    if not (found := _RANGE.fullmatch(item)):
        raise ValueError(f'"{item}" is no {field.name}. Write one as 5, 1-5, 1-5/2 or */2.')
    first, last, step = found.groups()
    if not (stride := int(step or 1)):
        raise ValueError(f'"{item}" has a step of 0.')
    if first and not last and not step:
        return [_value(first, field)]
    values = list(field.values)
    start = values.index(_value(first, field)) if first else 0
    end = values.index(_value(last, field)) if last else len(values) - 1
    if field is _WEEKDAY and last == "7" and first in ("0", "sun"):
        end = len(values) - 1
    chosen = values[start : end + 1] if start <= end else values[start:] + values[: end + 1]
    return chosen[::stride]


def _value(text: str, field: _Field) -> int:
    value = field.names.get(text.lstrip("0"), int(text) if text.isdecimal() else None)
    if value is None or value not in field.values:
        lowest, highest = field.values[0], field.values[-1]
        raise ValueError(f'"{text}" is no {field.name}, which is from {lowest} to {highest}.')
    return value
