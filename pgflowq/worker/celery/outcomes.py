"""Names what became of a Celery task, for the worker's metrics."""

from __future__ import annotations

from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, Retry

from pgflowq.worker.celery.jobs import Job

_OUTCOMES = {Retry: "retried", Ignore: "ignored", Reject: "rejected"}


def outcome_of(job: Job, returned: tuple[Any, ...] | None, is_stored: bool) -> str | None:
    """`returned` is the runner's answer, if any. A job that was given back or stopped has None."""
    if returned is None:
        was_taken_back = job.result.outcome == "released" or job.stop_reason
        return None if was_taken_back and job.stop_reason != "timeout" else "failed"
    if not (returned[0] and is_stored):
        return "failed"
    has_raised, value, _ = returned[1]
    if not has_raised:
        return "completed"
    error = value.exception
    if isinstance(error, ExceptionWithTraceback):
        error = error.exc
    return next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), "failed")
