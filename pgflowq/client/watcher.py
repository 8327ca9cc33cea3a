"""Wakes those who wait for runs. However many they are, it takes one listener and one query."""

from __future__ import annotations

import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from pgflowq.db.database import Database
from pgflowq.db.statements import statements

SQL = statements(__file__)

_POLL_SECONDS = 1.0
_LINGER_SECONDS = 30.0

_watchers: weakref.WeakSet[RunWatcher] = weakref.WeakSet()


@dataclass(eq=False)
class _Watch:
    run_id: str
    wake: Callable[[], object]
    follows: bool
    latest: int = 0
    """The id of the latest event that it was woken for."""


class RunWatcher:
    """Runs a thread while anyone waits, which checks their runs after each notification."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._reset()
        _watchers.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watches: set[_Watch] = set()
        self._notified: threading.Event | None = None
        self._used_at = 0.0

    @contextmanager
    def watching(
        self, run_id: str, wake: Callable[[], object], follows: bool = False
    ) -> Iterator[None]:
        """Call `wake` when the run may have ended or, if it `follows`, may have a new event."""
        watch = _Watch(run_id, wake, follows)
        with self._lock:
            self._watches.add(watch)
            if self._notified is None:
                notified = threading.Event()
                on_end = partial(self._on_end_of_run, notified)
                unsubscribe = self.database.listener.subscribe("pgflowq_runs", on_end)
                self._notified = notified
                threading.Thread(
                    target=self._run, args=[notified, unsubscribe], name="pgflowq-runs", daemon=True
                ).start()
            wake_watcher = self._notified.set
        # Steps end far more often than runs, so only followers listen for them.
        unfollow = follows and self.database.listener.subscribe("pgflowq_steps", wake_watcher)
        try:
            yield
        finally:
            if unfollow:
                unfollow()
            with self._lock:
                self._watches.discard(watch)
                self._used_at = time.monotonic()

    def close(self) -> None:
        with self._lock:
            self._notified = None

    def _on_end_of_run(self, notified: threading.Event) -> None:
        """Wake a lone waiter, whose own look costs less than a check. Several share one."""
        match list(self._watches):
            case [watch] if not watch.follows:
                watch.wake()
            case [_, *_]:
                notified.set()

    def _run(self, notified: threading.Event, unsubscribe: Callable[[], None]) -> None:
        """Serve until closed or long unused: a busy database notifies all the time."""
        while True:
            notified.wait(_POLL_SECONDS)
            notified.clear()
            began_at = time.monotonic()
            with self._lock:
                watches = list(self._watches)
                if not watches and (
                    self._notified is not notified or began_at > self._used_at + _LINGER_SECONDS
                ):
                    self._notified = None if self._notified is notified else self._notified
                    break
            if watches:
                self._check(watches)
                # With many waiters the query is slow, and must not take a core for itself.
                if len(watches) > 10:
                    time.sleep(min(3 * (time.monotonic() - began_at), _POLL_SECONDS))
        unsubscribe()

    def _check(self, watches: list[_Watch]) -> None:
        followed = {watch.run_id for watch in watches if watch.follows}
        runs = json.dumps({watch.run_id: watch.run_id in followed for watch in watches})
        try:
            latest: dict[str, int] = dict(self.database.fetch_once(SQL["latest_events"], [runs]))
        except Exception:
            latest = {}  # Each waiter then looks for itself, and meets the error.
        for watch in watches:
            if latest.get(watch.run_id) != watch.latest:
                watch.latest = latest.get(watch.run_id, 0)
                watch.wake()


def _forget_inherited_watches() -> None:
    for watcher in list(_watchers):
        watcher._reset()


os.register_at_fork(after_in_child=_forget_inherited_watches)
