"""What a handler can ask for besides its data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

from pgflowq.definitions.checkpointing import Checkpointing, Pass

T = TypeVar("T")

RUN_INPUT = "pgflowq: the run's input"
META_KEY = "pgflowq_meta"
"""Where a run's meta is in its trace context, which reaches all of its children and claims."""

Input: TypeAlias = Annotated[T, RUN_INPUT]
"""Marks a step's parameter that gets the run's input, which is validated as `T`.

Example:
    ```python
    @invoice.step(depends_on=[total])
    def bill(order: Input[Order], total: int) -> str: ...
    ```
"""


@dataclass(frozen=True)
class WorkerSettings:
    """How a worker was started, as `Context.worker` has it. `pgflowq worker` sets these.

    Attributes:
        queues: The queues that it was told to serve. Empty means all of the app's.
        concurrency: How many child processes it has.
        async_concurrency: How many async handlers one child runs at once.
        lease: The seconds after which its tasks go to others if it stops renewing their leases.
        grace: The seconds that running handlers get to finish when it shuts down.
        burst: Whether it exits once it has no work.
        start_method: How children are started: `"fork"` or `"spawn"`.
        max_tasks_per_child: After how many tasks a child is replaced, if ever.
        max_memory_per_child: The memory above which a child is replaced, if any.
        environment: The environment that it runs in.
        git_commit: The commit that its code is, if that is known.
        pinned_only: Whether it serves only the runs that are pinned to that commit.
        metrics_port: The port on which it serves metrics, if any.
        metrics_host: The address on which it serves them.
    """

    queues: tuple[str, ...] = ()
    concurrency: int = 1
    async_concurrency: int = 250
    lease: float = 30.0
    grace: float = 25.0  # Kubernetes, ECS and Heroku kill a process 30 s after SIGTERM.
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
    """Why a failure handler was called, as `Context.error` has it.

    Attributes:
        cancelled: Whether the run was cancelled. Otherwise it failed.
        step: The name of the step that failed, if one did.
        message: The error's message.
        traceback: The error's traceback, if it has one.
    """

    cancelled: bool
    step: str | None
    message: str
    traceback: str | None

    def __str__(self) -> str:
        return self.message if self.cancelled else f'step "{self.step}" failed: {self.message}'


@dataclass(kw_only=True)
class Context(Checkpointing):
    """What a handler can learn about its task, and the calls with which it stores its progress.

    A parameter annotated `Context` gets one.

    Make it the first parameter: only there does a type checker leave it out of `Task.delay`.

    Attributes:
        run_id: The id of the run.
        flow: The name of the flow or task.
        step: The name of the step.
        task_index: The index of the item in a map, and otherwise 0.
        attempt: Which attempt this is, counted from 1. It can pass `max_attempts`, which counts
            only the attempts since the last stored checkpoint.
        is_last_attempt: Whether `max_attempts` allows no more, unless this one stores a checkpoint.
            It cannot know that `retry_on` or `Fail` will end the task sooner, so use
            `App.on_task_failure` to learn that a task has given up.
        queue_name: The queue of the task's PGMQ message.
        message_id: The id of that message.
        worker: The settings of the worker that runs it.
        environment: The run's environment, if it has one.
        scheduled_for: The tick that a scheduled run is for, in UTC, and otherwise `None`.
        error: In a failure handler, why the run stopped.

    Example:
        ```python
        @app.task
        def charge(ctx: Context, cents: int) -> None:
            gateway.charge(cents, idempotency_key=ctx.idempotency_key)
        ```
    """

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
    _trace_context: Mapping[str, Any] | None = field(default=None, repr=False)
    _load_input: Callable[[], Any] = field(repr=False)
    _pass: Callable[[], Pass] = field(repr=False)

    @cached_property
    def flow_input(self) -> Any:
        """The run's input as plain JSON, loaded on first use.

        Loading a large one blocks, so an async handler should take an `Input` parameter instead.
        """
        return self._load_input()

    @cached_property
    def meta(self) -> Mapping[str, Any]:
        """What the `App.on_start` hooks returned when the run was started, as plain JSON.

        A subflow or a child run has that of its parent. It is empty if there was nothing.
        """
        meta: Mapping[str, Any] = (self._trace_context or {}).get(META_KEY, {})
        return meta

    @cached_property
    def idempotency_key(self) -> str:
        """A name for this task that is the same on every attempt, for whatever must act once."""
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


def trace_context_of(context: Context) -> Mapping[str, str]:
    """The headers that link a task to the trace of its run's start. They are not for handlers."""
    return {key: text for key, text in (context._trace_context or {}).items() if key != META_KEY}


class _TaskLogger(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        """Keep the caller's own `extra`, which the base class drops."""
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}
