"""The versions of a flow that the database has, and those that an environment derives."""

from __future__ import annotations

from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import to_json

from pgflowq.db.database import Fetcher
from pgflowq.definitions.environments import (
    derived_graph,
    undeclared_environment,
)
from pgflowq.definitions.graph import Graph

# A subflow was registered before the flows that run it.
_GRAPH_WITH_SUBFLOWS = """
    with recursive family (version_id) as (
        select %s::integer
        union
        select child_version_id from family join pgflowq.steps using (version_id)
        where child_version_id is not null
    )
    select graph from family join pgflowq.flow_versions using (version_id) order by version_id
"""


class Version(NamedTuple):
    """Identifies a version for good, which its id alone does not.

    After a restore, or a failover that lost commits, the database may give an id out again.
    """

    version_id: int
    registered_at: datetime | None = None
    """It may be left out for a version that has just been looked up, and is not remembered."""


class EnvironmentVersion(NamedTuple):
    """The version of a flow that an environment runs, and the input values that it overrides."""

    version_id: int
    graph: Graph
    input_overrides: dict[str, Any]


def current_version(database: Fetcher, flow_name: str) -> int:
    """The version that a caller without the code starts, before any overrides."""
    return int(database.fetch_once("select pgflowq.current_version(%s)", [flow_name])[0][0])


def version_in_environment(
    database: Fetcher, version_id: int, environment: str | None
) -> EnvironmentVersion:
    """A version under an environment's overrides, registered if need be."""
    family = graphs_with_subflows(database, version_id)
    graph = family[-1]
    if environment is None or "environments" not in graph:
        return EnvironmentVersion(version_id, graph, {})
    if environment not in graph["environments"]:
        raise undeclared_environment(environment, list(graph["environments"]))
    input = graph["environments"][environment]["input"]
    derived = [derived_graph(each, environment) for each in family]
    new_id = register_if_changed(database, version_id, family, derived)
    return EnvironmentVersion(new_id, graph if new_id == version_id else derived[-1], input)


def graphs_with_subflows(database: Fetcher, version_id: int) -> list[Graph]:
    """A version's graph, after those of all its subflows."""
    return [graph for (graph,) in database.fetch_once(_GRAPH_WITH_SUBFLOWS, [version_id])]


def register_if_changed(
    database: Fetcher, version_id: int, family: list[Graph], derived: list[Graph]
) -> int:
    """The id of the last graph that was derived from a version's, or its own if no step differs."""
    if all(new["steps"] == old["steps"] for new, old in zip(derived, family, strict=True)):
        return version_id
    register = "select pgflowq.register_flows(%s::jsonb)"
    ((version_ids,),) = database.fetch_once(register, [to_json(derived).decode()])
    return int(version_ids[-1])
