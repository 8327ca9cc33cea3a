"""Deletes what has been finished for long enough, in batches of a transaction each."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple, cast

from pgflowq.db.database import Database


class Pruned(NamedTuple):
    runs: int
    """This includes subflows and child runs."""
    dead_letters: int
    workers: int
    permits: int


class RetentionBatch(NamedTuple):
    deleted_runs: int
    goes_on: bool


def prune(
    database: Database,
    older_than: timedelta,
    on_progress: Callable[[int], object] = int,
    ignore_flow_retention: bool = False,
) -> Pruned:
    """Delete what ended over `older_than` ago, except runs that their flows keep for longer.

    `on_progress` is given the count of runs so far.
    """
    cutoff = _cutoff(database, older_than)
    runs = _prune_runs(database, cutoff, on_progress, ignore_flow_retention, dry_run=False)
    leftovers = [0, 0, 0]  # Dead letters, workers and permits.
    while any(batch := database.fetch("select * from pgflowq.prune_leftovers(%s)", [cutoff])[0]):
        leftovers = [total + count for total, count in zip(leftovers, batch, strict=True)]
    return Pruned(runs, *leftovers)


def count_prunable_runs(
    database: Database,
    older_than: timedelta,
    on_progress: Callable[[int], object] = int,
    ignore_flow_retention: bool = False,
) -> int:
    cutoff = _cutoff(database, older_than)
    return _prune_runs(database, cutoff, on_progress, ignore_flow_retention, dry_run=True)


def apply_retention(database: Database) -> RetentionBatch:
    """Delete one batch by the database's retention and the flows' own, unless none is due."""
    return RetentionBatch(*database.fetch_once("select * from pgflowq.apply_retention()")[0])


def _cutoff(database: Database, older_than: timedelta) -> datetime:
    statement = "select now() - make_interval(secs => %s)"
    return cast(datetime, database.fetch(statement, [older_than.total_seconds()])[0][0])


def _prune_runs(
    database: Database,
    cutoff: datetime,
    on_progress: Callable[[int], object],
    ignore_flow_retention: bool,
    dry_run: bool,
) -> int:
    statement = "select * from pgflowq.prune_runs(%s, %s::uuid, %s, honors_own_retention => not %s)"
    reached, total = None, 0
    while True:
        params = [cutoff, reached, dry_run, ignore_flow_retention]
        ((reached, deleted),) = database.fetch(statement, params)
        total += int(deleted)
        on_progress(total)
        if reached is None:
            return total
