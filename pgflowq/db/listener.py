"""Wake-ups by LISTEN. They are hints: they carry no data, and their users also poll."""

from __future__ import annotations

import logging
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psycopg
from psycopg import sql

from pgflowq.db.connection import Connection, reconnect_delays
from pgflowq.db.statements import statements
from pgflowq.db.url import DatabaseUrl

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.listener")

_PROOF_SECONDS = 5.0
_DEAF_POLL_SECONDS = 0.25


class Listener:
    """Calls its subscribers, on its own thread, whenever their channel may have news.

    That is: once LISTEN has taken effect, on each notification, and several times a second for
    as long as it cannot prove that it hears. Behind a transaction pooler LISTEN succeeds and
    hears nothing, so the proof is a notification sent from another connection.
    """

    def __init__(self, url: DatabaseUrl, run_elsewhere: Callable[[str, list[str]], object]) -> None:
        self.hearing = False
        self._url = url
        self._run_elsewhere = run_elsewhere
        self._proof_channel = f"pgflowq_proof_{secrets.token_hex(8)}"
        self._proof_is_out = False
        self._subscribers: dict[str, tuple[Callable[[], object], ...]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._changed: set[str] = set()
        self._thread = threading.Thread(target=self._run, name="pgflowq-listener", daemon=True)
        self._thread.start()

    def subscribe(self, channel: str, wake: Callable[[], object]) -> Callable[[], None]:
        """Have `wake` called, which must not block. Returns the function that ends that."""
        with self._lock:
            self._subscribers[channel] = (*self._subscribers.get(channel, ()), wake)
            self._changed.add(channel)
        self._ring()

        def unsubscribe() -> None:
            with self._lock:
                others = tuple(w for w in self._subscribers.pop(channel, ()) if w is not wake)
                if others:
                    self._subscribers[channel] = others
                    return
                self._changed.add(channel)
            self._ring()

        return unsubscribe

    def close(self) -> None:
        self._closed.set()
        self._ring()
        self._thread.join(timeout=1)

    def _ring(self) -> None:
        with suppress(OSError):  # Full means rung already, and closed means nobody is left.
            self._bell_push.send(b"\0")

    def _run(self) -> None:
        delays = reconnect_delays()
        with self._bell, self._bell_push:
            while not self._closed.is_set():
                try:
                    with Connection.open(self._url) as connection:
                        self._listen(connection)
                except Exception as error:  # A URL callable may raise anything.
                    logger.debug("listener lost its connection: %s", error)
                if self.hearing:
                    delays = reconnect_delays()
                self.hearing = False
                resume_at = time.monotonic() + next(delays)
                while time.monotonic() < resume_at and not self._closed.wait(0.1):
                    self._wake(list(self._subscribers))

    def _listen(self, connection: Connection) -> None:
        """Serve one connection until the listener closes or a proof goes unheard."""
        connection.add_notify_handler(self._hear)
        connection.execute(sql.SQL(SQL["listen"]).format(sql.Identifier(self._proof_channel)))
        with self._lock:
            self._changed.update(self._subscribers)
        self._proof_is_out = False
        prove_at = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(connection.fileno(), selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            while not self._closed.is_set():
                if self.hearing:  # Otherwise the session may be a pooler's, and lent to others.
                    self._follow_subscriptions(connection)
                if time.monotonic() >= prove_at:
                    if self._proof_is_out:
                        return
                    self._proof_is_out = True
                    self._run_elsewhere(SQL["notify"], [self._proof_channel])
                    prove_at = time.monotonic() + _PROOF_SECONDS
                timeout = prove_at - time.monotonic() if self.hearing else _DEAF_POLL_SECONDS
                for key, _ in selector.select(timeout):
                    if key.fileobj is self._bell:
                        self._bell.recv(4096)
                    else:
                        self._read_notifications(connection)
                if not self.hearing:
                    self._wake(list(self._subscribers))

    def _follow_subscriptions(self, connection: Connection) -> None:
        with self._lock:
            changed, self._changed = self._changed, set()
            commands = [
                sql.SQL(SQL["listen" if channel in self._subscribers else "unlisten"]).format(
                    sql.Identifier(channel)
                )
                for channel in changed
            ]
        if commands:
            connection.cursor().execute(sql.Composed(commands))
            self._wake(changed)

    def _read_notifications(self, connection: Connection) -> None:
        connection.pgconn.consume_input()
        channels = set()
        while notification := connection.pgconn.notifies():
            channels.add(notification.relname.decode())
        self._wake(channels)

    def _hear(self, notification: psycopg.Notify) -> None:
        self._wake([notification.channel])

    def _wake(self, channels: Iterable[str]) -> None:
        for channel in channels:
            if channel == self._proof_channel:
                self.hearing, self._proof_is_out = True, False
            for wake in self._subscribers.get(channel, ()):
                try:
                    wake()
                except Exception:
                    logger.exception("a subscriber to %s failed", channel)
