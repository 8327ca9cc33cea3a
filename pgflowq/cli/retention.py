"""`pgflowq prune`."""

from __future__ import annotations

import click

from pgflowq.cli.options import json_option, with_database
from pgflowq.cli.output import console, print_json, say
from pgflowq.db.database import Database
from pgflowq.operations import retention
from pgflowq.operations.settings import parse_age
from pgflowq.operations.wording import counted


@click.command()
@click.option("--older-than", "written", metavar="AGE", required=True, help="Such as 30d or 12h.")
@click.option(
    "--ignore-flow-retention", is_flag=True, help="Also the runs that their flows keep for longer."
)
@click.option("--dry-run", is_flag=True, help="Only count the runs.")
@json_option
@with_database
def prune(
    database: Database, written: str, ignore_flow_retention: bool, dry_run: bool, as_json: bool
) -> None:
    """Delete finished runs and dead letters older than AGE.

    It leaves unfinished work, and the runs of a flow or task whose own retention has not run out.
    It goes in small batches, and can be interrupted. Workers do the same by themselves, by the
    `retention` setting.

    AGE counts from the end of a run. It needs a unit, as in 30d, 12h or "2 weeks". "m" is refused:
    write min or mon.
    """
    age = parse_age(database, written, "--older-than")
    with console(stderr=True).status("Looking for old runs") as status:

        def show(runs: int) -> None:
            status.update(f"{counted(runs, 'run')} so far")

        if dry_run:
            runs = retention.count_prunable_runs(database, age, show, ignore_flow_retention)
            counts = {"runs": runs}
            summary = f"Would delete {counted(runs, 'run')}."
        else:
            pruned = retention.prune(database, age, show, ignore_flow_retention)
            counts = pruned._asdict()
            summary = (
                f"Deleted {counted(pruned.runs, 'run')}, "
                f"{counted(pruned.dead_letters, 'dead letter')} "
                f"and {counted(pruned.workers, 'ended worker')}."
            )
    if as_json:
        print_json(counts)
    else:
        say(summary)
