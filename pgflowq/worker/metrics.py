"""Counts a worker's attempts for Prometheus. It is imported only with `--metrics-port`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pgflowq.operations.metrics import WorkerMetrics, serving
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.logs import logger
from pgflowq.worker.state import WorkerState


@contextmanager
def serve_metrics(
    worker: WorkerState, held_tasks: Callable[[], int]
) -> Iterator[Callable[[list[InFlightTask]], None]]:
    """Serve the worker's metrics, and yield the function that counts what it has recorded."""
    settings = worker.settings
    metrics = WorkerMetrics(settings.concurrency, held_tasks)
    for step in worker.catalog.steps.values():
        metrics.expect(step.flow_name, step.spec["name"])

    def count(tasks: list[InFlightTask]) -> None:
        for task in tasks:
            step, result = task.step, task.result
            if result.outcome not in ("released", "declined"):
                outcome = _outcome(task)
                metrics.count(step.flow_name, step.spec["name"], outcome, result.seconds)

    with serving(metrics.registry, settings.metrics_host, settings.metrics_port or 0) as port:
        logger.info("serving metrics", extra={"host": settings.metrics_host, "port": port})
        yield count


def _outcome(task: InFlightTask) -> str:
    outcome = task.result.outcome
    if outcome == "failed" and task.claimed.attempt < task.step.spec["max_attempts"]:
        return "retried"
    return "failed" if outcome == "fatal" else outcome
