"""The tables that the manual and the README show. They give figures, and no targets."""

from __future__ import annotations

from benchmarks.plan import (
    CASES,
    CELERY,
    CHECKPOINTS,
    COMPARISONS,
    DRAIN_PEERS,
    GROWTH,
    KEYS,
    RESOURCES,
    SEARCH,
    SEARCH_PAGES,
    SEARCH_SCANS,
    STORAGE,
    SYSTEMS,
)
from benchmarks.report import SUMMARY_HEADER, byte_cells, quantity, ratio, summary_cells, table
from benchmarks.results import BYTES, Results
from benchmarks.targets import Figure

_OURS = {"pgflowq": "", "celery-pgflowq": ", with Celery"}
_CELERY_WORKERS = {"pgflowq worker": "celery-ours", "celery worker": "celery-pgflowq"}
_MACHINE = "{date}: {cores} cores ({processor}), {memory}, {system}, Python {python}"


def machine(results: Results) -> str:
    """Where the figures were measured, and which trials gave none."""
    versions = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    failures = [
        f"{case.title}: {SYSTEMS[system].title} failed ({series.failure})."
        for name, case in CASES.items()
        for system, series in results.cases.get(name, {}).items()
        if series.failure
    ]
    where = _MACHINE.format_map(results.machine)
    return "\n\n".join([f"Measured on {where}.\nVersions: {versions}.", *failures])


def speed(results: Results) -> str:
    rows = [
        [
            case.title + suffix,
            *summary_cells(series, case.metric),
            _text(Figure(name, "celery-redis"), results),
        ]
        for name, case in (COMPARISONS | GROWTH | KEYS | CHECKPOINTS | RESOURCES).items()
        for system, suffix in _OURS.items()
        if (series := results.series(name, system))
    ]
    return table(["Workload on pgflowq", *SUMMARY_HEADER, "Celery on Redis"], rows)


def celery(results: Results) -> str:
    systems = [name for name in SYSTEMS if any(results.series(case, name) for case in CELERY)]
    rows = [
        [case.title, *(_text(Figure(name, system), results) for system in systems)]
        for name, case in CELERY.items()
        if results.series(name, "celery-ours")
    ]
    return table(["Workload", *(SYSTEMS[system].title for system in systems)], rows)


def footprint(results: Results) -> str:
    rows = [
        [case.title, SYSTEMS[system].title, *cells]
        for name, case in (COMPARISONS | CELERY | STORAGE).items()
        for system in case.sizes
        # A second count of processes would repeat its system's row.
        if not system.endswith("-1")
        and (series := results.series(name, system))
        and any(cells := byte_cells(series))
    ]
    return table(["Workload", "System", *BYTES.values()], rows)


def application(results: Results) -> str:
    rows = [
        _change(CASES[name].title + suffix, without, Figure(name, system), results)
        for name in ("application-sql", "application-python")
        for system, suffix in _OURS.items()
        if (without := Figure(name, system, "without_per_second")).median(results)
    ]
    return table(["16 clients, 5 ms commits", "No enqueue", "With an enqueue", "Ratio"], rows)


def slow_commits(results: Results) -> str:
    header = ["20 ms commits", "Alone", "Beside eleven other workers"]
    return _earlier_and_later(results, "slow-commits", header, {"median_ms": "A ten-step chain"})


def snapshot(results: Results) -> str:
    titles = {"server_us": "Server µs", "median_ms": "Enqueue to handler"}
    return _earlier_and_later(results, "snapshot", ["A lone task", "Before", "After"], titles)


def steady(results: Results) -> str:
    header = ["500 tasks a second", "Minutes 5 and 6", "Minutes 9 and 10"]
    titles = {"size_mb": "Largest size of the database", "median_ms": "Enqueue to handler"}
    return _earlier_and_later(results, "steady", header, titles)


def search(results: Results) -> str:
    rows = []
    for metric, title in (SEARCH_PAGES | SEARCH_SCANS).items():
        few, many = (Figure(case, other_metric=metric) for case in SEARCH)
        if few.median(results):
            rows.append(_change(title, few, many, results))
    return table(["The dashboard", "100,000 runs", "A million runs", "Ratio"], rows)


def headlines(results: Results) -> str:
    """The README's table. Each row shows the best of the peers that it names."""

    def row(
        title: str, case: str, peers: list[str], metric: str | None = None, ours: str = "pgflowq"
    ) -> list[str]:
        figure = Figure(case, ours, metric)
        medians = {
            peer: median
            for peer in peers
            if (median := Figure(case, peer, metric).median(results)) is not None
        }
        if not medians:
            return [title, _text(figure, results), ""]
        best = (max if figure.metric == "per_second" else min)(medians, key=medians.__getitem__)
        beside = f"{quantity(medians[best], figure.metric)}, {SYSTEMS[best].title}"
        return [title, _text(figure, results), beside]

    rows = [
        row("Steps of many chains", "chains", ["celery-redis", "dbos"]),
        row("Items of one map", "map", ["celery-redis"]),
        row("Queued tasks", "drain", DRAIN_PEERS),
        *(
            row(
                f"Celery tasks {acks} `acks_late`, on `{worker}`", case, ["celery-redis"], ours=ours
            )
            for acks, case in [("with", "celery-drain-late"), ("without", "celery-drain")]
            for worker, ours in _CELERY_WORKERS.items()
        ),
        row("CPU µs for a task, at 20 a second", "rate-20", ["pgqueuer", "celery-redis"]),
        row("From `delay()` to the handler", "latency", ["celery-redis"]),
        row("Stored for a finished task", "drain", ["pgqueuer", "awa"], "stored_bytes"),
        row("WAL for a task", "drain", ["pgqueuer", "awa"], "wal_bytes"),
    ]
    return table(["", "pgflowq", "Peer"], [cells for cells in rows if cells[1]])


def _earlier_and_later(
    results: Results, case: str, header: list[str], titles: dict[str, str]
) -> str:
    rows = [
        _change(title, earlier, Figure(case, other_metric=metric), results)
        for metric, title in titles.items()
        if (earlier := Figure(case, other_metric=f"before_{metric}")).median(results)
    ]
    return table([*header, "Ratio"], rows)


def _change(title: str, old: Figure, new: Figure, results: Results) -> list[str]:
    before, after = old.median(results), new.median(results)
    change = after / before if before and after else None
    return [title, _text(old, results), _text(new, results), ratio(change)]


def _text(figure: Figure, results: Results) -> str:
    return quantity(figure.median(results), figure.metric)
