"""Redis's socket timeouts. They belong to a call, since callers with others share the same pool."""

from __future__ import annotations

import math
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import psycopg

from pgflowq.db.connection import Connection
from pgflowq.errors import DatabaseUnavailable


class Timeouts(NamedTuple):
    """Seconds to wait for an answer, and for a new connection. None leaves pgflowq's own checks."""

    answer: float | None = None
    connect: float | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold this thread's use of a shared database to these timeouts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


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
    is_late = threading.Event()

    def cut_off() -> None:
        is_late.set()
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as twin:
            twin.shutdown(socket.SHUT_RDWR)

    descriptor = connection.fileno()
    timer = threading.Timer(seconds, cut_off)
    timer.daemon = True
    timer.start()
    try:
        yield
    except psycopg.OperationalError as error:
        if not is_late.is_set():
            raise
        raise DatabaseUnavailable(
            f"PostgreSQL gave no answer within the socket timeout of {seconds:g} s."
        ) from error
    finally:
        timer.cancel()
        timer.join()  # It must not fire once the connection is another caller's.
