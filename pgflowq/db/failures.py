"""What pgflowq raises when a statement fails on a connection of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psycopg

from pgflowq import errors

ERRORS_BY_SQLSTATE: dict[str | None, type[errors.PgflowqError]] = {
    "PQ001": errors.DefinitionError,
    "PQ002": errors.PayloadError,
    "PQ003": errors.RunNotFound,
    "PQ004": errors.RunStateError,
    "PQ005": errors.QueueError,
    "PQ006": errors.SchemaError,
    "42501": errors.ConfigurationError,  # insufficient_privilege
}

_ACCESS_HINT = "(use the database's owner, or a role that pgflowq.grant_access lets do this)."

# Classes 08 and 57P are lost connections and shutdowns; 25006 is a demoted primary.
_LOST_SQLSTATES = ("08", "57P", "53300", "25006")


@contextmanager
def translated_errors() -> Iterator[None]:
    """Raise each of psycopg's errors as a PgflowqError.

    One that is neither a lost connection nor the engine's refusal also stays an instance of
    psycopg's class, with its `sqlstate` and `diag`.
    """
    try:
        yield
    except errors.PgflowqError:
        raise
    except psycopg.Error as error:
        if kind := ERRORS_BY_SQLSTATE.get(error.sqlstate):
            hint = _ACCESS_HINT if error.sqlstate == "42501" else error.diag.message_hint
            parts = filter(None, [error.diag.message_primary, hint])
            raise kind(" ".join(parts)) from None
        if is_lost_connection(error):
            cause = " ".join(str(error).split())
            raise errors.DatabaseUnavailable(f"PostgreSQL is unavailable: {cause}") from error
        parts = filter(None, [error.diag.message_primary or str(error), error.diag.message_hint])
        kind_of_cause: type = type(error)
        translated = _as_pgflowq_error(kind_of_cause)(f"PostgreSQL refused: {'. '.join(parts)}")
        vars(translated).update(vars(error))
        raise translated from error


def is_lost_connection(error: Exception | None) -> bool:
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate.startswith(_LOST_SQLSTATES)
    return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)


@cache
def _as_pgflowq_error(kind: type) -> type[psycopg.Error]:
    """A subclass of one of psycopg's errors that is a PgflowqError too."""
    return type(kind.__name__, (errors.PgflowqError, kind), {"__module__": __name__})


def __getattr__(name: str) -> type[psycopg.Error]:
    """Let pickle and Celery, which look an exception's class up by name, find those made here."""
    kind = getattr(psycopg.errors, name, None)
    if isinstance(kind, type) and psycopg.Error in kind.__mro__:
        return _as_pgflowq_error(kind)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
