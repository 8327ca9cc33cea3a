"""The comparisons as one SVG: a panel of bars for each workload, the best system first."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from benchmarks.plan import CELERY, COMPARISONS, SYSTEMS
from benchmarks.report import quantity
from benchmarks.results import Results, Series

_WIDTH, _BARS_FROM, _BARS_WIDTH, _ROW = 760, 200, 460, 20
_STYLE = """
text { font: 12px sans-serif; fill: #1f2328 }
.title { font-weight: bold; font-size: 13px }
.name { text-anchor: end }
.ours { fill: #0b6bcb }
.peer { fill: #aeb6bf }
line { stroke: #1f2328 }
"""


def svg(results: Results) -> str:
    shapes: list[str] = []
    top = 8
    for name, case in (COMPARISONS | CELERY).items():
        medians = {
            system: median
            for system, series in results.cases.get(name, {}).items()
            if (median := series.median(case.metric)) is not None
        }
        if len(medians) < 2:
            continue
        is_rate = case.metric == "per_second"
        title = f"{case.title} ({'more' if is_rate else 'less'} is better)"
        shapes.append(f'<text class="title" x="12" y="{top + 16}">{escape(title)}</text>')
        top += _ROW + 6
        longest = max(max(results.cases[name][system].values(case.metric)) for system in medians)
        for system in sorted(medians, key=medians.__getitem__, reverse=is_rate):
            series = results.cases[name][system]
            shapes += _bar(system, series, case.metric, top, _BARS_WIDTH / longest)
            top += _ROW
        top += 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" '
            f'viewBox="0 0 {_WIDTH} {top}">',
            f"<style>{_STYLE}</style>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(system: str, series: Series, metric: str, top: int, scale: float) -> Iterator[str]:
    median, values = series.median(metric) or 0, series.values(metric)
    low, high = (_BARS_FROM + value * scale for value in (min(values), max(values)))
    kind = "ours" if system.endswith(("pgflowq", "ours")) else "peer"
    title = escape(SYSTEMS[system].title)
    yield f'<text class="name" x="{_BARS_FROM - 8}" y="{top + 12}">{title}</text>'
    yield (
        f'<rect class="{kind}" x="{_BARS_FROM}" y="{top}" '
        f'width="{median * scale:.1f}" height="16"/>'
    )
    yield f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{top + 8}" y2="{top + 8}"/>'
    yield f'<text x="{high + 6:.1f}" y="{top + 12}">{quantity(median, metric)}</text>'
