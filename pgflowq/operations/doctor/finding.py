"""What a check reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Literal, NamedTuple

from pgflowq.db.database import Database


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    """A problem keeps work from being done, or soon will, and makes the command exit with 1."""
    message: str
    fix: str | None = None


Check = Callable[[Database], Iterator[Finding]]


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def problem(message: str, fix: str) -> Finding:
    return Finding("problem", message, fix)


def all_clear(message: str) -> Callable[[Check], Check]:
    """Decorate a check, so that it reports `ok(message)` when it finds nothing wrong."""
    return lambda check: wraps(check)(lambda database: iter([*check(database)] or [ok(message)]))
