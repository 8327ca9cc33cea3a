"""A claimed task, from the supervisor's side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pgflowq.broker.leases import Lease
from pgflowq.worker.prefetch import PrefetchTier
from pgflowq.worker.process.protocol import ClaimedTask, Result

if TYPE_CHECKING:
    from pgflowq.worker.catalog import ServedStep
    from pgflowq.worker.process.child_handle import ChildProcess

StopReason = Literal["timeout", "lease", "shutdown"]


class InFlightTask:
    __slots__ = (
        "began_at",
        "child",
        "claimed_at",
        "job",
        "kill_at",
        "lease",
        "pace",
        "result",
        "step",
        "stop_reason",
    )

    result: Result

    def __init__(
        self, job: ClaimedTask, step: ServedStep, pace: PrefetchTier, claimed_at: float
    ) -> None:
        self.job = job
        self.step = step
        self.pace = pace
        self.claimed_at = claimed_at
        self.lease = Lease(job.queue_name, job.message_id, job.lease_token)
        self.child: ChildProcess | None = None
        self.began_at: float | None = None
        self.stop_reason: StopReason | None = None
        self.kill_at = float("inf")

    @property
    def order(self) -> tuple[Any, ...]:
        """What a child needs to run it."""
        return tuple(self.job), self.step.facts

    def given_back(self) -> InFlightTask:
        self.result = Result(self.job.token, "released")
        return self

    def why_stopped(self) -> str:
        if self.stop_reason == "timeout":
            return f"it ran past its timeout of {self.step.spec['timeout']:g} s"
        if self.stop_reason == "shutdown":
            return "the worker is stopping"
        return "it was cancelled, or its lease was lost"

    def judged(self, result: Result) -> Result:
        """The result to report for a handler that was told to stop."""
        if self.stop_reason == "timeout":
            error = f"TimeoutError: timed out after {self.step.spec['timeout']:g} s"
            return Result(self.job.token, "failed", None, error, result.traceback)
        return result if result.outcome == "completed" else Result(self.job.token, "released")
