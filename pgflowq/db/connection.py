"""One connection: no session state, no life after a fork, and no endless wait on a dead peer."""

from __future__ import annotations

import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.rows import TupleRow

from pgflowq import errors
from pgflowq.db.failures import translated_errors
from pgflowq.db.statements import statements
from pgflowq.db.url import DatabaseUrl, parse_url

T = TypeVar("T")
SQL = statements(__file__)

SILENCE_SECONDS = 5.0
"""How long a statement may go unanswered before the server is asked whether it is at work."""

_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}

_open_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection(psycopg.Connection[TupleRow]):
    """A psycopg connection in autocommit mode that works through PgBouncer."""

    _url: DatabaseUrl
    _name: str
    _fell_silent = False

    @classmethod
    def open(cls, url: DatabaseUrl) -> Self:
        with translated_errors():
            return cls.connect(url=url)

    @classmethod
    def connect(cls, conninfo: str = "", **given: Any) -> Self:
        """Connect to `url=`. The signature is the one that the pool calls."""
        options = _connection_options(given["url"])
        connection = super().connect(conninfo, autocommit=True, prepare_threshold=None, **options)
        _open_connections.add(connection)
        connection._url, connection._name = given["url"], options["application_name"]
        # A pooler hands us other clients' notifications, which psycopg would keep for ever.
        connection.add_notify_handler(_ignore)
        connection.execute(SQL["set_up"], options)
        return connection

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._watched(gen), *args, **kwargs)
        except psycopg.OperationalError:
            if self._fell_silent:
                raise psycopg.OperationalError(
                    f"it stopped answering for over {SILENCE_SECONDS:g} s, with the connection "
                    "still open. Look at the network and at any proxy or pooler in between."
                ) from None
            raise

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        """Pass an exchange through, and have a long silence looked into.

        A proxy that stops forwarding keeps TCP happy, and a fixed timeout would cut short a
        large cascade. Only the server can tell the two apart.
        """
        quiet_since: float | None = None
        answered: threading.Event | None = None
        try:
            awaited = next(exchange)
            while True:
                if ready := (yield awaited):
                    quiet_since = None
                elif quiet_since is None:
                    quiet_since = time.monotonic()
                elif time.monotonic() - quiet_since > SILENCE_SECONDS:
                    quiet_since, answered = None, answered or threading.Event()
                    threading.Thread(target=self._look_into, args=[answered], daemon=True).start()
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            if answered:
                answered.set()

    def _look_into(self, answered: threading.Event) -> None:
        with ExitStack() as stack:
            witness = None
            with suppress(psycopg.Error, errors.PgflowqError):
                # The login that opened this connection may have expired since.
                options = _connection_options(self._url)
                witness = stack.enter_context(psycopg.connect(**options, autocommit=True))
                cutoff = threading.Timer(SILENCE_SECONDS, _sever, [witness])
                cutoff.start()
                stack.callback(cutoff.cancel)
                if witness.execute(SQL["is_at_work"], [self._name]).fetchone() == (True,):
                    return
            # The answer may have left the server just before the witness looked.
            if answered.wait(0.5):
                return
            self._fell_silent = True
            _sever(self)
            if witness:
                with suppress(psycopg.Error):
                    witness.execute(SQL["end_transaction"], [self._name])


def _connection_options(url: DatabaseUrl) -> dict[str, Any]:
    """libpq's options for one new connection, under an application name of its own."""
    try:
        text = url() if callable(url) else url
    except Exception as error:
        # Its text may hold a secret. A token service that is down is an outage like any other.
        raise errors.DatabaseUnavailable(
            f"The function that gives the database URL raised {type(error).__name__}."
        ) from error
    options = _DEFAULTS | parse_url(text)
    if "," in options.get("host", ""):
        options.setdefault("target_session_attrs", "read-write")
    name = f"{options.get('application_name', 'pgflowq')[:48]} {secrets.token_hex(6)}"
    return options | {"application_name": name, "client_encoding": "utf8"}


def reconnect_delays() -> Iterator[float]:
    """Waits between tries to reconnect: from 0.1 s, doubling up to 5 s."""
    delay = 0.1
    while True:
        yield delay
        delay = min(delay * 2, 5.0)


def _ignore(notification: psycopg.Notify) -> None:
    pass


def _sever(connection: psycopg.Connection[Any]) -> None:
    """Make whoever waits on the connection fail now."""
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as twin,
    ):
        twin.shutdown(socket.SHUT_RDWR)


def _disown_inherited_connections() -> None:
    """Let go of the parent's sockets, which would keep its locks alive, without a word on them."""
    for connection in list(_open_connections):
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _open_connections.clear()


os.register_at_fork(after_in_child=_disown_inherited_connections)
