"""`pgflowq runs`, `show`, `cancel`, `retry` and `signal`."""

from __future__ import annotations

import sys
from typing import Any, Unpack

import click
from rich.text import Text

from pgflowq.cli import bulk, checkpoints, progress
from pgflowq.cli.completion import run_ids
from pgflowq.cli.exits import Failure
from pgflowq.cli.options import json_option, with_database_app, yes_option
from pgflowq.cli.output import (
    console,
    inert,
    print_fields,
    print_json,
    print_table,
    say,
    status,
)
from pgflowq.cli.run_filters import with_run_filter
from pgflowq.client import read_model, search
from pgflowq.client.bulk import BulkAction
from pgflowq.client.client import Client
from pgflowq.client.retrying import RetryOptions
from pgflowq.client.run import Run
from pgflowq.client.search import RunFilter
from pgflowq.db.database import Database
from pgflowq.operations.checkpoints import CheckpointReader
from pgflowq.operations.wording import shorten
from pgflowq.payloads.encoding import JsonText
from pgflowq.payloads.files import read_document
from pgflowq.releases import releases

_PREVIEW = 400
_ERROR_PREVIEW = 60
_LARGEST_INTEGER = 2**31 - 1

wait_option = click.option(
    "-w", "--wait", is_flag=True, help="Show progress until the run ends, then print its output."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Wait, but no longer than this. The run goes on.",
)
_run_argument = click.argument("run_id", metavar="RUN", shell_complete=run_ids)


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=20, show_default=True, help="How many."
)
@click.option("--count", is_flag=True, help="Print only how many runs match.")
@json_option
@with_database_app
@with_run_filter
def runs(client: Client, chosen: RunFilter, limit: int, count: bool, as_json: bool) -> None:
    """List runs, newest first.

    A run must meet every filter that is given. A time without a zone is local.
    """
    if count:
        say(search.count(client.database, chosen))
        return
    listed = read_model.list_runs(client.database, chosen, limit)
    if as_json:
        print_json(listed)
        return
    columns: dict[str, list[object]] = {
        "Run": [run.run_id for run in listed],
        "Flow": [run.flow_name for run in listed],
        "Workflow": [run.workflow_name for run in listed],
        "Status": [status(run.status) for run in listed],
        "Started": [run.started_at for run in listed],
        "Took": [run.duration for run in listed],
        "Failed at": [run.failed_step for run in listed],
        "Error": [run.error and shorten(run.error, _ERROR_PREVIEW) for run in listed],
    }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    print_table(list(filled), zip(*filled.values(), strict=True), empty="No run matches.")


