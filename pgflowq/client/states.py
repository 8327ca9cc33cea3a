"""What can be read about a run."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

RunStatus = Literal["started", "completed", "failed", "cancelled"]
StepStatus = Literal["created", "started", "completed", "failed", "skipped", "cancelled"]
TaskStatus = Literal["queued", "started", "completed", "failed", "skipped", "cancelled"]
SkipReason = Literal["condition_unmet", "handler_failed", "dependency_skipped", "not_selected"]


@dataclass(frozen=True)
class StepState:
    name: str
    status: StepStatus
    output: Any
    skip_reason: SkipReason | None
    error: str | None
    traceback: str | None
    started_at: datetime | None
    finished_at: datetime | None


@dataclass(frozen=True)
class TaskState:
    """`attempts` counts those that have ended, and `error` is that of the last one."""

    task_index: int
    status: TaskStatus
    attempts: int
    output: Any
    error: str | None
    traceback: str | None
    queue_name: str | None
    message_id: int | None
    child_run_id: str | None
    started_at: datetime | None
    finished_at: datetime | None


@dataclass(frozen=True)
class StepProgress:
    """`total` is None for a map that has not started."""

    status: StepStatus
    done: int
    total: int | None
    skip_reason: SkipReason | None


@dataclass(frozen=True)
class Progress:
    status: RunStatus
    steps: dict[str, StepProgress]

    @property
    def done(self) -> int:
        """How many steps have ended."""
        return sum(step.status not in ("created", "started") for step in self.steps.values())

    @property
    def total(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class Event:
    """A step, or with no `step` the run, has reached `status`. A run's ids rise, with gaps."""

    id: int
    step: str | None
    status: str
    at: datetime
    skip_reason: SkipReason | None
    error: str | None

    @property
    def type(self) -> str:
        """Such as `run:started` or `step:skipped`."""
        return f"{'step' if self.step else 'run'}:{self.status}"
