"""A limit on how many tasks run at once, or start in a period, across all workers."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TypedDict

from pgflowq.definitions.options import check_label, positive_integer
from pgflowq.errors import DefinitionError
from pgflowq.suggestions import choices

_RATE = re.compile(r"\s*(\d+)\s*/\s*(\d*)\s*([a-z]+?)s?\s*", re.IGNORECASE)
_UNIT_SECONDS = {
    **dict.fromkeys(["s", "sec", "second"], 1),
    **dict.fromkeys(["m", "min", "minute"], 60),
    **dict.fromkeys(["h", "hr", "hour"], 3600),
    **dict.fromkeys(["d", "day"], 86400),
}


class Limit(TypedDict):
    """A row of `pgflowq.limits`."""

    limit_name: str
    concurrency: int | None
    rate_count: int | None
    rate_seconds: int | None


def make_limit(name: str, concurrency: int | None, rate: str | None) -> Limit:
    owner = f'limit "{check_label(name, "a limit")}"'
    if concurrency is None and rate is None:
        raise DefinitionError(f"{owner} limits nothing. Give it concurrency=, rate= or both.")
    if concurrency is not None:
        positive_integer(concurrency, f"{owner}: concurrency=")
    count, period = (None, None) if rate is None else _parse_rate(rate, f"{owner}: rate=")
    return Limit(limit_name=name, concurrency=concurrency, rate_count=count, rate_seconds=period)


def check_is_declared(limit: str | None, declared: Collection[str], owner: str) -> None:
    """Refuse a `limit=` option that names no declared limit."""
    if limit is not None and limit not in declared:
        raise DefinitionError(
            f'{owner} names the limit "{limit}". Declare it first with app.limit(). '
            + choices(str(limit), declared)
        )


def _parse_rate(rate: str, what: str) -> tuple[int, int]:
    match = _RATE.fullmatch(str(rate))
    if not match or match[3].lower() not in _UNIT_SECONDS or match[0].lower().endswith("ms"):
        raise DefinitionError(f'{what} takes text such as "100/min" or "5/10s", not {rate!r}.')
    period = int(match[2] or 1) * _UNIT_SECONDS[match[3].lower()]
    return positive_integer(int(match[1]), what), positive_integer(period, what)
