"""`make chaos`. It exits with 1 if any check fails."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click

from pgflowq.db.url import URL_VARIABLE
from tests.faults.chaos import celery_audit, flows, ledger
from tests.faults.chaos.audit import Audit, unfinished
from tests.faults.chaos.faults import FAULTS
from tests.faults.chaos.fleet import CELERY, EMBEDDED, FLOWS, Fleet
from tests.faults.chaos.storm import Storm
from tests.support.servers import ReplicatedPair
from tests.support.waiting import eventually

_FINDINGS_SHOWN = 5
_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Fixes the order of the work and of the faults.")
@click.option("--tasks", type=_COUNT, default=100_000, help="Run at least so many.")
@click.option("--rounds", type=_COUNT, default=8, help="Each has every kind of fault once.")
@click.option("--flow-workers", type=_COUNT, default=3)
@click.option("--celery-workers", type=_COUNT, default=2, help="Those that are `celery worker`.")
@click.option(
    "--embedded-workers", type=_COUNT, default=2, help="`pgflowq worker` with the Celery app."
)
@click.option("--keep-logs", type=Path, metavar="DIRECTORY", help="Copy the logs here at the end.")
def main(flow_workers, celery_workers, embedded_workers, keep_logs, **size):
    """Run flows and Celery canvases under faults, and check that nothing was lost."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    began_at = time.monotonic()
    with ExitStack() as stack:
        workers = {FLOWS: flow_workers, CELERY: celery_workers, EMBEDDED: embedded_workers}
        servers, fleets = set_up(stack, workers, keep_logs)
        storm = Storm(servers, fleets, **size)
        storm.run()
        wind_down(servers, fleets)
        audit = Audit(servers, fleets, storm.clients)
        of_celery = celery_audit.checks(storm, audit.executions)
        checks = {name: list(findings) for name, findings in (audit.checks() | of_celery).items()}
    checks["clients met only clear errors, and no worker quit"] = storm.surprises
    checks["every kind of fault struck"] = [f.__name__ for f in FAULTS if not storm.strikes[f]]
    print(f"\nSeed {size['seed']}, {time.monotonic() - began_at:.0f} s\n")
    print_figures(storm, audit)
    print_checks(checks)
    sys.exit(any(checks.values()))


def set_up(stack, workers, keep_logs):
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgflowq-chaos-")))
    logging.basicConfig(filename=directory / "clients.log", format="%(asctime)s %(message)s")
    for name in [name for name in os.environ if name.startswith(("PG", "CELERY_"))]:
        if name != "PGFLOWQ_POSTGRES_BIN":
            del os.environ[name]
    servers = stack.enter_context(ReplicatedPair(fsync="on", max_wal_size="256MB"))
    if keep_logs:
        stack.callback(copy_logs, directory, servers, keep_logs)
    os.environ.update({URL_VARIABLE: servers.url, ledger.DIRECTORY_VARIABLE: str(directory)})
    stack.enter_context(closing(flows.app)).list_runs()
    fleets = [stack.enter_context(Fleet(kind)) for kind in workers]
    for fleet in fleets:
        for _ in range(workers[fleet.kind]):
            fleet.add_worker()
    for fleet in fleets:
        fleet.wait_until_ready()
    return servers, fleets


def wind_down(servers, fleets):
    """Wait for failure handlers and repeated deliveries, then stop the workers in good order."""
    with suppress(AssertionError):  # The audit says what is left.
        eventually(lambda: not unfinished(servers.primary.url()), timeout=30)
    for fleet in fleets:
        fleet.ask_to_stop()
    with suppress(AssertionError):
        eventually(lambda: not any(fleet.survivors() for fleet in fleets), timeout=30)


def copy_logs(directory, servers, target):
    target.mkdir(parents=True, exist_ok=True)
    for log in directory.glob("*.log"):
        shutil.copy(log, target)
    for cluster in (servers.primary, servers.standby):
        shutil.copy(cluster.log, target / f"postgresql-{cluster.port}.log")


def print_figures(storm, audit):
    tasks, returns, cut_short = set(), Counter(), Counter()
    for execution in audit.executions.values():
        tasks.add(execution.task)
        returns[execution.task] += execution.returned
        cut_short[execution.task] += execution.ended_at is None
    twice = [task for task in tasks if returns[task] > 1]
    resumed = [task for task in tasks if returns[task] == 1 and cut_short[task]]
    embedded = {each.task for each in audit.executions.values() if each.fleet == EMBEDDED}
    rows = {
        "acknowledged starts": storm.clients.acknowledged.values(),
        "tasks that ran": tasks,
        "  on pgflowq worker with the Celery app": embedded,
        "handlers that ran to their end twice": twice,
        "handlers cut short and run again": resumed,
    }
    print(f"{'':44}{'flows':>9}{'Celery':>9}")
    for label, names in rows.items():
        of_celery = sum(name.startswith("celery:") for name in names)
        print(f"{label:44}{len(names) - of_celery:>9,}{of_celery:>9,}")
    print()
    for flow, runs in sorted(audit.keyed_runs.items()):
        print(f"{'runs with keys: ' + flow.rpartition('.')[2]:44}{len(runs):>9,}")
    print()
    calls = sum(call.task in audit.checkpoints for call in audit.calls.values())
    print(f"{'checkpoints stored':44}{len(audit.checkpoints):>9,}")
    print(f"{'further calls of their functions':44}{calls - len(audit.checkpoints):>9,}")
    print(f"{'child runs':44}{len(audit.child_runs):>9,}")
    print(f"{'items in streams':44}{sum(map(len, audit.streams.values())):>9,}")
    print()
    for fault in FAULTS:
        print(f"{fault.__name__.replace('_', ' '):44}{storm.strikes[fault]:>9,}")
    for error, count in sorted(storm.clients.clear_errors.items()):
        print(f"{error:44}{count:>9,}")
    print()


def print_checks(checks):
    for name, findings in checks.items():
        print(f"FAILED  {name} ({len(findings):,})" if findings else f"ok      {name}")
        for finding in findings[:_FINDINGS_SHOWN]:
            print(f"          {finding}")


main()
