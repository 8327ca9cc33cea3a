"""Pauses and resumes a limit, or one of its keys."""

from __future__ import annotations

from datetime import datetime
from typing import cast

from pgflowq.db.database import Database
from pgflowq.payloads.encoding import encode


def key_of(database: Database, values: list[object]) -> str:
    """The key, as the database spells it, for the values of a limit's `per` fields."""
    encoded = encode(values, "the key", database.payload_limits).decode()
    return str(database.fetch("select pgflowq.limit_key(%s::jsonb)", [encoded])[0][0])


def pause_limit(database: Database, name: str, seconds: float | None, key: str | None) -> datetime:
    """Pause for `seconds`, or with None until `resume_limit`. Return when the pause ends."""
    statement = "select pgflowq.pause_limit(%s, make_interval(secs => %s), %s)"
    return cast(datetime, database.fetch(statement, [name, seconds, key])[0][0])


def resume_limit(database: Database, name: str, key: str | None) -> bool:
    """End the pause of a key, or else every pause of the limit. Return whether that had effect."""
    return bool(database.fetch("select pgflowq.resume_limit(%s, %s)", [name, key])[0][0])
