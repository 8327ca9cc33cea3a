"""Says why PostgreSQL refused a write, and whether sending it again can help."""

from __future__ import annotations

import psycopg

from pgflowq.errors import PayloadError, PgflowqError

# Bad data, or data past one of PostgreSQL's limits.
_DATA_SQLSTATES = ("22", "54", "XX000")
# XX000 is mostly an allocation that is too large. With these words, which are never translated, it
# is a migration that has replaced the engine in the middle of the call.
_ENGINE_REPLACED = ("cache lookup failed", "could not open relation with OID")
_STATEMENT_TIMEOUT = "57014"
# A lock, a deadlock, no memory, a full or failing disk, a dropped table: no fault of the write.
_TRANSIENT_SQLSTATES = ("55", "40", "53", "58", "42", _STATEMENT_TIMEOUT)


def is_about_data(error: PgflowqError) -> bool:
    if isinstance(error, PayloadError | psycopg.DataError):
        return True
    return _sqlstate(error).startswith(_DATA_SQLSTATES) and not is_transient(error)


def is_transient(error: PgflowqError) -> bool:
    """Whether the cause lies outside the write, so that it can be stored once that is gone."""
    if _sqlstate(error) == "XX000" and isinstance(error, psycopg.Error):
        return (error.diag.message_primary or "").startswith(_ENGINE_REPLACED)
    return not _sqlstate(error) or _sqlstate(error).startswith(_TRANSIENT_SQLSTATES)


def has_timed_out(error: PgflowqError) -> bool:
    return _sqlstate(error) == _STATEMENT_TIMEOUT


def cause_of(error: PgflowqError) -> str:
    """PostgreSQL's own words where there are any, in a form that can always be stored."""
    words = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return ascii((words or str(error)).partition("\n")[0][:300])


def _sqlstate(error: PgflowqError) -> str:
    return getattr(error, "sqlstate", None) or ""
