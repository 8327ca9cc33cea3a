"""Counts a worker's attempts for Prometheus. It is imported only with `--metrics-port`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from pgflowq.definitions.context import WorkerSettings
from pgflowq.operations.metrics import WorkerMetrics, serving
from pgflowq.worker.catalog import ServedStep
from pgflowq.worker.in_flight import InFlightTask

logger = logging.getLogger("pgflowq.worker")


@contextmanager
def metering(
    worker: WorkerSettings, steps: Iterable[ServedStep], held_tasks: Callable[[], int]
) -> Iterator[Callable[[list[InFlightTask]], None]]:
    """Serve the worker's metrics, and yield the function that counts what it has recorded."""
    metrics = WorkerMetrics(worker.concurrency, held_tasks)
    for step in steps:
        metrics.expect(step.flow_name, step.spec["name"])

    def count(assignments: list[InFlightTask]) -> None:
        for assignment in assignments:
            step, result = assignment.step, assignment.result
            if result.outcome not in ("released", "declined"):
                outcome = _outcome(assignment)
                metrics.count(step.flow_name, step.spec["name"], outcome, result.seconds)

    with serving(metrics.registry, worker.metrics_host, worker.metrics_port or 0) as port:
        logger.info("serving metrics", extra={"host": worker.metrics_host, "port": port})
        yield count


def _outcome(assignment: InFlightTask) -> str:
    outcome = assignment.result.outcome
    if outcome == "failed" and assignment.job.attempt < assignment.step.spec["max_attempts"]:
        return "retried"
    return "failed" if outcome == "fatal" else outcome
