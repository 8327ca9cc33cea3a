"""Reads a run's events or its stream page by page, and may wait for more until the run is over."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

from pgflowq.client.states import Event, StreamItem
from pgflowq.client.watcher import RunWatcher
from pgflowq.db.database import Database
from pgflowq.db.loops import on_loop

T = TypeVar("T", Event, StreamItem)


@dataclass(frozen=True)
class Page(Generic[T]):
    entries: list[T]
    is_over: bool
    """Whether the run and its failure handler had ended when it was read."""
    has_more: bool = False


Reader = Callable[[Database, str, int | None], Page[T]]
"""Reads the page of a run that comes after an id."""


def read_all(
    watcher: RunWatcher, read: Reader[T], run_id: str, after: int | None, follow: bool
) -> Iterator[T]:
    changed = threading.Event()
    with watcher.watching(run_id, changed.set, follows=True) if follow else nullcontext():
        while True:
            page = read(watcher.database, run_id, after)
            for entry in page.entries:
                after = entry.id
                yield entry
            if page.has_more:
                continue
            if page.is_over or not follow:
                return
            changed.wait()
            changed.clear()


async def aread_all(
    watcher: RunWatcher, read: Reader[T], run_id: str, after: int | None, follow: bool
) -> AsyncGenerator[T, None]:
    changed = asyncio.Event()
    with watcher.watching(run_id, on_loop(changed.set), follows=True) if follow else nullcontext():
        while True:
            page = await asyncio.to_thread(read, watcher.database, run_id, after)
            for entry in page.entries:
                after = entry.id
                yield entry
            if page.has_more:
                continue
            if page.is_over or not follow:
                return
            await changed.wait()
            changed.clear()
