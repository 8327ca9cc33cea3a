"""Results as Markdown tables, which read as well in a terminal as on a page."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.plan import CASES, SYSTEMS
from benchmarks.results import BYTES, Results, Series
from benchmarks.targets import TARGETS, Baseline, Target

_UNITS = {"second": "/s", "ms": " ms", "mb": " MB", "percent": "%", "us": "", "bytes": " B"}
_ASIDES = {
    "p99_ms": "p99",
    "peak_mb": "supervisor's peak",
    "server_percent": "server",
    "start_mb": "from",
    "without_per_second": "with no enqueue",
    "before_median_ms": "earlier",
    "before_server_us": "server's µs earlier",
    "before_size_mb": "earlier",
    "error_ms": "a search by error text",
    "groups_ms": "failures by error",
}
SUMMARY_HEADER = ["Median", "Range", "Worker µs", "Server µs"]
_TIMES = "\N{MULTIPLICATION SIGN}"


def tables(results: Results, only: Collection[str] = CASES) -> str:
    """What the benchmark prints: the targets of the given cases, and then all their figures."""
    parts = []
    for heading, targets in TARGETS.items():
        if rows := [_target_row(each, results) for each in targets if each.figure.case in only]:
            header = [heading, "Measured", "Baseline", "Ratio", "Must reach", "Aim"]
            parts.append(table(header, rows))
    rows = []
    for name, case in CASES.items():
        measured = [s for s in case.sizes if name in only and results.series(name, s)]
        for system in measured:
            title = case.title if system == measured[0] else ""
            cells = _series_cells(results.cases[name][system], case.metric)
            rows.append([title, SYSTEMS[system].title, *cells])
    header = ["Workload", "System", "Size", "Rounds", *SUMMARY_HEADER, "Client µs"]
    header += [*BYTES.values(), "Also"]
    return "\n\n".join([*parts, table(header, rows)])


def quantity(value: float | None, metric: str) -> str:
    return "" if value is None else _number(value) + _UNITS[metric.rpartition("_")[2]]


def ratio(value: float | None) -> str:
    return "" if value is None else _number(value) + _TIMES


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def _target_row(target: Target, results: Results) -> list[str]:
    def figure(which: Baseline | None) -> str:
        return quantity(which.median(results), which.metric) if which else ""

    def judged(bound: float | None) -> str:
        if bound is None:
            return ""
        unit = _TIMES if target.baseline else _UNITS[target.figure.metric.rpartition("_")[2]]
        return f"{'≤' if target.at_most else '≥'} {bound:g}{unit}: {target.verdict(bound, results)}"

    return [
        target.title,
        figure(target.figure),
        figure(target.baseline),
        ratio(target.value(results) if target.baseline else None),
        judged(target.must),
        judged(target.aim),
    ]


def _series_cells(series: Series, metric: str) -> list[str]:
    asides = [
        f"{label} {text}"
        for aside, label in _ASIDES.items()
        if (text := quantity(series.median(aside), aside))
    ]
    return [
        f"{series.size:,}" + ("" if series.scale == 1 else " (scaled)"),
        str(len(series.values(metric))),
        *summary_cells(series, metric),
        _cost(series, "client_us"),
        *byte_cells(series),
        series.failure[:80].replace("|", "\\|") if series.failure else ", ".join(asides),
    ]


def summary_cells(series: Series, metric: str) -> list[str]:
    """The median, the range, and a task's CPU time in the worker and in the server."""
    values = series.values(metric)
    return [
        "FAILED" if series.failure else quantity(series.median(metric), metric),
        f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else "",
        _cost(series, "worker_us"),
        _cost(series, "server_us"),
    ]


def byte_cells(series: Series) -> list[str]:
    return [quantity(series.median(metric), metric) for metric in BYTES]


def _cost(series: Series, metric: str) -> str:
    return quantity(series.median(metric) or None, metric)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    drawn = Table(*header, box=box.MARKDOWN)
    for row in rows:
        drawn.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=400, color_system=None, markup=False, emoji=False).print(drawn)
    return text.getvalue().strip()
