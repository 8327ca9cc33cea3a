"""The versions of a flow that the database has, and those that an environment derives."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

from pydantic_core import to_json

from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.definitions.environments import (
    EnvironmentVersion,
    derived_graph,
    undeclared_environment,
)
from pgflowq.definitions.graph import Graph

SQL = statements(__file__)


class Version(NamedTuple):
    """Names a version for good, which its id alone does not.

    After a restore, or a failover that lost commits, the database may give an id out again.
    """

    version_id: int
    registered_at: datetime


def current_version(database: Database, flow_name: str) -> int:
    """The version that a caller without the code starts, before any overrides."""
    return int(database.fetch_once(SQL["current_version"], [flow_name])[0][0])


def version_in_environment(
    database: Database, version_id: int, environment: str | None
) -> EnvironmentVersion:
    """A version under an environment's overrides, registered if need be."""
    family: list[Graph] = [graph for (graph,) in database.fetch_once(SQL["family"], [version_id])]
    graph = family[-1]
    if environment is None or "environments" not in graph:
        return EnvironmentVersion(version_id, graph, {})
    if environment not in graph["environments"]:
        raise undeclared_environment(environment, list(graph["environments"]))
    input = graph["environments"][environment]["input"]
    derived = [derived_graph(each, environment) for each in family]
    if all(new["steps"] == old["steps"] for new, old in zip(derived, family, strict=True)):
        return EnvironmentVersion(version_id, graph, input)
    ((version_ids,),) = database.fetch_once(SQL["register"], [to_json(derived).decode()])
    return EnvironmentVersion(version_ids[-1], derived[-1], input)
