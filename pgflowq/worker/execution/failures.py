"""Makes the arguments of the `on_task_failure` hooks, in a child or in `pgflowq.testing`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, NoReturn

from pgflowq.definitions.context import Context
from pgflowq.definitions.failure import Cause, TaskFailure
from pgflowq.errors import RunStateError
from pgflowq.worker.execution.attempt import Attempt, ExecutionContext
from pgflowq.worker.execution.records import ClaimedTask, StepFacts


class FailureNotice(NamedTuple):
    """A failed attempt that the database has recorded. It travels to a child as a plain tuple."""

    claimed: tuple[Any, ...]
    facts: tuple[Any, ...]
    cause: Cause
    message: str
    is_last: bool

    @property
    def token(self) -> int:
        return ClaimedTask._make(self.claimed).token

    def hook_arguments(
        self, execution: ExecutionContext, error: BaseException | None
    ) -> tuple[Context, TaskFailure]:
        """`error` is what the attempt raised, if this process has it."""
        attempt = Attempt(execution, ClaimedTask._make(self.claimed), StepFacts._make(self.facts))
        if self.cause == "timeout":  # What stopped the handler is ours, but its frames are useful.
            while error and error.__cause__ and not isinstance(error, Exception):
                error = error.__cause__
            timeout = TimeoutError(self.message.removeprefix("TimeoutError: "))
            error = timeout.with_traceback(error.__traceback__ if error else None)
        context = dataclasses.replace(attempt.context, _pass=_refuse_checkpoints)
        return context, TaskFailure(self.cause, self.message, error, self.is_last)


def _refuse_checkpoints() -> NoReturn:
    raise RunStateError(
        "An on_task_failure hook cannot store a checkpoint, wait or emit, because the attempt has "
        "ended. To do more work, start a task from the hook."
    )
