"""The calls of `Context` with which a handler stores its progress, waits, and starts other runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload

from pgflowq.errors import seconds_to_wait

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class FlowOrTask(Protocol[R_co]):
    """A `Flow`, or a `Task` whose function returns `R`."""

    name: str

    def _result(self, outputs: dict[str, Any]) -> R_co: ...


class Sleep(NamedTuple):
    end: float | datetime
    """Seconds from the call, or a time that the database's clock must reach."""
    kind: str = "sleep"


class Signal(NamedTuple):
    end: float | datetime | None
    """The timeout."""
    kind: str = "signal"


class ChildRuns(NamedTuple):
    flow_or_task: FlowOrTask[Any]
    inputs: Iterable[Any]
    is_many: bool
    kind: str = "runs"


Wait = Sleep | Signal | ChildRuns
"""What a handler may have to stop for. Its `kind` is that of its row in pgflowq.checkpoints."""


class Pass(Protocol):
    """One call of a handler, from its top. It does the work of the methods below."""

    def checkpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any: ...
    async def acheckpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any: ...
    def wait(self, name: str, wait: Wait) -> Any: ...
    async def await_(self, name: str, wait: Wait) -> Any: ...
    def emit(self, value: object) -> None: ...
    async def aemit(self, value: object) -> None: ...


