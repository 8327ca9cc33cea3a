"""The checkpoints, waits and stream of a handler that a test calls as a plain function."""

from __future__ import annotations

import asyncio
import heapq
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from pgflowq.api.internals import parts_of
from pgflowq.api.task import Task
from pgflowq.definitions.checkpointing import ChildRuns, Signal, Wait
from pgflowq.errors import DefinitionError, RunCancelled, RunFailed, RunStateError, seconds_to_wait
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits
from pgflowq.testing.awaiting import awaited
from pgflowq.testing.mocks import NO_MOCK, mock_handler
from pgflowq.worker.execution import waits
from pgflowq.worker.execution.branches import FunctionThreads
from pgflowq.worker.execution.event_loop import settle
from pgflowq.worker.execution.replay import Replay, Stored
from pgflowq.worker.execution.values import round_trip

# The real limits are a database's settings, and there is no database.
_NO_LIMITS = PayloadLimits(*[2**30] * len(PayloadLimits._fields))


class PlainPass:
    """A first pass that never has to stop. It stores nothing, so there is nothing to replay."""

    def __init__(self, mocks: Mapping[Any, Any], stream: list[Any]) -> None:
        self._mocks = mocks
        self._stream = stream
        self._names = Replay([])
        self._threads = FunctionThreads()
        self._waits: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._ending: asyncio.Task[None] | None = None

    def checkpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        self._names.reach(name, "value")
        try:
            value = function(*args, **kwargs)
        except BaseException:
            self._names.give_up(name)
            raise
        if inspect.iscoroutine(value):
            value.close()
            raise DefinitionError(
                f'The function of "{name}" is async. Use `await ctx.acheckpoint`.'
            )
        return _read_back(name, function, value)

    async def acheckpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        self._names.reach(name, "value")
        try:
            value = await self._threads.call(function, args, kwargs)
        except BaseException:
            self._names.give_up(name)
            raise
        return _read_back(name, function, value)

    def wait(self, name: str, wait: Wait) -> Any:
        self._names.reach(name, wait.kind)
        if isinstance(wait, Signal):
            return self._signal(name, wait)
        return self._child_results(name, wait) if isinstance(wait, ChildRuns) else None

    async def await_(self, name: str, wait: Wait) -> Any:
        """Waits that overlap end one at a time: those with a mock, and then the shortest first."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waits, (self._seconds_of(name, wait), next(self._numbers), turn))
        if not self._ending or self._ending.done():
            self._ending = asyncio.create_task(self._end_waits())
        await turn
        return self.wait(name, wait)

    def emit(self, value: object) -> None:
        self._stream.append(_as_json(value, "the item"))

    async def aemit(self, value: object) -> None:
        self.emit(value)

    async def _end_waits(self) -> None:
        while self._waits:
            await settle()
            if not (turn := heapq.heappop(self._waits)[-1]).cancelled():
                turn.set_result(None)

    def _seconds_of(self, name: str, wait: Wait) -> float:
        if isinstance(wait, ChildRuns) or (isinstance(wait, Signal) and name in self._mocks):
            return -1
        return math.inf if wait.end is None else seconds_to_wait(wait.end, name)

    def _signal(self, name: str, signal: Signal) -> Any:
        if name in self._mocks:
            return _as_json(self._mocks[name], "payload")
        if signal.end is None:
            raise RunStateError(
                f'The handler waits for the signal "{name}", and has no timeout. Give it its '
                f'payload with context(mocks={{"{name}": ...}}).'
            )
        return waits.result_of(signal, Stored(name, signal.kind, "failed"))

    def _child_results(self, name: str, runs: ChildRuns) -> list[Any]:
        child: Any = runs.flow_or_task
        if isinstance(runs.inputs, Iterator):  # They are read twice.
            runs = runs._replace(inputs=list(runs.inputs))
        _, flow = parts_of(child)
        flow.check_can_be_child(f'"{name}"')
        if not waits.child_inputs(name, flow, runs, _NO_LIMITS):
            return []
        if (mock := self._mocks.get(name, self._mocks.get(child, NO_MOCK))) is NO_MOCK:
            raise RunStateError(
                f'"{name}" runs "{flow.name}", which needs a database. Give its result with '
                f'context(mocks={{"{name}": ...}}), or test the handler with pgflowq.testing.run.'
            )
        function = mock_handler(mock, f'"{name}"').function
        return [_child_result(child, function, input) for input in runs.inputs]


def _child_result(child: Any, mock: Any, input: Any) -> Any:
    is_task = isinstance(child, Task)
    try:
        result = awaited(mock(**(input or {})) if is_task else mock(input))
    except (RunFailed, RunCancelled):
        raise
    except Exception as error:  # A parent never sees its child's own exception.
        raise RunFailed(child.name, f"{type(error).__name__}: {error}") from error
    steps = parts_of(child)[1].steps
    outputs = {
        name: from_json(steps[name].output_reader.encode(output, "the mock's result", _NO_LIMITS))
        if name in steps
        else _as_json(output, "the mock's result")
        for name, output in ({child.name: result} if is_task else result).items()
    }
    return waits.child_result(child.name, child, outputs)


def _read_back(name: str, function: Any, value: object) -> Any:
    return round_trip(name, function, value, _NO_LIMITS)[1]


def _as_json(value: object, what: str) -> Any:
    return from_json(encode(value, what, _NO_LIMITS))
