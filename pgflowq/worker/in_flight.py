"""A claimed task as the supervisor tracks it, from its claim until its result is recorded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from pgflowq.broker.leases import Lease
from pgflowq.worker.catalog import ServedStep
from pgflowq.worker.execution.records import ClaimedTask, Result
from pgflowq.worker.prefetch import PrefetchTier

StopReason = Literal["timeout", "lease", "shutdown"]


@dataclass(slots=True, eq=False, repr=False)
class InFlightTask:
    """Its times are those of the monotonic clock."""

    claimed: ClaimedTask
    step: ServedStep
    tier: PrefetchTier
    claimed_at: float
    began_at: float | None = None
    stop_reason: StopReason | None = None
    kill_at: float = math.inf
    """When to kill its child, if the handler has been told to stop and has not."""
    lease: Lease = field(init=False)
    result: Result = field(init=False)

    def __post_init__(self) -> None:
        claimed = self.claimed
        self.lease = Lease(claimed.queue_name, claimed.message_id, claimed.lease_token)

    def released(self) -> Result:
        """The result that gives the task back to its queue without using up an attempt."""
        return Result(self.claimed.token, "released")

    def why_stopped(self) -> str:
        if self.stop_reason == "timeout":
            return f"it ran past its timeout of {self.step.spec['timeout']:g} s"
        if self.stop_reason == "shutdown":
            return "the worker is stopping"
        return "it was cancelled, or its lease was lost"

    def result_after_stop(self, result: Result) -> Result:
        """The result to record in place of that of a handler that was told to stop."""
        if self.stop_reason == "timeout":
            error = f"TimeoutError: timed out after {self.step.spec['timeout']:g} s"
            return Result(
                self.claimed.token, "failed", None, error, result.traceback, cause="timeout"
            )
        return result if result.outcome in ("completed", "waiting") else self.released()
