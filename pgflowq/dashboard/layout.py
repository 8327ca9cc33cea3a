"""Where a graph's steps and edges are drawn: in columns, from left to right."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from statistics import fmean
from typing import NamedTuple

NODE_WIDTH = 172
NODE_HEIGHT = 54

_COLUMN_GAP = 64
_MARGIN = 24
_NODE_SPACE = NODE_HEIGHT + 16
_WAYPOINT_SPACE = 14
_SWEEPS = 4
# A thousand steps can have half a million edges, each across hundreds of columns.
_MOST_EDGES = 2000
_MOST_WAYPOINTS = 2000

Dependencies = tuple[tuple[int, ...] | None, ...]
"""For each step, the positions of the earlier steps that it follows. A failure step has None."""


class Edge(NamedTuple):
    source: int
    target: int
    path: str


class Layout(NamedTuple):
    width: int
    height: int
    corners: list[tuple[int, int]]
    edges: list[Edge]
    omitted_edges: int


@dataclass(eq=False)
class _Cell:
    """A place in a column, taken by a step or by an edge that passes through."""

    column: int
    height: int
    y: float = 0
    before: list[_Cell] = field(default_factory=list)
    after: list[_Cell] = field(default_factory=list)

    @property
    def x(self) -> int:
        return _MARGIN + self.column * (NODE_WIDTH + _COLUMN_GAP)

    def level_with(self, others: list[_Cell]) -> float:
        return fmean(other.y for other in others) if others else self.y


@lru_cache(maxsize=64)
def lay_out(dependencies: Dependencies) -> Layout:
    """Put each step in the column after its dependencies, ordered so that few edges cross."""
    nodes = [_Cell(column, _NODE_SPACE) for column in _columns(dependencies)]
    links = [(source, target) for target, each in enumerate(dependencies) for source in each or ()]
    links.sort(key=lambda link: nodes[link[1]].column - nodes[link[0]].column)
    routes = _routes(nodes, links[:_MOST_EDGES])
    cells = list(dict.fromkeys(chain(nodes, *routes)))
    _arrange(cells)

    top = min(cell.y - cell.height / 2 for cell in cells)
    for cell in cells:
        cell.y = round(cell.y - top + _MARGIN)
    return Layout(
        width=max(node.x for node in nodes) + NODE_WIDTH + _MARGIN,
        height=round(max(cell.y + cell.height / 2 for cell in cells)) + _MARGIN,
        corners=[(node.x, round(node.y - NODE_HEIGHT / 2)) for node in nodes],
        edges=[Edge(*link, _path(route)) for link, route in zip(links, routes, strict=False)],
        omitted_edges=len(links) - len(routes),
    )


def _columns(dependencies: Dependencies) -> list[int]:
    columns: list[int] = []
    for each in dependencies:
        if each is None:
            columns.append(max(columns, default=0))
        else:
            columns.append(max((columns[source] + 1 for source in each), default=0))
    return columns


def _routes(nodes: list[_Cell], links: list[tuple[int, int]]) -> list[list[_Cell]]:
    """The cells that each edge passes. Edges from one step share them, and so run as one line."""
    waypoints: dict[tuple[int, int], _Cell] = {}
    routes = []
    for source, target in links:
        passed = range(nodes[source].column + 1, nodes[target].column)
        if len(waypoints) + len(passed) > _MOST_WAYPOINTS:
            passed = range(0)
        between = [waypoints.setdefault((source, c), _Cell(c, _WAYPOINT_SPACE)) for c in passed]
        routes.append([nodes[source], *between, nodes[target]])
    for left, right in dict.fromkeys(pair for route in routes for pair in pairwise(route)):
        left.after.append(right)
        right.before.append(left)
    return routes


def _arrange(cells: list[_Cell]) -> None:
    by_column = defaultdict(list)
    for cell in cells:
        by_column[cell.column].append(cell)
    columns = [by_column[column] for column in sorted(by_column)]
    # First the order, which decides how many edges cross. The columns stay closed up meanwhile.
    for is_forward in [True, False] * _SWEEPS + [True]:
        for column in columns if is_forward else reversed(columns):
            column.sort(key=lambda cell: cell.level_with(cell.before if is_forward else cell.after))
            for cell in column:
                cell.y = 0
            _spread(column)
    # Then the heights, which straighten the edges.
    for column in [*reversed(columns), *columns] * _SWEEPS:
        for cell in column:
            cell.y = cell.level_with(cell.before + cell.after)
        _spread(column)


def _spread(column: list[_Cell]) -> None:
    """Move cells apart until none overlap, each as little as can be (pool adjacent violators)."""
    gaps = ((above.height + below.height) / 2 for above, below in pairwise(column))
    offsets = list(accumulate(gaps, initial=0.0))
    blocks: list[tuple[float, int]] = []
    for cell, offset in zip(column, offsets, strict=True):
        total, count = cell.y - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            earlier_total, earlier_count = blocks.pop()
            total, count = total + earlier_total, count + earlier_count
        blocks.append((total, count))
    bases = (total / count for total, count in blocks for _ in range(count))
    for cell, base, offset in zip(column, bases, offsets, strict=True):
        cell.y = base + offset


def _path(route: list[_Cell]) -> str:
    path = f"M{route[0].x + NODE_WIDTH} {route[0].y}"
    for left, right in pairwise(route):
        middle = right.x - _COLUMN_GAP // 2
        path += f"H{left.x + NODE_WIDTH}C{middle} {left.y} {middle} {right.y} {right.x} {right.y}"
    return path
