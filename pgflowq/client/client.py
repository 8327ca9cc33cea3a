"""An app's definitions together with its database. Workers and commands are given one of these."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from pgflowq.client import read_model
from pgflowq.client.run import Run
from pgflowq.client.search import RunFilter
from pgflowq.client.versions import Version, version_in_environment
from pgflowq.client.watcher import RunWatcher
from pgflowq.db.database import Database, Fetcher
from pgflowq.db.url import DatabaseUrl
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.flow import FlowDefinition, Outputs
from pgflowq.definitions.graph import Graph
from pgflowq.errors import DatabaseUnavailable, RunNotFound

R = TypeVar("R")


_QUEUES_PER_TRANSACTION = 20


class VersionToStart(NamedTuple):
    version: Version
    input_overrides: dict[str, Any]


class Client:
    """Registers an app's flows, remembers their versions, and hands out their runs."""

    def __init__(self, app: AppDefinition, url: DatabaseUrl | None) -> None:
        self.app = app
        self._use(url)

    def _use(self, url: DatabaseUrl | None) -> None:
        self.database = Database(url)
        self._watcher = RunWatcher(self.database)
        self._known: dict[tuple[object, ...], VersionToStart] = {}

    def configure(self, url: DatabaseUrl | None) -> None:
        """Use another database from now on. Runs that it has handed out keep the former."""
        self.close()
        self._use(url)

    def close(self) -> None:
        self._watcher.close()
        self.database.close()

    def register(self, flows: Iterable[FlowDefinition]) -> dict[FlowDefinition, int]:
        """Register flows with their subflows, all or none, and return their version ids."""
        wanted = list(flows)
        return self.database.retry(lambda: self._register(self.database, wanted))

    def version_of(self, flow: FlowDefinition) -> int:
        """The id that the database has now for this process's flow, registered if need be."""
        return self.register([flow])[flow]

    def version_to_start(self, flow: FlowDefinition) -> VersionToStart:
        """The flow's version in its app's environment, with the input values that it overrides.

        It is remembered, so the statement that uses it must check that the database still has it.
        """
        known = self._known.get(self._key_of(flow))
        return known or self.database.retry(lambda: self.look_up(flow, self.database))

    def knows_version(self, flow: FlowDefinition) -> bool:
        return self._key_of(flow) in self._known

    def look_up(self, flow: FlowDefinition, database: Fetcher) -> VersionToStart:
        """Register a flow through a given connection, and remember its version to start."""
        _, environment, _ = key = self._key_of(flow)
        version_id = self._register(database, [flow])[flow]
        overrides: dict[str, Any] = {}
        if environment:
            derived = version_in_environment(database, version_id, environment)
            version_id, overrides = derived.version_id, derived.input_overrides
        rows = database.fetch_once(
            "select to_json(registered_at) from pgflowq.flow_versions "
            "where version_id = %s and flow_name = %s",
            [version_id, flow.name],
        )
        if not rows:
            raise DatabaseUnavailable(f'The database lost "{flow.name}" as it was registered.')
        version = Version(version_id, datetime.fromisoformat(rows[0][0]))
        known = self._known[key] = VersionToStart(version, overrides)
        return known

    def forget_versions(self) -> None:
        self._known.clear()

    def run(
        self, run_id: str, result_of: Callable[[Outputs], R], flow: FlowDefinition | None = None
    ) -> Run[R]:
        """A handle on a run, whose `get` passes the run's output through `result_of`."""
        return Run(self._watcher, run_id, result_of, flow)

    def run_of_flow(self, run_id: str, flow_name: str) -> Run[Outputs]:
        """A handle on a run, whose outputs are typed if this app has the flow."""
        flow = self.app.flows.get(flow_name) or self.app.flows_with_aliases().get(flow_name)
        return self.run(run_id, flow.typed_outputs if flow else dict, flow)

    def get_run(self, id: str | uuid.UUID) -> Run[Outputs]:
        return self.run_of_flow(*self.find_run(id))

    def find_run(self, id: str | uuid.UUID) -> tuple[str, str]:
        """A run's id in its usual spelling, and the name of its flow. Raises RunNotFound."""
        try:
            run_id = str(uuid.UUID(str(id).strip()))
        except ValueError:
            raise RunNotFound(f"{id!r} is no run id. Run ids are UUIDs.") from None
        return run_id, read_model.summary(self.database, run_id).flow_name

    def list_runs(self, chosen: RunFilter, limit: int) -> list[Run[Outputs]]:
        """The newest runs first."""
        found = read_model.list_runs(self.database, chosen, limit)
        return [self.run_of_flow(run.run_id, run.flow_name) for run in found]

    def has_handed_out(self, run: Run[Any]) -> bool:
        return run._watcher is self._watcher

    def _key_of(self, flow: FlowDefinition) -> tuple[FlowDefinition, str | None, int]:
        environment = self.app.environment if self.app.declared_environments else None
        return flow, environment, self.app.revision

    def _register(
        self, database: Fetcher, flows: list[FlowDefinition]
    ) -> dict[FlowDefinition, int]:
        ordered = list(dict.fromkeys(each for flow in flows for each in flow.with_subflows()))
        graphs = [self.app.graph_of(flow) for flow in ordered]
        _create_many_queues(database, graphs)
        limits, aliases = list(self.app.limits.values()), {f.name: f.aliases for f in ordered}
        step_aliases = {f.name: f.new_step_names for f in ordered if f.new_step_names}
        params = [to_json(each).decode() for each in (graphs, limits, aliases, step_aliases)]
        ((version_ids,),) = database.fetch_once(
            "select pgflowq.register_flows(%s::jsonb, %s::jsonb, %s::jsonb, %s::jsonb)", params
        )
        return dict(zip(ordered, version_ids, strict=True))


def _create_many_queues(database: Fetcher, graphs: list[Graph]) -> None:
    """Create the queues in batches, unless they are few enough for registration to do it.

    A new queue holds about a dozen locks until its transaction ends, and the server's room for
    locks is shared with the application.
    """
    create = "select count(pgflowq.ensure_queue(queue, 'flows')) from unnest(%s::text[]) queue"
    queues = sorted({s["queue"] for graph in graphs for s in graph["steps"] if s["queue"]})
    if len(queues) > _QUEUES_PER_TRANSACTION:
        for start in range(0, len(queues), _QUEUES_PER_TRANSACTION):
            database.fetch_once(create, [queues[start : start + _QUEUES_PER_TRANSACTION]])
