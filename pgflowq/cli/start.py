"""`pgflowq start`."""

from __future__ import annotations

import sys
from typing import BinaryIO, Unpack

import click

from pgflowq.cli import progress
from pgflowq.cli.completion import flow_names
from pgflowq.cli.exits import Failure
from pgflowq.cli.options import json_option, parse_labels, with_optional_app
from pgflowq.cli.output import print_json, remark
from pgflowq.cli.runs import given_json, timeout_option, wait_and_print, wait_option
from pgflowq.cli.selection import (
    dry_run_option,
    environment_option,
    print_plan,
    selection_options,
    use_environment,
)
from pgflowq.client import read_model
from pgflowq.client.client import Client
from pgflowq.client.named_flow import NamedFlow
from pgflowq.client.starting import StartOptions
from pgflowq.payloads.files import read_document, read_lines


@click.command()
@click.argument("flow", shell_complete=flow_names)
@click.argument("input", metavar="[JSON]", required=False)
@click.option(
    "-f", "--file", type=click.File("rb"), help="Read the input from a file, in UTF-8 or UTF-16."
)
@click.option(
    "--lines",
    type=click.File("rb"),
    help="Start a run for each line of a JSON Lines file, all or none.",
)
@wait_option
@timeout_option
@click.option("--priority", type=click.IntRange(-100, 100), help="Higher runs first.")
@click.option(
    "--delay",
    "start_delay",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Hold the first steps back.",
)
@click.option(
    "--expires",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Cancel the run unless a worker has begun it by then.",
)
@click.option("--idempotency-key", metavar="KEY", help="If a run has this key, use that run.")
@click.option(
    "--label",
    "labels",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_labels,
    help="Give the run a label. Repeat it for several.",
)
@selection_options
@environment_option
@dry_run_option
@json_option
@with_optional_app
def start(
    client: Client,
    flow: str,
    input: str | None,
    file: BinaryIO | None,
    lines: BinaryIO | None,
    wait: bool,
    timeout: float | None,
    environment: str | None,
    dry_run: bool,
    as_json: bool,
    **options: Unpack[StartOptions],
) -> None:
    """Start a flow or a task, and print the run's id.

    The input is {} unless it is given, and a task's is an object of its arguments. In place of JSON
    or a file name, - reads standard input. The text is stored as written, with no number rounded.

    With an app, the input is first checked against the steps' annotations. With none, this starts
    the version that the workers have registered.

    With --lines, blank lines are ignored. A bad line is named by its number, and then nothing
    starts. Adding --wait prints a line of JSON for each run, in order.
    """
    if sum(source is not None for source in (input, file, lines)) > 1:
        raise click.UsageError("Give only one of JSON, --file and --lines.")
    use_environment(client, environment)
    named_flow = NamedFlow(client, flow, options)
    if dry_run:
        print_plan(named_flow.graph, named_flow.selection, as_json)
        return
    longest = client.database.payload_limits.max_payload_bytes
    wait = wait or timeout is not None
    if lines:
        with progress.counting("Checking") as bar:
            inputs = named_flow.check_lines(bar.each(read_lines(lines, longest)))
        with progress.counting("Starting", len(inputs)) as bar:
            run_ids = named_flow.start(inputs, bar.advance)
        remark(f"Started {len(run_ids):,} {'run' if len(run_ids) == 1 else 'runs'} of {flow}.")
        if wait:
            _wait_and_print_many(client, run_ids, timeout)
            return
    else:
        if input is None and not file and not sys.stdin.isatty():
            remark("The input is {}. To read it from standard input, pass - after the flow.")
        document = read_document(file, longest) if file else given_json(input, "{}", longest)
        run_ids = named_flow.start([named_flow.check(document)])
        if wait:
            wait_and_print(client.database, client.get_run(run_ids[0]), timeout, as_json)
            return
    for run_id in run_ids:
        if as_json:
            print_json({"run_id": run_id}, one_line=True)
        else:
            click.echo(run_id)


def _wait_and_print_many(client: Client, run_ids: list[str], timeout: float | None) -> None:
    """Print a line of JSON for each run, even if the wait is cut short: it holds the ids."""
    database = client.database
    try:
        progress.follow_many(database, run_ids, timeout)
    finally:
        outcomes = read_model.outcomes(database, run_ids)
        for outcome in outcomes:
            print_json(outcome, one_line=True)
        if deleted := len(run_ids) - len(outcomes):
            remark(f"{deleted:,} runs have no line, since their retention has run out.")
    if unsuccessful := sum(outcome.status != "completed" for outcome in outcomes):
        raise Failure(f"{unsuccessful:,} of {len(run_ids):,} runs did not complete.")
