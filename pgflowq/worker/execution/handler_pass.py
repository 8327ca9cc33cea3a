"""One pass of a handler: its checkpoints, its waits and the items that it emits."""

from __future__ import annotations

import asyncio
import inspect
import itertools
from collections.abc import Generator
from typing import Any, NoReturn, TypeVar

from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.checkpointing import ChildRuns, Signal, Wait
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.errors import DefinitionError, PayloadError, PgflowqError, Suspended
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits
from pgflowq.worker.execution import waits
from pgflowq.worker.execution.branches import Branches, enclosing_checkpoints
from pgflowq.worker.execution.records import ClaimedTask
from pgflowq.worker.execution.replay import Replay, Stored
from pgflowq.worker.execution.requests import Answer, Link, Request
from pgflowq.worker.execution.values import encode_value, read_value

T = TypeVar("T")
Dialogue = Generator[Request, Answer, T]
"""Work that yields its requests and is sent their answers, and so serves sync and async calls."""

_MOST_BYTES_IN_AN_ITEM = 256_000
# An error takes two or three turns of the event loop to pass through each `gather` or task group.
_TURNS_FOR_AN_ERROR = 32


class LeaseLost(BaseException):
    """The task is no longer this worker's, so its handler must stop."""


class HandlerPass:
    """Does the work of the calls that `Checkpointing` describes."""

    def __init__(
        self,
        link: Link,
        claimed: ClaimedTask,
        app: AppDefinition,
        flow: FlowDefinition,
        limits: PayloadLimits,
        branches: Branches,
    ) -> None:
        self.calls: list[bytes] = []
        """What the handler has stopped to wait for. If there is any, its own result is void."""
        self.final_errors: list[BaseException] = []
        """Those that it was given and that another attempt would only meet again."""
        self._link = link
        self._claimed = claimed
        self._app = app
        self._flow = flow
        self._limits = limits
        self._branches = branches
        self._replay: Replay
        self._is_read = False
        self._serials = itertools.count(1)
        self._reading = asyncio.Lock()
        self._under_way: set[object] = set()
        """The async calls that should finish before the handler is unwound."""
        self._has_progressed = asyncio.Event()

    def checkpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if stored := self._run(self._reach_function(name, function)):
            return self._run(self._value(name, function, stored=stored))
        try:
            with self._branches.checkpoint(name):
                value = function(*args, **kwargs)
        except BaseException:
            self._replay.forget(name)
            raise
        return self._run(self._value(name, function, value))

    async def acheckpoint(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if stored := await self._arun(self._reach_function(name, function)):
            return self._run(self._value(name, function, stored=stored))
        self._under_way.add(name)
        try:
            try:
                with self._branches.checkpoint(name):
                    value = await _called(function, args, kwargs)
            except BaseException:
                self._replay.forget(name)
                raise
            return await self._arun(self._value(name, function, value))
        finally:
            self._finish(name)

    def wait(self, name: str, wait: Wait) -> Any:
        call, result = self._run(self._call_or_result(name, wait))
        return result if call is None else self._suspend(call)

    async def await_(self, name: str, wait: Wait) -> Any:
        call, result = await self._arun(self._call_or_result(name, wait))
        if call is None:
            return result
        for enclosing in enclosing_checkpoints.get():
            self._finish(enclosing)
        await self._let_other_branches_go_first()
        return self._suspend(call)

    def emit(self, value: object) -> None:
        self._run(self._emit(value))

    async def aemit(self, value: object) -> None:
        await self._arun(self._emit(value))

    async def _let_other_branches_go_first(self) -> None:
        """The work of the calls that `gather` makes beside a wait would otherwise be lost.

        So would the error of one that has failed, until this wait too had ended.
        """
        quiet_turns = 0
        while quiet_turns < (_TURNS_FOR_AN_ERROR if self.final_errors else 1):
            await asyncio.sleep(0)
            quiet_turns += 1
            while self._under_way:
                quiet_turns = 1
                self._has_progressed.clear()
                await self._has_progressed.wait()

    def _suspend(self, call: bytes) -> NoReturn:
        self.calls.append(call)
        raise Suspended

    def _finish(self, call: object) -> None:
        self._under_way.discard(call)
        self._has_progressed.set()

    def _run(self, dialogue: Dialogue[T]) -> T:
        if not self._is_read:
            self._take_stored(self._link.ask(self._request("read")))
        answer: Any = None
        while True:
            is_done, step = self._advance(dialogue, answer)
            if is_done:
                return step  # type: ignore[no-any-return]
            answer = self._link.ask(step)

    async def _arun(self, dialogue: Dialogue[T]) -> T:
        self._under_way.add(dialogue)
        try:
            if not self._is_read:
                async with self._reading:
                    if not self._is_read:
                        self._take_stored(await self._link.aask(self._request("read")))
            answer: Any = None
            while True:
                is_done, step = self._advance(dialogue, answer)
                if is_done:
                    return step  # type: ignore[no-any-return]
                answer = await self._link.aask(step)
        finally:
            self._finish(dialogue)

    def _advance(self, dialogue: Dialogue[Any], answer: Answer | None) -> tuple[bool, Any]:
        """Whether a dialogue is done, and then its result or else its next request."""
        if answer:
            _raise_failure(answer)
        try:
            return False, dialogue.send(answer)  # type: ignore[arg-type]
        except StopIteration as end:
            return True, end.value
        except PgflowqError as error:
            self.final_errors.append(error)
            raise

    def _take_stored(self, answer: Answer) -> None:
        _raise_failure(answer)
        if not self._is_read:  # Another of the handler's threads may have been quicker.
            self._replay, self._is_read = Replay(answer[1]), True

    def _request(self, action: Any, *more: Any) -> Request:
        task = self._claimed
        place = task.queue_name, task.run_id, task.step_id, task.task_index
        return Request(
            action, *place, task.message_id, task.lease_token, task.token, task.attempt, *more
        )

    def _reach(self, name: str, kind: str) -> Dialogue[Stored | None]:
        yield from ()
        if self.calls:  # The handler is being unwound, and this is a `finally` or an `except`.
            raise Suspended
        return self._replay.reach(name, kind)

    def _reach_function(self, name: str, function: object) -> Dialogue[Stored | None]:
        stored = yield from self._reach(name, "value")
        if not callable(function):
            raise DefinitionError(
                f'"{name}" takes a function, not a {type(function).__name__}. Write '
                "ctx.checkpoint(name, function, argument), and do not call the function yourself."
            )
        return stored

    def _value(
        self, name: str, function: Any, new: object = None, stored: Stored | None = None
    ) -> Dialogue[Any]:
        if stored:
            return read_value(name, function, stored.value or "null")
        if inspect.iscoroutine(new):
            new.close()
            raise DefinitionError(
                f'The function of "{name}" is async. Use `await ctx.acheckpoint`.'
            )
        if self.calls and name not in self._under_way:  # The function has swallowed a wait.
            raise Suspended
        encoded = encode_value(name, function, new, self._limits)
        value = read_value(name, function, encoded)
        self._replay.count_bytes(name, encoded)
        outcome, earlier = yield self._request("write", name, 0, encoded)
        return read_value(name, function, earlier) if outcome == "exists" else value

    def _call_or_result(self, name: str, wait: Wait) -> Dialogue[tuple[bytes | None, Any]]:
        stored = yield from self._reach(name, wait.kind)
        if stored and stored.has_ended:
            return None, waits.result_of(name, wait, stored)
        if isinstance(wait, Signal) and name in self._flow.steps:
            raise DefinitionError(f'The flow has a step "{name}". Give the signal another name.')
        # A call that a retry has reopened may have been refused before it had any children.
        if (stored and stored.status == "started") or not isinstance(wait, ChildRuns):
            return waits.encode_call(name, wait), None
        flow = waits.child_flow(name, wait, self._app)
        if not (inputs := waits.child_inputs(name, flow, wait, self._limits)):
            return None, []
        environment = (self._claimed.detail("environment") or "").encode()
        _, version_id = yield self._request("version", flow.name, 0, environment)
        levels = flow.subflow_depth()
        return waits.encode_call(name, wait, inputs, version_id=version_id, levels=levels), None

    def _emit(self, value: object) -> Dialogue[None]:
        if self.calls:
            raise Suspended
        encoded = encode(value, "the item", self._limits)
        if len(encoded) > _MOST_BYTES_IN_AN_ITEM:
            raise PayloadError(
                f"The item has {len(encoded):,} bytes as JSON, and the limit is "
                f"{_MOST_BYTES_IN_AN_ITEM:,}. Emit it in parts."
            )
        serial, is_in_trunk = next(self._serials), self._branches.is_in_trunk()
        if is_in_trunk or self._branches.is_in_checkpoint():
            if self._replay.was_emitted(encoded, is_in_order=is_in_trunk):
                return
        elif self._replay.was_emitted_by_a_branch(encoded):
            return
        else:
            serial = -serial  # This marks it for pgflowq.emitted_items.
        outcome, _ = yield self._request("write", None, serial, encoded)
        if outcome == "full":
            raise PayloadError("The run's stream has a million items, which is the limit.")


async def _called(function: Any, args: Any, kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await asyncio.to_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value


def _raise_failure(answer: Answer) -> None:
    outcome, cause = answer
    if outcome == "lost":
        raise LeaseLost
    if outcome == "error":
        raise PgflowqError(f"PostgreSQL refused a checkpoint or an item: {cause}")
