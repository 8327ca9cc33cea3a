"""What a handler can ask for besides its data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

T = TypeVar("T")

RUN_INPUT = "pgflowq: the run's input"

Input: TypeAlias = Annotated[T, RUN_INPUT]
"""`Input[T]` marks the parameter that receives the run's input, validated as `T`."""


@dataclass(frozen=True)
class WorkerSettings:
    """How a worker was started. No queues means all of the app's."""

    queues: tuple[str, ...] = ()
    concurrency: int = 1
    async_concurrency: int = 250
    lease: float = 30.0
    grace: float = 30.0
    burst: bool = False
    start_method: str = "fork"
    max_tasks_per_child: int | None = None
    max_memory_per_child: int | None = None
    environment: str | None = None
    git_commit: str | None = None
    pinned_only: bool = False
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"


@dataclass(frozen=True)
class RunError:
    """Why a failure handler was called."""

    cancelled: bool
    step: str | None
    message: str
    traceback: str | None

    def __str__(self) -> str:
        return self.message if self.cancelled else f'step "{self.step}" failed: {self.message}'


@dataclass(kw_only=True)
class Context:
    """Given to the parameter that is annotated with it."""

    run_id: str
    flow: str
    step: str
    task_index: int
    attempt: int
    is_last_attempt: bool
    queue_name: str
    message_id: int
    worker: WorkerSettings
    environment: str | None = None
    scheduled_for: datetime | None = None
    error: RunError | None = None
    _trace_context: Mapping[str, str] | None = field(default=None, repr=False)
    _load_input: Callable[[], Any] = field(repr=False)

    @cached_property
    def flow_input(self) -> Any:
        """The run's input as plain JSON, loaded on first use."""
        return self._load_input()

    @cached_property
    def idempotency_key(self) -> str:
        """Names this task, the same on every attempt: give it to whatever must act only once."""
        return f"{self.run_id}:{self.step}:{self.task_index}"

    @cached_property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records say which task wrote them."""
        fields = {
            "run_id": self.run_id,
            "flow": self.flow,
            "step": self.step,
            "task_index": self.task_index,
            "attempt": self.attempt,
        }
        return _TaskLogger(logging.getLogger("pgflowq.task"), fields)


class _TaskLogger(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        """Keep the caller's own `extra`, which the base class drops."""
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}
