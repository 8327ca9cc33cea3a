"""What kombu calls a connection. It owns no socket: it borrows from the process's pool."""

from __future__ import annotations

import atexit
import itertools
import os
import socket
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pgflowq.broker.shared import share_database
from pgflowq.broker.transport.channel import Channel
from pgflowq.broker.transport.consumer_thread import Intake
from pgflowq.broker.transport.options import Options
from pgflowq.broker.transport.publisher import Publisher
from pgflowq.broker.transport.topology import Topology
from pgflowq.db.statements import statements
from pgflowq.errors import DatabaseUnavailable

SQL = statements(__file__)

_TURN_SECONDS = 0.005
"""How long deliveries may keep the event loop from its acks, timers and signals."""

_QUICK_FAILURE_SECONDS = 1.5

_open_links: weakref.WeakSet[Link] = weakref.WeakSet()


class Link:
    """One kombu connection's channels, declarations and consumers."""

    def __init__(self, client: Any, address: Mapping[str, str], options: Options) -> None:
        self.client = client
        self.channels: set[Channel] = set()
        self.is_open = True
        self.options = options
        self._channel_ids = itertools.count(1)
        self._database = share_database(address)
        self._database.has_alternative |= len(client.alt) > 1
        try:
            with options.timeouts.applied():
                self._ping()
        except BaseException:
            self._database.leave()
            raise
        self._leave_if_dropped = weakref.finalize(self, self._database.leave_later)
        self._start_afresh()
        _open_links.add(self)

    def _ping(self) -> None:
        started_at = time.monotonic()
        try:
            self._database.fetch_once(SQL["ping"])
        except DatabaseUnavailable:
            # A quick failure may only be a stale pooled connection. A slow one is a timeout.
            if time.monotonic() - started_at > _QUICK_FAILURE_SECONDS:
                raise
            self._database.fetch_once(SQL["ping"])

    def _start_afresh(self) -> None:
        self.topology = Topology(self._database)
        self.publisher = Publisher(self._database, self.topology, self.options)
        self._lock = threading.RLock()
        self._intake: Intake | None = None
        self._loop: tuple[Any, socket.socket, socket.socket] | None = None
        for channel in self.channels:
            channel.disown()

    @property
    def intake(self) -> Intake:
        """Started on first use: a connection that only publishes needs no thread."""
        with self._lock:
            if self._intake is None:
                self._intake = Intake(self._database, self.topology, self.options)
            return self._intake

    def channel(self) -> Channel:
        channel = Channel(self, next(self._channel_ids))
        self.channels.add(channel)
        return channel

    def flush(self) -> None:
        """Have the database know of every ack and requeue so far."""
        if self._intake:
            self._intake.flush()

    def flush_if_reachable(self) -> None:
        if self._intake and not self._intake.failure:
            with suppress(DatabaseUnavailable):
                self._intake.flush()

    def drain_events(self, timeout: float | None = None) -> None:
        """Deliver one message, or raise `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._fail_over_if_down()
            remaining = 1.0 if deadline is None else max(deadline - time.monotonic(), 0)
            if self.intake.deliver(min(remaining, 1.0)):
                return
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError

    def join_event_loop(self, hub: Any) -> None:
        self._leave_event_loop()
        bell, push = socket.socketpair()
        bell.setblocking(False)
        push.setblocking(False)

        def ring() -> None:
            with suppress(OSError):  # Full means rung already, and closed means nobody is left.
                push.send(b"\0")

        def deliver_a_turn() -> None:
            with suppress(BlockingIOError):
                bell.recv(4096)
            self._fail_over_if_down()
            turn_ends_at = time.monotonic() + _TURN_SECONDS
            while self.intake.deliver():
                if time.monotonic() > turn_ends_at:
                    ring()
                    return

        self._loop = hub, bell, push
        hub.add_reader(bell.fileno(), deliver_a_turn)
        self.intake.call_when_ready(ring)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        _open_links.discard(self)
        try:
            self._leave_event_loop()
            for channel in list(self.channels):
                channel.close()
            if self._intake:
                self._intake.close()
            if not (self._intake and self._intake.failure):
                with suppress(DatabaseUnavailable), self.options.timeouts.applied():
                    self.topology.let_go()  # Failing that, the holds will run out.
        finally:
            if self._leave_if_dropped.detach():
                self._database.leave()

    def _fail_over_if_down(self) -> None:
        """The intake rides out an outage, unless kombu has another URL to try."""
        if self._intake and self._intake.failure and len(self.client.alt) > 1:
            raise DatabaseUnavailable(str(self._intake.failure))

    def _leave_event_loop(self) -> None:
        if self._loop:
            (hub, bell, push), self._loop = self._loop, None
            if bell.fileno() in hub.readers:
                hub.remove(bell.fileno())
            bell.close()
            push.close()


def _close_consuming_links() -> None:
    """A program that just ends still has its acks sent and its messages given back."""
    for link in list(_open_links):
        if link._intake:
            link.close()


def _disown_inherited_state() -> None:
    for link in list(_open_links):
        link._start_afresh()


atexit.register(_close_consuming_links)
os.register_at_fork(after_in_child=_disown_inherited_state)