@click.command()
@_run_argument
@click.option("--follow", is_flag=True, help="First show progress until the run ends.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, _LARGEST_INTEGER),
    metavar="COUNT",
    default=10,
    show_default=True,
    help="How many checkpoints of a step, child runs of a checkpoint, waits and emitted items.",
)
@click.option(
    "--item",
    type=click.IntRange(0, _LARGEST_INTEGER),
    metavar="INDEX",
    help="Of a map, show this item's checkpoints.",
)
@json_option
@with_database_app
def show(
    client: Client, run_id: str, follow: bool, limit: int, item: int | None, as_json: bool
) -> None:
    """Show a run: its labels, steps, input and output, and why it waits or failed.

    It also lists what its handlers wait for, their latest checkpoints with their child runs, and
    the end of its stream. Of a map, it has the checkpoints of one item: the first that waits, that
    has failed, or that has any.

    Long payloads are shortened. --json has every payload in full.
    """
    database, run = client.database, client.get_run(run_id)
    if follow:
        progress.follow(database, run, keep=False)
    details = read_model.details(database, run.id)
    release_id = releases.release_of_run(database, run.id)
    steps = read_model.step_summaries(database, run.id)
    why_waiting = run.why_waiting()
    reader = CheckpointReader(database.fetch, run.id, in_full=as_json)
    latest = checkpoints.read_latest(reader, limit, limit, item)
    if as_json:
        outputs = read_model.step_outputs(database, run.id)
        by_name = {s.step_name: vars(s) | {"output": outputs.get(s.step_name)} for s in steps}
        more = {"why_waiting": why_waiting, "steps": by_name} | latest.as_json()
        print_json(vars(details) | {"release_id": release_id} | more)
        return
    print_fields(
        {
            "Run": run.id,
            "Flow": details.flow_name,
            "Status": status(details.status),
            "Reason": details.error if details.status == "cancelled" else None,
            "Waiting": why_waiting,
            "Labels": details.labels and [f"{k}={v}" for k, v in sorted(details.labels.items())],
            "Started": details.started_at,
            "Held until": details.not_before,
            "Took": details.finished_at and details.duration,
            "Workflow": details.workflow_name,
            "Environment": details.environment,
            "Release": release_id,
            "Pinned to": details.pinned_commit,
            "Parent": details.parent_run_id,
            "Checkpoint": details.parent_checkpoint,
            "Priority": details.priority or None,
            "Key": details.idempotency_key,
            "Input": details.input and shorten(details.input.text, _PREVIEW),
            "Output": details.output and shorten(details.output.text, _PREVIEW),
        }
    )
    say()
    console().print(progress.step_table(steps, console().width))
    if lines := list(latest.lines()):
        say(Text("\n").join(lines))
    if warning := releases.no_worker_warning(database, run.id):
        say()
        say(warning)
    if details.status == "failed":
        click.echo(inert(f"\n{_failure(details)}", multiline=True))


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1, shell_complete=run_ids)
@yes_option
@json_option
@with_database_app
@with_run_filter
def cancel(
    client: Client, ids: tuple[str, ...], chosen: RunFilter, yes: bool, as_json: bool
) -> None:
    """Cancel runs, and stop their handlers.

    Give their ids, or filters to cancel all that match. With filters it shows the count and asks
    first. It then works in batches, and can be interrupted and run again.
    """
    if _is_bulk(bool(ids), chosen):
        bulk.take(BulkAction(client.database, "cancel", chosen), yes, as_json)
        return
    given = [client.get_run(run_id) for run_id in ids]
    states = {run.id: "cancelled" if run.cancel() else run.status() for run in given}
    if as_json:
        print_json([{"run_id": run_id, "status": state} for run_id, state in states.items()])
    else:
        for run_id, state in states.items():
            say(run_id, "  ", status(state))
    if too_late := [run_id for run_id, state in states.items() if state != "cancelled"]:
        raise Failure(f"Not cancelled, having already ended: {', '.join(too_late)}.")


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False, shell_complete=run_ids)
@click.option("--force", is_flag=True, help="Even if its failure handler has run.")
@click.option(
    "--ask-again", is_flag=True, help="Wait for a new signal if the failed step was given one."
)
@click.option("--latest", is_flag=True, help="With the deployed options, such as a new timeout.")
@click.option(
    "--skipped", is_flag=True, help="Also what was skipped for failing, even if the run completed."
)
@wait_option
@timeout_option
@yes_option
@json_option
@with_database_app
@with_run_filter
def retry(
    client: Client,
    run_id: str | None,
    chosen: RunFilter,
    wait: bool,
    timeout: float | None,
    yes: bool,
    as_json: bool,
    **options: Unpack[RetryOptions],
) -> None:
    """Resume failed or cancelled runs where they stopped.

    Completed and skipped steps, and a map's completed items, are kept. The rest get fresh attempts.

    Give a run's id, or filters to retry all that match. With filters it shows the count and asks
    first. It then works in batches, and can be interrupted and run again. It leaves cancelled runs
    unless you give --status cancelled.
    """
    if _is_bulk(run_id is not None, chosen):
        if wait or timeout is not None:
            raise click.UsageError("--wait and --timeout follow one run, so they need its id.")
        bulk.take(BulkAction(client.database, "retry", chosen, options), yes, as_json)
        return
    run = client.get_run(run_id or "")
    run.retry(**options)
    if wait or timeout is not None:
        wait_and_print(client.database, run, timeout, as_json)
    elif as_json:
        print_json({"run_id": run.id, "status": "started"})
    else:
        say(run.id, "  ", status("started"))


@click.command()
@_run_argument
@click.argument("name")
@click.argument("payload", metavar="[JSON]", required=False)
@json_option
@with_database_app
def signal(client: Client, run_id: str, name: str, payload: str | None, as_json: bool) -> None:
    """Send a run the signal that it waits for.

    NAME is that of a step that waits, or the one that a handler gives to ctx.wait_for.
    The payload is null unless it is given. In place of JSON, - reads standard input.
    """
    run = client.get_run(run_id)
    longest = client.database.payload_limits.max_payload_bytes
    accepted = run.signal(name, given_json(payload, "null", longest))
    if as_json:
        print_json({"run_id": run.id, "accepted": accepted})
    if not accepted:
        raise Failure(f'"{name}" already has a signal or has ended, so this one changed nothing.')
    if not as_json:
        say(f'Sent "{name}" to run {run.id}.')


def given_json(argument: str | None, default: str, longest: int) -> JsonText:
    if argument == "-":
        return read_document(sys.stdin.buffer, longest)
    return JsonText(default if argument is None else argument)


def wait_and_print(database: Database, run: Run[Any], timeout: float | None, as_json: bool) -> None:
    """Follow a run to its end and print its output, or fail as it did."""
    progress.follow(database, run, timeout)
    (outcome,) = read_model.outcomes(database, [run.id])
    if as_json:
        print_json(outcome)
    elif outcome.status == "completed":
        print_json(outcome.output)
    if outcome.status == "failed":
        why = _failure(read_model.details(database, run.id))
        raise Failure(f"{why}\n\nOnce that is mended: pgflowq retry {run.id}")
    if outcome.status != "completed":
        raise Failure(f"Run {run.id} was cancelled.")


def _is_bulk(has_ids: bool, chosen: RunFilter) -> bool:
    if has_ids and chosen != RunFilter():
        raise click.UsageError("Give a run's id or filters, not both.")
    if not has_ids and chosen.is_empty:
        raise click.UsageError("Give a run's id, or a filter such as --flow or --label.")
    return not has_ids


def _failure(details: read_model.RunDetails) -> str:
    return (
        f'Step "{details.failed_step}" failed: {details.error}\n{details.traceback or ""}'.rstrip()
    )
