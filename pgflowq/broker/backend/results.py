"""Encoded results by key, and waiting for them to change."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import NamedTuple, Self

from pgflowq.broker.shared import SharedDatabase
from pgflowq.broker.timeouts import Timeouts
from pgflowq.db.database import Params, Rows
from pgflowq.db.statements import statements

SQL = statements(__file__)

_CHANNELS = 512
"""Keys share channels, which bounds both a large group's LISTENs and what each wake-up reads."""

_POLL_SECONDS = 5.0


class Reporter(NamedTuple):
    """The task that reports, and its delivery if another could have followed it."""

    task_id: str | None = None
    queue_name: str | None = None
    message_id: int | None = None
    lease_token: int | None = None


class Results:
    """The table of results."""

    def __init__(self, database: SharedDatabase, timeouts: Timeouts) -> None:
        self.database = database
        self.timeouts = timeouts

    def fetch(self, statement: str, params: Params) -> Rows:
        """Run a statement that is safe to repeat, within the backend's socket timeouts."""
        with self.timeouts.applied():
            return self.database.fetch(statement, params)

    def store(
        self, key: str, value: bytes, succeeded: bool, life: timedelta | None, reporter: Reporter
    ) -> None:
        self.fetch(SQL["store"], [key, value, succeeded, life, _channel(key), *reporter])
        self.database.sweep_if_due()

    def read(self, keys: list[str]) -> dict[str, bytes]:
        return dict(self.fetch(SQL["read"], [keys])) if keys else {}

    def forget(self, key: str) -> None:
        self.fetch(SQL["forget"], [key])


class Watch:
    """Follows some keys for one waiter. It listens only once a first read has left some open."""

    def __init__(self, results: Results, keys: Iterable[str] = ()) -> None:
        self._results = results
        self._last_seen: dict[str, dict[str, bytes | None]] = {}
        self._unsubscribe: dict[str, Callable[[], None]] = {}
        self._stirred: set[str] = set()
        self._news = threading.Event()
        self._poll_at = time.monotonic() + _POLL_SECONDS
        for key in keys:
            self.add(key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for unsubscribe in self._unsubscribe.values():
            unsubscribe()

    def __bool__(self) -> bool:
        return bool(self._last_seen)

    def add(self, key: str) -> None:
        channel = _channel(key)
        self._last_seen.setdefault(channel, {})[key] = None
        self._stir(channel)

    def discard(self, key: str) -> None:
        channel = _channel(key)
        self._last_seen[channel].pop(key, None)
        if not self._last_seen[channel]:
            del self._last_seen[channel]

    def changes(self, timeout: float) -> dict[str, bytes]:
        """The values that are new since the last call. It may return none before the timeout."""
        if not self._stirred:
            listener = self._results.database.listener
            for channel in self._last_seen.keys() - self._unsubscribe.keys():
                self._unsubscribe[channel] = listener.subscribe(
                    channel, partial(self._stir, channel)
                )
            self._news.wait(timeout)
        self._news.clear()
        if time.monotonic() >= self._poll_at:
            self._poll_at = time.monotonic() + _POLL_SECONDS
            self._stirred.update(self._last_seen)

        channels = [self._stirred.pop() for _ in range(len(self._stirred))]
        keys = [key for channel in channels for key in self._last_seen.get(channel, ())]
        changed = {}
        for key, value in self._results.read(keys).items():
            seen = self._last_seen[_channel(key)]
            if seen[key] != value:
                seen[key] = changed[key] = value
        return changed

    def _stir(self, channel: str) -> None:
        self._stirred.add(channel)
        self._news.set()


def _channel(key: str) -> str:
    return f"pgflowq.results.{zlib.crc32(key.encode()) % _CHANNELS}"
