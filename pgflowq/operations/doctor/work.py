"""Checks of the work itself: what waits, what nobody can run, and what has stalled."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from shlex import quote
from typing import NamedTuple

from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.operations.doctor.finding import Finding, ok, or_else, problem, warning
from pgflowq.operations.queues import QueueFigures, list_queues
from pgflowq.operations.wording import counted
from pgflowq.operations.workers import served_queues

SQL = statements(__file__)

# Workers take over an expired lease and end an overdue wait within a few seconds.
_PATIENCE = timedelta(seconds=15)
_LONG_WAIT_SECONDS = 300
_SLOW_AFTER = timedelta(hours=1)


class QueueFinding(NamedTuple):
    """A finding that is about one queue."""

    queue: str
    state: str | None
    """What holds the queue's work up, in a word or two, if anything does."""
    finding: Finding


def findings_by_queue(database: Database, figures: list[QueueFigures]) -> list[QueueFinding]:
    """All that the checks of this module say of single queues, for the dashboard to show."""
    return [*_queues(database, figures), *_unserved(database), *_stalled_tasks(database)]


def queues(database: Database) -> Iterator[Finding]:
    figures = list_queues(database)
    found = list(_queues(database, figures))
    all_clear = f"{counted(len(figures), 'queue')}, and none is held up."
    if idle := [each.queue for each in found if each.finding.level == "ok"]:
        all_clear += f" Empty, with no worker: {', '.join(idle)}."
    return or_else((each.finding for each in found if each.finding.level != "ok"), all_clear)


def _queues(database: Database, figures: list[QueueFigures]) -> Iterator[QueueFinding]:
    served = served_queues(database)
    for queue in figures:
        for state, finding in _queue(queue, queue.name in served):
            yield QueueFinding(queue.name, state, finding)


def _queue(queue: QueueFigures, has_worker: bool) -> Iterator[tuple[str | None, Finding]]:
    name, argument = f'Queue "{queue.name}"', quote(queue.name)
    held = queue.depth + queue.delayed
    waited = timedelta(seconds=int(queue.oldest_age or 0))
    if queue.paused:
        message = f"{name} is paused, and holds {counted(held, 'message')}."
        yield "paused", warning(message, f"Run `pgflowq queues resume {argument}`.")
    elif queue.face == "flows" and not has_worker and not held:
        yield "no worker", ok(f"{name} has no worker, and is empty.")
    elif queue.face == "flows" and not has_worker:
        report = problem if queue.depth else warning
        message = f"{name} has no worker, and holds {counted(held, 'message')}."
        yield "no worker", report(message, f"Start `pgflowq worker -Q {argument}`.")
    elif queue.face == "celery" and not queue.running and waited > _PATIENCE:
        message = (
            f"{name} seems to have no worker: nothing runs, and a message has waited {waited}."
        )
        yield "no worker", problem(message, f"Start `celery worker -Q {argument}`.")
    elif waited.total_seconds() > _LONG_WAIT_SECONDS:
        message = (
            f"{name} is behind by {counted(queue.depth, 'message')}, the oldest {waited} late."
        )
        fix = "Add workers, or raise their concurrency or the limit that its steps name."
        yield "behind", warning(message, fix)
    if queue.set_aside:
        message = f"{name} has {counted(queue.set_aside, 'message')} set aside."
        fix = f"Read why with `pgflowq queues set-aside {argument}`, then replay or discard."
        yield None, warning(message, fix)


def unserved_tasks(database: Database) -> Iterator[Finding]:
    findings = (each.finding for each in _unserved(database))
    return or_else(findings, "No task waits for code that its queue's workers lack.")


def _unserved(database: Database) -> Iterator[QueueFinding]:
    for row in database.fetch(SQL["unserved"]):
        queue, flow, step, version, commit, has_worker, count, is_due, release = row
        tasks = f"{counted(count, 'task')} of {flow}.{step}"
        report = problem if is_due else warning
        if commit:
            start = f"`pgflowq worker --release {release}`" if release else "a worker"
            finding = report(
                f'No worker of "{queue}" runs commit {commit}, which is pinned by {tasks}.',
                f"Start {start} on that commit, or cancel the runs.",
            )
        elif has_worker:
            finding = report(
                f'No worker of "{queue}" can run {tasks} (version {version}).',
                "Start a worker whose code has that step, with parameters that fit that version, "
                f"or cancel the runs: `pgflowq runs --flow {flow} --status started` lists them.",
            )
        else:
            continue  # A queue with no worker has been reported as a whole.
        yield QueueFinding(queue, "no suitable worker", finding)


def stalls(database: Database) -> Iterator[Finding]:
    return or_else(_stalls(database), "No task has stalled.")


def _stalled_tasks(database: Database) -> Iterator[QueueFinding]:
    for kind, queue, count, run_id in database.fetch(SQL["stalled"], [_PATIENCE, _SLOW_AFTER]):
        tasks = f'{counted(count, "task")} of queue "{queue}"'
        start = f"Start a worker with `-Q {quote(queue)}`"
        if kind == "dropped":
            finding = problem(
                f'The PGMQ table of queue "{queue}" has been dropped.',
                f"{start}: it makes the table again, and resends the tasks of unfinished runs.",
            )
        elif kind == "expired":
            finding = problem(
                f"A lost worker still holds {tasks}.", f"{start}: it takes over expired leases."
            )
        elif kind == "unsent":
            finding = problem(
                f"The message is missing for {tasks}, as in run {run_id}.",
                f"{start}: workers look for missing messages all the time, and resend them.",
            )
        else:
            finding = warning(
                f"After over an hour, a handler still runs for {tasks}, as in run {run_id}.",
                f"If it hangs, run `pgflowq cancel {run_id}` and then `pgflowq retry {run_id}`. "
                "Give the step a timeout.",
            )
        yield QueueFinding(queue, "stalled" if finding.level == "problem" else None, finding)


def _stalls(database: Database) -> Iterator[Finding]:
    yield from (each.finding for each in _stalled_tasks(database))
    for hostname, pid, seconds, unable_to in database.fetch(SQL["stuck_workers"], [_PATIENCE]):
        yield problem(
            f"For {timedelta(seconds=seconds)}, worker {hostname}:{pid} has been unable to "
            f"{unable_to.rstrip('.')}.",
            "Remove that cause: end the open transaction, or raise the limit that it names. "
            "The worker keeps its results and goes on trying, so do not restart it.",
        )
    for count, run_id in database.fetch(SQL["overdue_waits"], [_PATIENCE]):
        yield problem(
            f"The timeout has passed unnoticed for {counted(count, 'waiting step')}, "
            f"as in run {run_id}.",
            "Start any worker: workers end overdue waits.",
        )
