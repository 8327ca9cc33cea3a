"""What an `on_task_failure` hook is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["exception", "timeout", "crash", "lost", "input", "output"]


@dataclass(frozen=True)
class TaskFailure:
    """Why an attempt failed, as an `App.on_task_failure` hook gets it.

    Attributes:
        cause: `"exception"` if the handler raised one, `"timeout"`, `"crash"` if its process died,
            `"lost"` if its worker did, `"input"` if its arguments did not fit, or `"output"` if its
            result could not be stored.
        message: The error, as it is stored with the attempt.
        exception: The exception itself, with its frames. After a timeout it is a `TimeoutError`,
            whose frames show where the handler was, unless that had to be killed. It is `None` if
            nothing was raised, or if the process that had it has died since.
        is_last: Whether the task has given up. Unlike `Context.is_last_attempt`, this takes
            `retry_on` and `Fail` into account.
    """

    cause: Cause
    message: str
    exception: BaseException | None
    is_last: bool
