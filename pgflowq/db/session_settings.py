"""The settings that our statements run under, whatever the database's and the role's are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader

_FIXED = {
    "search_path": "pg_catalog",
    "datestyle": "ISO",
    "intervalstyle": "postgres",
    "timezone": "UTC",
    "extra_float_digits": "1",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "quote_all_identifiers": "off",
    # Tells the engine to leave notifications to `Connection`, which sends them after the commit.
    "pgflowq.notifies_after_commit": "on",
}

# In libpq's `options`, a backslash escapes the next character.
_ROLE_OPTION = re.compile(r"(?<!\S)(?:-c\s*|--)role=((?:\\.|\S)+)")
_INTERVAL = re.compile(
    rb"(?:(\S+) years? ?)?(?:(\S+) mons? ?)?(?:(\S+) days? ?)?(?:([-+]?)(\d+):(\d+):(\S+))?"
)


def wanted_settings(options: Mapping[str, str]) -> dict[str, str]:
    """The settings for a connection that has these of libpq's options."""
    return _FIXED | {
        # The silence check looks for this name, and a pooler may have passed on another.
        "application_name": options["application_name"],
        # The server gives up on us as soon as we would on it. By default it would keep the locks
        # of a client that has vanished for two hours, and of one that has stopped reading for ever.
        "tcp_keepalives_idle": options["keepalives_idle"],
        "tcp_keepalives_interval": options["keepalives_interval"],
        "tcp_keepalives_count": options["keepalives_count"],
        "tcp_user_timeout": options["tcp_user_timeout"],
    }


def without_role(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """libpq's options less `-c role=...`, which PgBouncer refuses, and the role as a setting."""
    if not (roles := _ROLE_OPTION.findall(options.get("options", ""))):
        return options, {}
    rest = _ROLE_OPTION.sub("", options["options"]).strip()
    return options | {"options": rest or None}, {"role": re.sub(r"\\(.)", r"\1", roles[-1])}


def read_times_in_our_styles(adapters: AdaptersMap) -> None:
    """Replace psycopg's loaders, which expect the session's styles and not the transaction's."""
    for name in ("timestamptz", "timestamp"):
        adapters.register_loader(name, _TimestampLoader)
    adapters.register_loader("interval", _IntervalLoader)


class _TimestampLoader(Loader):
    def load(self, data: Buffer) -> datetime:
        try:
            return datetime.fromisoformat(str(data, "ascii"))
        except ValueError:
            raise psycopg.DataError(f"Python has no time {str(data, 'ascii')}") from None


class _IntervalLoader(Loader):
    def load(self, data: Buffer) -> timedelta:
        if not (match := _INTERVAL.fullmatch(data)):
            raise psycopg.DataError(f"Python has no duration {str(data, 'ascii')}")
        years, months, days, sign, hours, minutes, seconds = match.groups(b"0")
        clock = timedelta(hours=int(hours), minutes=int(minutes), seconds=float(seconds))
        whole_days = timedelta(days=365 * int(years) + 30 * int(months) + int(days))
        return whole_days - clock if sign == b"-" else whole_days + clock
