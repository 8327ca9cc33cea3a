"""Runs as the command line shows them. Payloads stay the database's own text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from pgflowq.client.states import RunStatus, SkipReason, StepStatus
from pgflowq.db.database import Database, Rows
from pgflowq.db.statements import statements
from pgflowq.definitions.graph import Kind
from pgflowq.errors import RunNotFound
from pgflowq.payloads.encoding import JsonText

SQL = statements(__file__)


@dataclass(frozen=True)
class RunSummary:
    run_id: str
    flow_name: str
    status: RunStatus
    workflow_name: str | None
    started_at: datetime
    finished_at: datetime | None
    duration: timedelta
    failed_step: str | None
    error: str | None


@dataclass(frozen=True)
class RunDetails:
    input: JsonText | None
    output: JsonText | None
    traceback: str | None
    priority: int
    idempotency_key: str | None
    not_before: datetime | None
    environment: str | None
    release_id: int | None
    pinned_commit: str | None
    parent_run_id: str | None


@dataclass(frozen=True)
class StepSummary:
    """`done` and `total` count a map's items. `error` is the last, even if a retry mended it."""

    step_name: str
    kind: Kind
    status: StepStatus
    queue_name: str | None
    done: int | None
    total: int | None
    duration: timedelta | None
    skip_reason: SkipReason | None
    error: str | None
    failed_attempts: int
    lacks_worker: bool


@dataclass(frozen=True)
class Outcome:
    run_id: str
    status: RunStatus
    output: JsonText | None
    failed_step: str | None
    error: str | None


def summaries(database: Database, run_ids: Sequence[str]) -> list[RunSummary]:
    """Those of the runs that exist, newest first."""
    return [RunSummary(*row) for row in database.fetch(SQL["runs"], [run_ids])]


def summary(database: Database, run_id: str) -> RunSummary:
    return RunSummary(*_one(database.fetch(SQL["runs"], [[run_id]]), run_id))


def details(database: Database, run_id: str) -> RunDetails:
    input, output, *rest = _one(database.fetch(SQL["details"], [run_id]), run_id)
    return RunDetails(_json(input), _json(output), *rest)


def steps(database: Database, run_id: str) -> list[StepSummary]:
    """It reads no payload and no task, so it can be asked many times a second."""
    return [StepSummary(*row) for row in database.fetch(SQL["steps"], [run_id])]


def step_outputs(database: Database, run_id: str) -> dict[str, JsonText | None]:
    return {name: _json(output) for name, output in database.fetch(SQL["outputs"], [run_id])}


def outcomes(database: Database, run_ids: Sequence[str]) -> list[Outcome]:
    """In the order of the ids."""
    rows = database.fetch(SQL["outcomes"], [run_ids])
    return [Outcome(run_id, status, _json(output), *rest) for run_id, status, output, *rest in rows]


def count_unfinished(database: Database, run_ids: Sequence[str]) -> int:
    return int(database.fetch(SQL["count_unfinished"], [run_ids])[0][0])


def _json(text: str | None) -> JsonText | None:
    return None if text is None else JsonText(text)


def _one(rows: Rows, run_id: str) -> tuple[Any, ...]:
    if not rows:
        raise RunNotFound(f"Run {run_id} has been pruned.")
    return rows[0]
