"""The class of every connection that pgflowq opens.

Such a connection leaves no setting behind in a pooler's session, is not used by a forked child, and
does not wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

import psycopg
from psycopg import sql
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from pgflowq import errors
from pgflowq.db.failures import translated_errors
from pgflowq.db.pipeline import Answer, Params, Pipeline, Rows
from pgflowq.db.session_settings import read_times_in_our_styles, wanted_settings, without_role
from pgflowq.db.statements import Prepared, array_literal, statements
from pgflowq.db.url import DatabaseUrl, parse_url

T = TypeVar("T")
SQL = statements(__file__)

SILENCE_SECONDS = 5.0
"""How long a statement may go unanswered before the server is asked whether it still runs."""

_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}

# A failed connection has no SQLSTATE. libpq quotes the server as "FATAL:  ...", in any language.
_SERVERS_MESSAGE = re.compile(r"\w:  \S")

_NOTIFY = Prepared("select pgflowq.notify_after_commit(%s)")
_WANTS_NOTIFICATION = "PQ100"

_open_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection(psycopg.Connection[TupleRow]):
    """A psycopg connection in autocommit mode that works through PgBouncer.

    It runs under our own settings and at read committed, since the engine locks a row and then
    reads what the lock's last holder wrote. A session that is ours alone gets them once. One
    that a pooler may lend to others gets them in each transaction, and keeps none. Nor does that
    one prepare a statement.

    The engine names in notices the channels that a transaction should wake, and the connection
    notifies them after the commit. See queues/wake_ups.sql in the schema.

    Use `fetch` for a statement. psycopg's `execute` is for scripts and cursors. It prepares
    nothing, and behind a pooler it takes several round trips.
    """

    has_notified = False
    """Whether the latest `fetch` had a channel to notify."""
    _url: DatabaseUrl
    _name: str
    _settings: dict[str, str]
    _statements: Pipeline
    _channels_to_notify: set[str]
    _shares_session = False
    _timed_out = False

    @classmethod
    def open(cls, url: DatabaseUrl, patience: float | None = None) -> Self:
        """Connect. With `patience`, wait only so many seconds for a pooler to have room."""
        with translated_errors():
            return cls.connect(url=url, patience=patience)

    @classmethod
    def connect(cls, conninfo: str = "", **given: Any) -> Self:
        """Connect to `url=`. The signature is the one that the pool calls."""
        options, role = without_role(connection_options(given["url"]))
        connection = super().connect(conninfo, autocommit=True, prepare_threshold=None, **options)
        _open_connections.add(connection)
        connection._url, connection._name = given["url"], options["application_name"]
        # A pooler hands us other clients' notifications, which psycopg would keep for ever.
        connection.add_notify_handler(lambda _: None)
        patience = given.get("patience")
        try:
            with severed_after(patience, connection) if patience else nullcontext():
                connection._set_up(wanted_settings(options) | role)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, settings: dict[str, str]) -> None:
        self._settings, self._channels_to_notify = settings, set()
        self.add_notice_handler(partial(_note_channel, self._channels_to_notify))
        self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        read_times_in_our_styles(self.adapters)
        self._statements = Pipeline(self)
        for_session = json.dumps(settings | {"default_transaction_isolation": "read committed"})
        applied = self.fetch(SQL["set_for_session"], [for_session, self.info.backend_pid])
        self._shares_session = not applied

    def fetch(self, statement: str, params: Params = None) -> Rows:
        """Run a statement and return its rows."""
        return self.wait(self.fetching(statement, params))

    def fetching(self, statement: str, params: Params = None) -> PQGen[Rows]:
        """What `fetch` does, for a caller that waits on the socket itself. See `watched`."""
        commits, self.has_notified = self._is_idle(), False
        answer = yield from self._exchange(statement, params, commits)
        error = answer.error
        # Only an outsider, such as a migration, locks out of order. If the statement was its own
        # transaction, nothing of it is left, and it gets a second try.
        if commits and isinstance(error, psycopg.errors.DeadlockDetected):
            answer = yield from self._exchange(statement, params, commits)
            error = answer.error
        if error:
            raise error
        return self._statements.rows(answer)

    def _exchange(self, statement: str, params: Params, commits: bool) -> PQGen[Answer]:
        """Send a statement, and wait for its answer and for the notifications that it asks for.

        The engine's notice arrives before the commit, so the notifying transaction can be sent
        at once. The server runs it straight after the commit, with no round trip in between.
        """
        answer, awaited = self._send(statement, params, commits), self._statements.awaited
        # A pooler may take its session back between two transactions, so it gets one at a time.
        most_awaited = 1 if self._shares_session else 2
        try:
            while awaited:
                yield from self._statements.receive()
                if commits and self._channels_to_notify and len(awaited) < most_awaited:
                    self._send(_NOTIFY, [self._take_channels()], commits=True)
        except psycopg.OperationalError:
            self.pgconn.finish()
            # Work that was committed must not fail with its notification. A poll will find it.
            # And a server that ends a connection says why in an error, which is the better one.
            if not (answer.is_complete or (answer.error and answer.error.sqlstate)):
                raise
        return answer

    def _send(self, statement: str, params: Params, commits: bool) -> Answer:
        statements = [(statement, params)]
        if self._shares_session and commits:
            statements[:0] = [
                (SQL["set_isolation_for_transaction"], None),
                (SQL["set_for_transaction"], [json.dumps(self._settings)]),
            ]
        prepare = isinstance(statement, Prepared) and not self._shares_session
        return self._statements.send(statements, prepare)

    def execute(self, query: Any, params: Any = None, **options: Any) -> psycopg.Cursor[TupleRow]:
        with self.transaction() if self._lacks_settings() else nullcontext():
            cursor = super().execute(query, params, **options)
        self._notify_if_committed()
        return cursor

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[psycopg.Transaction]:
        lacks_settings = self._lacks_settings()
        with super().transaction(*args, **kwargs) as transaction:
            if lacks_settings:
                # SET takes no snapshot, so the caller can still choose another isolation level.
                set_local, settings = sql.SQL("set local {} = {};").format, self._settings.items()
                self.execute(sql.Composed([set_local(sql.Identifier(n), v) for n, v in settings]))
            yield transaction
        self._notify_if_committed()

    def _notify_if_committed(self) -> None:
        if self._channels_to_notify and self._is_idle():
            # The work has been committed, so this must not fail it. A poll will find it.
            with suppress(psycopg.Error):
                self.fetch(_NOTIFY, [self._take_channels()])

    def _take_channels(self) -> str:
        channels = array_literal(self._channels_to_notify)
        self._channels_to_notify.clear()
        self.has_notified = True
        return channels

    def _is_idle(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.IDLE

    def _lacks_settings(self) -> bool:
        return self._shares_session and self._is_idle()

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self.watched(gen), *args, **kwargs)
        except BaseException:
            # A signal handler has raised, as for a time limit, and nobody will read the answer.
            self._close_if_busy()
            with suppress(psycopg.Error):
                gen.close()
            raise

    def _close_if_busy(self) -> None:
        pgconn = self.pgconn
        if not self.closed and (
            pgconn.pipeline_status or pgconn.transaction_status == TransactionStatus.ACTIVE
        ):
            pgconn.finish()

    def watched(self, exchange: PQGen[T]) -> PQGen[T]:
        """Wrap an exchange with the server, and start a check after a long silence.

        A proxy that stops forwarding still answers TCP keepalives, and a fixed timeout would cut
        short a statement that is only slow. Only the server can tell the two apart. While the
        socket is not ready, whoever waits must send this generator a zero several times a second.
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
                    threading.Thread(target=self._probe, args=[answered], daemon=True).start()
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        except Exception as error:
            self._close_if_busy()
            if self._timed_out and isinstance(error, psycopg.OperationalError):
                raise psycopg.OperationalError(
                    f"it stopped answering for over {SILENCE_SECONDS:g} s, with the connection "
                    "still open. Look at the network and at any proxy or pooler in between."
                ) from None
            raise
        finally:
            if answered:
                answered.set()

    def _probe(self, answered: threading.Event) -> None:
        """Ask on a second connection whether our statement is running. If not, end this one.

        If the second is refused or has to queue, that says nothing of the statement. Nor would it
        help to end this connection, since no other could take its place.
        """
        with ExitStack() as stack:
            second = None
            try:
                # The login that opened this connection may have expired since.
                options, _ = without_role(connection_options(self._url))
                second = stack.enter_context(psycopg.connect(**options, autocommit=True))
                is_late = stack.enter_context(severed_after(SILENCE_SECONDS, second))
                if second.execute(SQL["is_running"], [self._name]).fetchone() == (True,):
                    return
            except errors.PgflowqError:  # There is no login to ask with.
                return
            except psycopg.Error as error:
                if not second and _SERVERS_MESSAGE.search(str(error)):  # It has refused us.
                    return
                if second and self._shares_session and is_late.is_set():  # The pooler is full.
                    return
            # The answer may have left the server just before the check.
            if answered.wait(0.5):
                return
            self._timed_out = True
            sever(self)
            if second:
                with suppress(psycopg.Error):
                    second.execute(SQL["end_transaction"], [self._name])


