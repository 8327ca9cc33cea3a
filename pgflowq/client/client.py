"""An app's definitions together with its database. Workers and commands are given one of these."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic_core import to_json

from pgflowq.client.queues import create_many_queues
from pgflowq.client.run import Run
from pgflowq.client.versions import Version, version_in_environment
from pgflowq.client.watcher import RunWatcher
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.db.url import DatabaseUrl
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.environments import EnvironmentVersion
from pgflowq.definitions.flow import FlowDefinition, Outputs
from pgflowq.errors import DatabaseUnavailable, RunNotFound

SQL = statements(__file__)
R = TypeVar("R")


class Client:
    def __init__(self, app: AppDefinition, url: DatabaseUrl | None) -> None:
        self.app = app
        self._use(url)

    def _use(self, url: DatabaseUrl | None) -> None:
        self.database = Database(url)
        self._watcher = RunWatcher(self.database)
        self._known: dict[tuple[object, ...], tuple[Version, EnvironmentVersion | None]] = {}

    def configure(self, url: DatabaseUrl | None) -> None:
        """Use another database from now on. Runs that it has handed out keep the former."""
        self.close()
        self._use(url)

    def close(self) -> None:
        self._watcher.close()
        self.database.close()

    def register(self, flows: Iterable[FlowDefinition]) -> dict[FlowDefinition, int]:
        """Register flows with their subflows, all or none, and return their version ids."""
        ordered = list(dict.fromkeys(each for flow in flows for each in flow.with_subflows()))
        graphs = [self.app.graph_of(flow) for flow in ordered]
        create_many_queues(self.database, graphs)
        params = [to_json(graphs).decode(), to_json(list(self.app.limits.values())).decode()]
        ((version_ids,),) = self.database.fetch(SQL["register"], params)
        return dict(zip(ordered, version_ids, strict=True))

    def version_of(self, flow: FlowDefinition) -> int:
        """The id that the database has now for this process's flow, registered if need be."""
        return self.register([flow])[flow]

    def version_to_start(self, flow: FlowDefinition) -> tuple[Version, EnvironmentVersion | None]:
        """The flow's version in its app's environment, with the overrides if there are any.

        It is remembered, so the statement that uses it must check that the database still has it.
        """
        environment = self.app.environment if self.app.environments else None
        key = (flow, environment, self.app.revision)
        if not (known := self._known.get(key)):
            known = self.database.retry(lambda: self._look_up(flow, environment))
            self._known[key] = known
        return known

    def forget_versions(self) -> None:
        self._known.clear()

    def run(self, run_id: str, result_of: Callable[[Outputs], R]) -> Run[R]:
        """A handle on a run, whose `get` passes the run's output through `result_of`."""
        return Run(self._watcher, run_id, result_of)

    def run_of_flow(self, run_id: str, flow_name: str) -> Run[Outputs]:
        """A handle on a run, whose outputs are typed if this app has the flow."""
        flow = self.app.flows.get(flow_name)
        return self.run(run_id, flow.typed_outputs if flow else dict)

    def get_run(self, id: str | uuid.UUID) -> Run[Outputs]:
        return self.run_of_flow(*self.find_run(id))

    def find_run(self, id: str | uuid.UUID) -> tuple[str, str]:
        """A run's id in its usual spelling, and the name of its flow. Raises RunNotFound."""
        try:
            run_id = str(uuid.UUID(str(id).strip()))
        except ValueError:
            raise RunNotFound(f"{id!r} is no run id. Run ids are UUIDs.") from None
        ((_, flow_name),) = self.run(run_id, dict)._fetch("status")
        return run_id, flow_name

    def list_runs(
        self, flow: str | None, status: str | None, workflow: str | None, limit: int
    ) -> list[Run[Outputs]]:
        """The newest runs first."""
        params = {"flow": flow, "status": status, "workflow": workflow, "limit": limit}
        return [self.run_of_flow(*row) for row in self.database.fetch(SQL["list_runs"], params)]

    def has_handed_out(self, run: Run[Any]) -> bool:
        return run._watcher is self._watcher

    def _look_up(
        self, flow: FlowDefinition, environment: str | None
    ) -> tuple[Version, EnvironmentVersion | None]:
        version_id = self.version_of(flow)
        variant = (
            version_in_environment(self.database, version_id, environment) if environment else None
        )
        params = [variant.version_id if variant else version_id, flow.name]
        if not (rows := self.database.fetch_once(SQL["version"], params)):
            raise DatabaseUnavailable(f'The database lost "{flow.name}" as it was registered.')
        return Version(*rows[0]), variant
