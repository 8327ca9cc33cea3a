"""Says why PostgreSQL refused a write, and whether sending it again can help."""

from __future__ import annotations

import psycopg

from pgflowq.errors import PayloadError, PgflowqError

# Bad data, past one of PostgreSQL's limits, an allocation that is too large.
_DATA_SQLSTATES = ("22", "54", "XX000")
_STATEMENT_TIMEOUT = "57014"
# A lock, a deadlock, no memory, a full or failing disk, a dropped table: no fault of the write.
_TRANSIENT_SQLSTATES = ("55", "40", "53", "58", "42", _STATEMENT_TIMEOUT)


def is_about_data(error: PgflowqError) -> bool:
    is_bad_value = isinstance(error, PayloadError | psycopg.DataError)
    return is_bad_value or _sqlstate(error).startswith(_DATA_SQLSTATES)


def is_transient(error: PgflowqError) -> bool:
    """Whether the cause lies outside the write, so that it can be stored once that is gone."""
    return not _sqlstate(error) or _sqlstate(error).startswith(_TRANSIENT_SQLSTATES)


def has_timed_out(error: PgflowqError) -> bool:
    return _sqlstate(error) == _STATEMENT_TIMEOUT


def cause_of(error: PgflowqError) -> str:
    """PostgreSQL's own words where there are any, in a form that can always be stored."""
    words = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return ascii((words or str(error)).partition("\n")[0][:300])


def _sqlstate(error: PgflowqError) -> str:
    return getattr(error, "sqlstate", None) or ""