class Checkpointing:
    """A handler runs again from its top after a crash, a retry or a wait. Each such run is a pass.

    A call that has finished in an earlier pass returns what it stored, and all other code runs
    again. Each call has a name of up to 200 characters, which one pass may use only once.
    Calls that overlap return in the same order in every pass, so a race always has the same winner.
    """

    _pass: Callable[[], Pass]

    def checkpoint(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a function and store its value, unless an earlier pass of this task has.

        An exception is not stored. If the worker dies before the value is stored, the function
        is called again.

        Args:
            name: Up to 200 characters, used once in each pass. In a loop, put the turn into it.
            function: A function whose value can be written as JSON.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The value as it is read back from JSON, even in the first pass. It has the type that the
            function's return annotation names, and without one it is plain JSON.

        Raises:
            PayloadError: The value does not fit JSON, a limit or the annotation.
            DefinitionError: The name is invalid, or this pass has used it already.

        Example:
            ```python
            reply = ctx.checkpoint(f"ask-{turn}", ask_model, notes)
            ```
        """
        value: R = self._pass().checkpoint(name, function, args, kwargs)
        return value

    @overload
    async def acheckpoint(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def acheckpoint(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    async def acheckpoint(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`checkpoint` for an async handler.

        Args:
            name: As for `checkpoint`.
            function: An async function, or a sync one, which is called on a thread.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            What `checkpoint` returns.
        """
        return await self._pass().acheckpoint(name, function, args, kwargs)

    def sleep(self, name: str, seconds: float | timedelta | datetime) -> None:
        """Go on later, in a new pass. Meanwhile the task holds no child, no limit and no lease.

        Like every wait, it uses no attempt and does not count toward `timeout`. It leaves the
        handler by an exception that `except Exception` does not catch, so `finally` blocks run.

        Args:
            name: As for `checkpoint`.
            seconds: Seconds, a timedelta, or a datetime with a time zone, which the database's
                clock must reach.
        """
        self._pass().wait(name, Sleep(_end(seconds, "sleep()")))

    async def asleep(self, name: str, seconds: float | timedelta | datetime) -> None:
        """`sleep` for an async handler.

        Args:
            name: As for `checkpoint`.
            seconds: How long.
        """
        await self._pass().await_(name, Sleep(_end(seconds, "asleep()")))

    def wait_for(self, name: str, timeout: float | timedelta | None = None) -> Any:
        """Wait, as `sleep` does, for `run.signal(name, payload)`. An earlier signal counts too.

        Args:
            name: The signal's name. Every task of the run that waits for it gets it.
            timeout: Seconds or a timedelta. The default is to wait for ever.

        Returns:
            The signal's payload, as plain JSON.

        Raises:
            WaitTimeout: No signal came in time.
        """
        return self._pass().wait(name, _signal(timeout))

    async def await_for(self, name: str, timeout: float | timedelta | None = None) -> Any:
        """`wait_for` for an async handler.

        Waits can race, as in `asyncio.wait`, and `asyncio.timeout` lasts from pass to pass.

        Args:
            name: The signal's name.
            timeout: How long to wait.

        Returns:
            The signal's payload.
        """
        return await self._pass().await_(name, _signal(timeout))

    def run(self, name: str, flow_or_task: FlowOrTask[R], input: Any = None) -> R:
        """Start a child run, exactly once, and wait for it as `sleep` does.

        Like a subflow, it is cancelled with this run, resumed by its retry, and deleted with it.
        It is also cancelled if the task ends without its result.

        Args:
            name: As for `checkpoint`.
            flow_or_task: A flow or task of this app.
            input: The flow's input, or a dict of the task's arguments.

        Returns:
            What the child's `get` would return.

        Raises:
            RunFailed: The child failed.
            RunCancelled: The child was cancelled.
            PayloadError: The input does not fit the child, or a limit is passed.
        """
        results: list[R] = self._pass().wait(name, ChildRuns(flow_or_task, [input], is_many=False))
        return results[0]

    async def arun(self, name: str, flow_or_task: FlowOrTask[R], input: Any = None) -> R:
        """`run` for an async handler. Several can wait together in `asyncio.gather`.

        Args:
            name: As for `checkpoint`.
            flow_or_task: A flow or task of this app.
            input: The flow's input, or a dict of the task's arguments.

        Returns:
            What the child's `get` would return.
        """
        runs = ChildRuns(flow_or_task, [input], is_many=False)
        results: list[R] = await self._pass().await_(name, runs)
        return results[0]

    def run_many(self, name: str, flow_or_task: FlowOrTask[R], inputs: Iterable[Any]) -> list[R]:
        """`run` for many inputs at once. If one child fails, the others are cancelled.

        Args:
            name: As for `checkpoint`.
            flow_or_task: A flow or task of this app.
            inputs: An input for each child.

        Returns:
            The children's results, in the order of their inputs.
        """
        results: list[R] = self._pass().wait(name, ChildRuns(flow_or_task, inputs, is_many=True))
        return results

    async def arun_many(
        self, name: str, flow_or_task: FlowOrTask[R], inputs: Iterable[Any]
    ) -> list[R]:
        """`run_many` for an async handler.

        Args:
            name: As for `checkpoint`.
            flow_or_task: A flow or task of this app.
            inputs: An input for each child.

        Returns:
            The children's results, in the order of their inputs.
        """
        runs = ChildRuns(flow_or_task, inputs, is_many=True)
        results: list[R] = await self._pass().await_(name, runs)
        return results

    def emit(self, value: object) -> None:
        """Store an item in the run's stream, which `Run.stream` reads.

        A later pass does not repeat the items that came before a stored checkpoint. After a failed
        attempt, those that came after the last one are emitted again, under the new attempt.
        When a checkpoint's function is called again, all that it emits is stored again, and
        `StreamItem.is_first` tells a reader where that begins.

        In a branch of `asyncio.gather`, or on another thread, a later pass knows an item by its
        value. If that differs from pass to pass, as a time does, emit it inside a checkpoint.

        Args:
            value: Anything that can be written as JSON, in up to 256 kB.

        Raises:
            PayloadError: The value does not fit, or the stream has a million items.
        """
        self._pass().emit(value)

    async def aemit(self, value: object) -> None:
        """`emit` for an async handler.

        Args:
            value: The item's value.
        """
        await self._pass().aemit(value)


def _signal(timeout: float | timedelta | None) -> Signal:
    return Signal(None if timeout is None else _end(timeout, "timeout="))


def _end(wait: float | timedelta | datetime, what: str) -> float | datetime:
    seconds = seconds_to_wait(wait, what)
    return wait if isinstance(wait, datetime) else seconds
