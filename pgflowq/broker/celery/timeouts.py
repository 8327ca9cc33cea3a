"""Socket timeouts, as Redis has them.

They apply to a call and not to a connection, since callers with different timeouts share one pool.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import psycopg

from pgflowq.broker.celery.context import setting_context
from pgflowq.db.connection import Connection, severed_after
from pgflowq.errors import DatabaseUnavailable


class Timeouts(NamedTuple):
    """Seconds to wait for an answer, and for a new connection. None leaves pgflowq's own checks."""

    answer: float | None = None
    connect: float | None = None

    def applied(self) -> AbstractContextManager[None]:
        """Apply these timeouts to what this thread does with the database inside the block."""
        return setting_context(_current, self)


_NONE = Timeouts()
_current: ContextVar[Timeouts] = ContextVar("pgflowq_timeouts", default=_NONE)


def connect_options() -> dict[str, str]:
    """libpq's options for a connection that is opened now. It counts in whole seconds."""
    timeouts = _current.get()
    seconds = timeouts.connect or timeouts.answer
    return {"connect_timeout": str(math.ceil(seconds))} if seconds else {}


@contextmanager
def cut_off_when_late(connection: Connection) -> Iterator[None]:
    """End the connection if the block takes longer than the current timeout for an answer."""
    if not (seconds := _current.get().answer):
        yield
        return
    with severed_after(seconds, connection) as is_late:
        try:
            yield
        except psycopg.OperationalError as error:
            if not is_late.is_set():
                raise
            raise DatabaseUnavailable(
                f"PostgreSQL gave no answer within the socket timeout of {seconds:g} s."
            ) from error