def _note_channel(channels: set[str], notice: psycopg.errors.Diagnostic) -> None:
    if notice.sqlstate == _WANTS_NOTIFICATION and notice.message_primary:
        channels.add(notice.message_primary)


def connection_options(url: DatabaseUrl) -> dict[str, Any]:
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
    # The server would rewrite other characters, and the silence check would not find the name.
    prefix = re.sub("[^ -~]", "?", options.get("application_name", "pgflowq"))
    name = f"{prefix[:48]} {secrets.token_hex(6)}"
    return options | {"application_name": name, "client_encoding": "utf8"}


def reconnect_delays() -> Iterator[float]:
    """Waits between tries to reconnect: from 0.1 s, doubling up to 5 s."""
    delay = 0.1
    while True:
        yield delay
        delay = min(delay * 2, 5.0)


def sever(connection: psycopg.Connection[Any]) -> None:
    """Shut a connection's socket down from another thread, so that whoever waits on it fails."""
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


@contextmanager
def severed_after(seconds: float, connection: psycopg.Connection[Any]) -> Iterator[threading.Event]:
    """Sever a connection if the block takes too long. Yields an event that is set if it has."""
    is_late = threading.Event()

    def cut_off() -> None:
        is_late.set()
        sever(connection)

    timer = threading.Timer(seconds, cut_off)
    timer.daemon = True
    timer.start()
    try:
        yield is_late
    finally:
        timer.cancel()
        timer.join()  # It must not fire once the connection is another caller's.


def _disown_inherited_connections() -> None:
    """Drop the parent's sockets, which would keep its locks alive, and send nothing on them."""
    for connection in list(_open_connections):
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _open_connections.clear()


os.register_at_fork(after_in_child=_disown_inherited_connections)
