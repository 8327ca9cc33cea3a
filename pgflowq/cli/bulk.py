"""`pgflowq cancel` and `retry` for all the runs that a filter matches."""

from __future__ import annotations

import time
from dataclasses import replace

import click

from pgflowq.cli.exits import Exit
from pgflowq.cli.options import confirm
from pgflowq.cli.output import print_json, remark, say
from pgflowq.client.bulk import BulkAction, BulkProgress
from pgflowq.client.bulk_wording import what_matches, what_was_done
from pgflowq.operations.wording import counted

_SECONDS_BETWEEN_LINES = 1.0


def take(action: BulkAction, yes: bool, as_json: bool) -> None:
    """Show what matches, ask, and act with a line of progress now and then."""
    survey = action.survey()
    remark(what_matches(survey))
    if survey.eligible:
        confirm(yes, f"{action.verb.capitalize()} {counted(survey.eligible, 'run')}?")
    else:  # Nothing is asked, so a run whose status changes meanwhile must not be acted on.
        action.progress = BulkProgress(skipped=survey.total - survey.nested, nested=survey.nested)
    action.remaining = replace(
        action.remaining, before=survey.before, unchanged_since=survey.taken_at
    )
    try:
        if survey.eligible:
            _follow(action, survey.total)
    except KeyboardInterrupt:
        remark("Interrupted, perhaps after one batch more. Run the same command to go on.")
        raise
    finally:
        if as_json:
            print_json(action.progress)
        else:
            for line in what_was_done(action.verb, action.progress):
                say(line)
    if action.progress.locked:
        raise click.exceptions.Exit(Exit.FAILED)


def _follow(action: BulkAction, total: int) -> None:
    said_at = time.monotonic()
    for progress in action.batches():
        if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
            remark(f"{progress.seen:,} of {max(total, progress.seen):,}")
            said_at = time.monotonic()
