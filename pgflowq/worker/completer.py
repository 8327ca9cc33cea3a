"""Records results: at once when idle, and in a batch whatever gathers during a write."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

import psycopg

from pgflowq.db.statements import statements
from pgflowq.errors import DatabaseUnavailable, PayloadError, PgflowqError
from pgflowq.worker.backlog import Backlog, Batch
from pgflowq.worker.claimer import Claimer
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.process.protocol import Result
from pgflowq.worker.service import DedicatedConnection

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.worker")

_QUIET_BATCH = 2
_WORTHWHILE_BATCH = 100
_GATHER_SECONDS = 0.01
_SLOW_WRITE_SECONDS = 0.75
_POLL_SECONDS = 0.2
_TRIES_BEFORE_FAILING = 3
_LONGEST_RETRY_SECONDS = 30.0
_LOGGED_ONE_BY_ONE = 10
# Bad data, past one of PostgreSQL's limits, an allocation that is too large.
_DATA_SQLSTATES = ("22", "54", "XX000")
# A lock, a deadlock, a full or failing disk, a dropped table: no fault of the result's.
_PASSING_SQLSTATES = ("55P03", "40", "53100", "58", "42")


class Completer:
    """Keeps a result, through any outage, until the database has it.

    One that cannot be stored now holds back no other, and one that never can fails its task.
    """

    def __init__(
        self,
        line: DedicatedConnection,
        spare_line: DedicatedConnection,
        claimer: Claimer,
        on_recorded: Callable[[list[InFlightTask]], None],
    ) -> None:
        self.backlog = Backlog()
        self._is_crowded = False
        self._writing_since = math.inf
        self._line = line
        self._spare_line = spare_line
        self._claimer = claimer
        self._on_recorded = on_recorded

    def add(self, finished: list[InFlightTask], still_held: int = 0) -> None:
        self.backlog.add(finished)
        self._is_crowded = still_held > _WORTHWHILE_BATCH

    async def report(self) -> None:
        await self.backlog.wait_for_batch()
        if self._is_crowded and len(self.backlog) < _WORTHWHILE_BATCH:
            # More results are close behind, and back-to-back small writes would take a whole core.
            await asyncio.sleep(_GATHER_SECONDS)
        if not (batch := self.backlog.take()):
            return
        self._writing_since = time.monotonic()
        try:
            if len(batch) > _QUIET_BATCH or not await self._settle_with_claim(batch):
                await self._settle(self._line, batch)
        finally:
            self._writing_since = math.inf

    async def report_past_slow_write(self) -> None:
        """While one write takes long, as when it starts a wide map, record on a spare line."""
        is_slow = time.monotonic() - self._writing_since > _SLOW_WRITE_SECONDS
        if is_slow and self.backlog.has_batch:
            await self._settle(self._spare_line, self.backlog.take())
            return
        if not is_slow:
            self._spare_line.hang_up()
        await asyncio.sleep(_POLL_SECONDS)

    async def watch_locks(self) -> None:
        """Take up the results of runs that are no longer locked."""
        await asyncio.sleep(_POLL_SECONDS)
        if run_ids := self.backlog.locked_runs:
            still_locked = await _locked_runs(self._line, run_ids)
            for run_id in set(run_ids) - still_locked:
                self.backlog.unlock(run_id)

    async def _settle_with_claim(self, batch: Batch) -> bool:
        """Take the claimer's short cut if it applies. The long way deals with any error."""
        if all(self._suits_short_cut(assignment) for assignment in batch):
            with suppress(PgflowqError):
                if await self._claimer.settle_and_claim(batch, _reports(batch)):
                    self._forget(batch)
                    _log(batch, {})
                    return True
        return False

    def _suits_short_cut(self, assignment: InFlightTask) -> bool:
        """Nothing else is claimed during the short cut, so it is only for what will be quick."""
        return (
            assignment.result.outcome == "completed"
            and assignment.step.spec["kind"] != "map"
            and self.backlog.is_light(assignment)
        )

    async def _settle(self, line: DedicatedConnection, batch: Batch) -> None:
        try:
            await self._write(line, batch)
        except DatabaseUnavailable as error:
            self.backlog.retry(batch, _cause(error))
            raise
        except PgflowqError as error:
            if not (rest := await self._leave_out_locked(line, batch)):
                return
            if len(batch) > 1:
                self.backlog.retry(rest, _cause(error))
            else:
                await self._retry_or_fail(line, batch[0], error)

    async def _write(self, line: DedicatedConnection, batch: Batch) -> None:
        rows = await line.fetch(SQL["settle"], [_reports(batch)])
        self._forget(batch)
        _log(batch, {token: (status, retry_in) for token, status, retry_in in rows})

    async def _leave_out_locked(self, line: DedicatedConnection, batch: Batch) -> Batch:
        """Have the results of locked runs wait for their locks, and return the others."""
        locked: set[str] = set()
        with suppress(PgflowqError):
            locked = await _locked_runs(line, [assignment.job.run_id for assignment in batch])
        for run_id in locked:
            logger.info("results wait for a transaction to unlock a run", extra={"run_id": run_id})
        for assignment in batch:
            if assignment.job.run_id in locked:
                self.backlog.wait_for_lock(assignment)
        return [assignment for assignment in batch if assignment.job.run_id not in locked]

    async def _retry_or_fail(
        self, line: DedicatedConnection, culprit: InFlightTask, error: PgflowqError
    ) -> None:
        cause = _cause(error)
        tries = self.backlog.count_failure(culprit, cause)
        is_hopeless = _is_about_data(error) or (
            tries >= _TRIES_BEFORE_FAILING and not _may_pass(error)
        )
        if is_hopeless and await self._fail(line, culprit, cause):
            return
        delay = min(2 ** min(tries, 10) / 4, _LONGEST_RETRY_SECONDS)
        message = "could not record %s, trying again in %.1f s: %s"
        fields = {"run_id": culprit.job.run_id}
        logger.warning(message, culprit.step.label, delay, cause, extra=fields)
        self.backlog.retry([culprit], cause, delay)

    async def _fail(self, line: DedicatedConnection, culprit: InFlightTask, cause: str) -> bool:
        """Record a failure in place of a result, and return whether the task is dealt with.

        If the failure cannot be stored either, the result was not to blame, and is kept.
        """
        result = culprit.result
        refusal = f"PostgreSQL refused to record its result: {cause}"
        culprit.result = Result(culprit.job.token, "fatal", error=refusal)
        try:
            await self._write(line, [culprit])
        except PgflowqError as error:
            if not _is_about_data(error):
                culprit.result = result
                return False
            logger.error("giving up on recording %s: %s", culprit.step.label, cause)
            self._forget([culprit])
        return True

    def _forget(self, batch: Batch) -> None:
        self.backlog.remove(batch)
        self._on_recorded(batch)


