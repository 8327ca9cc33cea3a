"""Draws a flow or a run, as Mermaid or as Graphviz's DOT."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pgflowq.client.client import Client
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.definitions.graph import Graph, StepSpec, has_condition
from pgflowq.errors import RunNotFound

SQL = statements(__file__)

_FILLS = {
    "created": "#f3f4f6",
    "started": "#bae6fd",
    "completed": "#bbf7d0",
    "failed": "#fecaca",
    "skipped": "#fef08a",
    "cancelled": "#e9d5ff",
}


class State(NamedTuple):
    status: str
    note: str | None
    """A map's progress, or the reason for a skip."""


class Diagram(NamedTuple):
    graph: Graph
    states: Mapping[str, State] = {}


class _Shape(NamedTuple):
    mermaid: str
    dot: str


_SHAPES = {
    "single": _Shape("({})", "shape=box"),
    "map": _Shape("[/{}/]", "shape=box3d"),
    "subflow": _Shape("[[{}]]", "shape=box, peripheries=2"),
    "wait": _Shape("([{}])", "shape=ellipse"),
    "failure": _Shape(">{}]", "shape=note"),
}


def flow_diagram(client: Client, name: str) -> Diagram:
    """The app's flow or, if it has no flows, the version that a start from SQL would get."""
    if not client.app.flows:
        return Diagram(client.database.fetch(SQL["flow"], [name])[0][0])
    return Diagram(client.app.graph_of(client.app.flow_named(name)))


def run_diagram(database: Database, run_id: str) -> Diagram:
    if not (rows := database.fetch(SQL["run"], [run_id])):
        raise RunNotFound(f"No run has the id {run_id}. It may have been pruned.")
    ((graph, states),) = rows
    return Diagram(graph, {name: State(*state) for name, state in states.items()})


def as_mermaid(diagram: Diagram) -> str:
    # A step may be called "end" or "style", which Mermaid reserves.
    ids = {step["name"]: f"s{number}" for number, step in enumerate(diagram.graph["steps"])}
    lines = ["flowchart LR"]
    for step in diagram.graph["steps"]:
        label = "<br>".join(_label(step, diagram.states)).replace('"', "#quot;")
        state = diagram.states.get(step["name"])
        node = ids[step["name"]] + _shape(step).mermaid.format(f'"{label}"')
        lines.append(f"{node}:::{state.status}" if state else node)
    lines += (
        f"{ids[source]} {'-.->' if has_condition(step) else '-->'} {ids[step['name']]}"
        for source, step in _edges(diagram.graph)
    )
    statuses = sorted({state.status for state in diagram.states.values()})
    lines += (f"classDef {status} fill:{_FILLS[status]},color:#000" for status in statuses)
    return "\n    ".join(lines)


def as_dot(diagram: Diagram) -> str:
    lines = [f"digraph {json.dumps(diagram.graph['name'])} {{", "rankdir=LR"]
    for step in diagram.graph["steps"]:
        label = json.dumps("\n".join(_label(step, diagram.states)))
        state = diagram.states.get(step["name"])
        fill = f', style=filled, fillcolor="{_FILLS[state.status]}"' if state else ""
        lines.append(f"{json.dumps(step['name'])} [label={label}, {_shape(step).dot}{fill}]")
    lines += (
        f"{json.dumps(source)} -> {json.dumps(step['name'])}"
        + (" [style=dashed]" if has_condition(step) else "")
        for source, step in _edges(diagram.graph)
    )
    return "\n    ".join(lines) + "\n}"


FORMATS: Mapping[str, Callable[[Diagram], str]] = {"mermaid": as_mermaid, "dot": as_dot}


def _shape(step: StepSpec) -> _Shape:
    return _SHAPES["subflow" if step["subflow"] else step["kind"]]


def _label(step: StepSpec, states: Mapping[str, State]) -> Iterator[str]:
    yield step["name"]
    if step["kind"] == "map":
        yield f"for each of {step['source'] or 'the input'}"
    elif step["kind"] != "single":
        yield "waits for a signal" if step["kind"] == "wait" else "on failure"
    if step["subflow"]:
        yield f"runs {step['subflow']}"
    if state := states.get(step["name"]):
        yield f"{state.status}: {state.note}" if state.note else state.status


def _edges(graph: Graph) -> Iterator[tuple[str, StepSpec]]:
    """A failure handler depends on every step, which would only hide the graph."""
    for step in graph["steps"]:
        if step["kind"] != "failure":
            yield from ((source, step) for source in step["depends_on"])
