"""A handle on one run."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, TypeVar

from pgflowq.client.signals import check_signal
from pgflowq.client.states import Event, Progress, RunStatus, StepProgress, StepState, TaskState
from pgflowq.client.watcher import RunWatcher
from pgflowq.db.database import RETRY_SECONDS, Params, Rows, retry_seconds_for_wait
from pgflowq.db.loops import on_loop
from pgflowq.db.statements import statements
from pgflowq.definitions.durations import seconds
from pgflowq.definitions.options import Duration
from pgflowq.definitions.step import name_of
from pgflowq.errors import DefinitionError, RunCancelled, RunFailed, RunNotFound, WaitTimeout
from pgflowq.payloads.encoding import encode
from pgflowq.suggestions import choices

SQL = statements(__file__)
R = TypeVar("R", covariant=True)


class Run(Generic[R]):
    """One execution of a flow or a task, as `start`, `delay` and `get_run` return it.

    It holds only an id, so every method reads the database, and raises `RunNotFound` if the run was
    pruned or its transaction has not committed. Runs with the same id are equal. The type parameter
    is what `get` returns.

    Attributes:
        id: The run's UUID, as text. Keep it to find the run again with `App.get_run`.
    """

    __slots__ = ("_result_of", "_watcher", "id")

    def __init__(
        self, watcher: RunWatcher, id: str, result_of: Callable[[dict[str, Any]], R]
    ) -> None:
        self.id = id
        self._watcher = watcher
        self._result_of = result_of

    def status(self) -> RunStatus:
        """Return `"started"`, `"completed"`, `"failed"` or `"cancelled"`, without waiting."""
        status: RunStatus = self._fetch("status")[0][0]
        return status

    def wait(self, timeout: Duration | None = None) -> RunStatus:
        """Wait for the run to end, in whatever way. It does not wait for a failure handler.

        Args:
            timeout: Seconds or a timedelta. The default is to wait for ever.

        Returns:
            `"completed"`, `"failed"` or `"cancelled"`.

        Raises:
            WaitTimeout: The run has not ended in time. It goes on.
        """
        status: RunStatus = self._wait("status", timeout)[0]
        return status

    def get(self, timeout: Duration | None = None) -> R:
        """Wait for the run to end, and return its result.

        Args:
            timeout: Seconds or a timedelta. The default is to wait for ever.

        Returns:
            A task's return value, or a dict of the outputs of a flow's last steps by name. Each
            value has the type that its function's return annotation names.

        Raises:
            RunFailed: The run failed.
            RunCancelled: The run was cancelled.
            WaitTimeout: The run has not ended in time. It goes on.
        """
        return self._result(*self._wait("outcome", timeout))

    async def aget(self, timeout: Duration | None = None) -> R:
        """Await the run's result, holding no thread and no connection in the meantime.

        Args:
            timeout: Seconds or a timedelta. The default is to wait for ever.

        Returns:
            What `get` returns. It also raises the same errors.
        """
        deadline = _Deadline(timeout)
        news = asyncio.Event()
        with self._watching(on_loop(news.set)):
            while not (row := await asyncio.to_thread(self._final, "outcome", deadline)):
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), deadline.remaining)
                news.clear()
        return self._result(*row)

    def steps(self) -> dict[str, StepState]:
        """Return the state of each step, with its output as plain JSON, by the step's name."""
        return {row[0]: StepState(*row) for row in self._fetch("steps")}

    def tasks(self, step: object) -> list[TaskState]:
        """Read the tasks of one step. A map has a task for each item.

        Args:
            step: The step's name or function.

        Returns:
            Its tasks, in the order of their items.

        Raises:
            DefinitionError: The run has no such step.
        """
        name = name_of(step)
        step_ids: dict[str, int] = dict(self._fetch("step_ids"))
        if name not in step_ids:
            raise DefinitionError(f'The run has no step "{name}". {choices(name, step_ids)}')
        rows = self._watcher.database.fetch(SQL["tasks"], [self.id, step_ids[name]])
        return [TaskState(*row) for row in rows]

    def progress(self) -> Progress:
        """Return how far the run and each step are. It reads no payload, so it is cheap to poll."""
        rows = self._fetch("progress")
        return Progress(rows[0][0], {row[1]: StepProgress(*row[2:]) for row in rows})

    async def aprogress(self) -> Progress:
        """Return what `progress` does, without blocking the event loop."""
        return await asyncio.to_thread(self.progress)

    def events(self, after: int | None = None, follow: bool = False) -> Iterator[Event]:
        """Read what has happened to the run and its steps. A late reader misses nothing.

        Args:
            after: The id of the last event that was already read. The default is to read them all.
            follow: Wait for new events until the run and its failure handler have ended.

        Returns:
            An iterator of the events, in order.

        Example:
            ```python
            for event in run.events(follow=True):
                print(event.type, event.step)
            ```
        """
        if not follow:
            return iter(self._events(after)[1])
        return self._follow(after)

    async def aevents(self, after: int | None = None, follow: bool = False) -> AsyncIterator[Event]:
        """Read the run's events with `async for`, without blocking the event loop.

        Args:
            after: The id of the last event that was already read. The default is to read them all.
            follow: Wait for new events until the run and its failure handler have ended.

        Yields:
            The events, in order.
        """
        news = asyncio.Event()
        with self._watching(on_loop(news.set), follows=True):
            while True:
                is_over, events = await asyncio.to_thread(self._events, after)
                for event in events:
                    after = event.id
                    yield event
                if is_over or not follow:
                    return
                await news.wait()
                news.clear()

    def cancel(self) -> bool:
        """Cancel the run with its subflows, and stop its handlers unless they are uninterruptible.

        Returns:
            `False` if the run had already ended.
        """
        return bool(self._fetch("cancel")[0][0])

    def retry(self, *, force: bool = False, ask_again: bool = False) -> None:
        """Resume a failed or cancelled run where it stopped.

        Completed and skipped steps, and a map's completed items, are kept. The rest get fresh
        attempts. If a step failed because a signal did not fit its annotation, the run waits for a
        new signal.

        Args:
            force: Retry although a failure handler has started, and may have undone some steps.
            ask_again: Wait for a new signal in place of every one that a failed step was given.

        Raises:
            RunStateError: The run is going or has completed, is a subflow, or needs `force`.
        """
        self.status()  # Replaces a stale connection, since the retry itself must not be repeated.
        statement = SQL["retry_and_ask_again" if ask_again else "retry"]
        self._watcher.database.fetch_once(statement, [self.id, force])

    def signal(self, name: object, payload: Any = None) -> bool:
        """Complete a `Flow.wait_for` step. The first signal wins, even before the step has started.

        Args:
            name: The step's name, or what `wait_for` returned.
            payload: The step's output.

        Returns:
            `False` if the step already had a signal or had ended, so that nothing changed.

        Raises:
            PayloadError: The payload does not fit JSON, a limit or the annotation of a step that
                will take it. Nothing is sent then.
        """
        database = self._watcher.database
        encoded = encode(payload, "payload", database.payload_limits).decode()
        check_signal(database, self.id, name_of(name), encoded)
        return bool(self._fetch("signal", [self.id, name_of(name), encoded])[0][0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def _fetch(
        self, name: str, params: Params = None, retry_seconds: float = RETRY_SECONDS
    ) -> Rows:
        if rows := self._watcher.database.fetch(SQL[name], params or [self.id], retry_seconds):
            return rows
        raise RunNotFound(
            f"No run has the id {self.id}. It was pruned, or its transaction has not committed."
        )

    def _watching(
        self, wake: Callable[[], object], follows: bool = False
    ) -> AbstractContextManager[None]:
        return self._watcher.watching(self.id, wake, follows)

    def _wait(self, statement: str, timeout: Duration | None) -> tuple[Any, ...]:
        deadline = _Deadline(timeout)
        news = threading.Event()
        with self._watching(news.set):
            while not (row := self._final(statement, deadline)):
                news.wait(deadline.remaining)
                news.clear()
        return row

    def _final(self, statement: str, deadline: _Deadline) -> tuple[Any, ...] | None:
        """The statement's row if the run has ended, and None if there is time to wait for that."""
        remaining = deadline.remaining
        (row,) = self._fetch(statement, retry_seconds=retry_seconds_for_wait(remaining))
        if row[0] != "started":
            return row
        if remaining == 0:
            raise WaitTimeout(
                f"Run {self.id} has not ended after {deadline.timeout:g} s, and goes on. "
                "If no worker is taking it, `pgflowq doctor` says why."
            )
        return None

    def _result(self, status: str, output: Any, step: str, error: str, traceback: str) -> R:
        if status == "failed":
            raise RunFailed(step, error, traceback)
        if status == "cancelled":
            raise RunCancelled(f"Run {self.id} was cancelled.")
        return self._result_of(output)

    def _events(self, after: int | None) -> tuple[bool, list[Event]]:
        rows = self._fetch("events", {"run_id": self.id, "after": after or 0})
        return rows[0][0], [Event(*row[1:]) for row in rows if row[1] is not None]

    def _follow(self, after: int | None) -> Iterator[Event]:
        news = threading.Event()
        with self._watching(news.set, follows=True):
            while True:
                is_over, events = self._events(after)
                yield from events
                if is_over:
                    return
                after = events[-1].id if events else after
                news.wait()
                news.clear()


class _Deadline:
    def __init__(self, timeout: Duration | None) -> None:
        self.timeout = None if timeout is None else seconds(timeout, "timeout=")
        self._began_at = time.monotonic()

    @property
    def remaining(self) -> float | None:
        if self.timeout is None:
            return None
        return max(self._began_at + self.timeout - time.monotonic(), 0)