async def _locked_runs(line: DedicatedConnection, run_ids: list[str]) -> set[str]:
    return {run_id for (run_id,) in await line.fetch(SQL["locked_runs"], [run_ids])}


def _sqlstate(error: PgflowqError) -> str:
    return getattr(error, "sqlstate", None) or ""


def _is_about_data(error: PgflowqError) -> bool:
    is_bad_value = isinstance(error, PayloadError | psycopg.DataError)
    return is_bad_value or _sqlstate(error).startswith(_DATA_SQLSTATES)


def _may_pass(error: PgflowqError) -> bool:
    """Whether the cause lies outside the result, so that it can be stored once that is gone."""
    return not _sqlstate(error) or _sqlstate(error).startswith(_PASSING_SQLSTATES)


def _cause(error: PgflowqError) -> str:
    """PostgreSQL's own words where there are any, in a form that can always be stored."""
    words = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return ascii((words or str(error)).partition("\n")[0][:300])


def _reports(batch: list[InFlightTask]) -> str:
    return (b"[%b]" % b",".join(map(as_report, batch))).decode()


def as_report(assignment: InFlightTask) -> bytes:
    """A `pgflowq.report` as JSON. An output is JSON already, and is not parsed again here."""
    job, result = assignment.job, assignment.result
    if result.output is not None:
        details = b'"outcome":"completed","output":' + result.output
    else:
        fields = {"outcome": result.outcome, "error": result.error, "delay": result.delay}
        details = json.dumps(fields | {"traceback": result.traceback})[1:-1].encode()
    slot = b',"held_slot":true' if assignment.step.spec["limit"] else b""
    identity = job.run_id.encode(), job.step_id, job.task_index, job.token
    return b'{"run_id":"%b","step_id":%d,"task_index":%d,"token":%d,%b%b}' % (
        *identity,
        details,
        slot,
    )


def _log(batch: list[InFlightTask], setbacks: dict[int, tuple[str, float]]) -> None:
    is_brief = len(batch) > _LOGGED_ONE_BY_ONE and not logger.isEnabledFor(logging.DEBUG)
    if is_brief:
        if completed := sum(assignment.result.output is not None for assignment in batch):
            logger.info("%d tasks completed", completed)
        batch = [assignment for assignment in batch if assignment.result.output is None]
    for assignment in batch:
        job, result, spec = assignment.job, assignment.result, assignment.step.spec
        task = assignment.step.label + (f"[{job.task_index}]" if spec["kind"] == "map" else "")
        tries = f"attempt {job.attempt}/{spec['max_attempts']}"
        fields: dict[str, object] = {"run_id": job.run_id}
        status, retry_in = setbacks.get(job.token, (None, 0.0))
        if result.outcome == "completed":
            logger.info("%s completed in %.3f s", task, result.seconds, extra=fields)
        elif status == "failed":
            fields["traceback"] = result.traceback
            logger.error("%s failed for good (%s): %s", task, tries, result.error, extra=fields)
        elif status == "queued" and result.outcome == "failed":
            fields |= {"attempt": job.attempt, "retry_in": round(retry_in, 3)}
            message = "%s failed (%s), retrying in %.1f s: %s"
            logger.warning(message, task, tries, retry_in, result.error, extra=fields)
        elif status == "queued" and result.outcome == "snoozed":
            logger.info("%s snoozed for %.1f s", task, retry_in, extra=fields)
        elif status == "queued" and result.outcome == "declined":
            message = "%s has the arguments of another release, and waits for its worker"
            logger.warning(message, task, extra=fields)
        elif assignment.stop_reason and assignment.began_at:
            logger.info("%s was stopped: %s", task, assignment.why_stopped(), extra=fields)
