"""The limits that a worker's code gives the steps of other versions, which hold in their place."""

from __future__ import annotations

from collections.abc import Mapping

from pgflowq.client.client import Client
from pgflowq.client.versions import version_in_environment
from pgflowq.definitions.environments import derived_graph
from pgflowq.definitions.graph import Graph, StepSpec

_STEP_ID = "select step_id from pgflowq.steps where version_id = %s and step_name = %s"
_NO_ENVIRONMENT = ""


class OwnLimits:
    """Compares one version of a flow with the worker's own, which is registered as `own_version`.

    `new_names` says what the worker's code calls the steps that have been renamed.
    """

    def __init__(
        self,
        client: Client,
        graph: Graph,
        own_graph: Graph,
        own_version: int,
        new_names: Mapping[str, str],
    ) -> None:
        self._database = client.database
        self._own_graph = own_graph
        self._own_version = own_version
        # A version that an environment has derived has only that environment's runs.
        if derived_by := graph.get("environment"):
            environments = {derived_by}
        else:
            declared = {*graph.get("environments", ()), *own_graph.get("environments", ())}
            served = {name for name in declared if client.app.environment in (None, name)}
            environments = {_NO_ENVIRONMENT, *served}
        self._own_steps = {name: _steps_in(own_graph, name) for name in environments}
        self._steps = {
            name: {new_names.get(old, old): spec for old, spec in _steps_in(graph, name).items()}
            for name in environments
        }

    def own_specs(self, step_name: str) -> list[StepSpec]:
        """The worker's own step, in each environment whose runs of this version it may get."""
        return [steps[step_name] for steps in self._own_steps.values()]

    def own_step_ids(self, step_name: str) -> dict[str, int]:
        """The ids of those steps by environment, or nothing if they have this version's limits."""
        if all(
            _limits_of(own[step_name]) == _limits_of(self._steps[environment][step_name])
            for environment, own in self._own_steps.items()
        ):
            return {}
        return {name: self._own_step_id(step_name, name) for name in self._own_steps}

    def _own_step_id(self, step_name: str, environment: str) -> int:
        declared = environment if environment in self._own_graph.get("environments", ()) else None
        version = version_in_environment(self._database, self._own_version, declared)
        return int(self._database.fetch_once(_STEP_ID, [version.version_id, step_name])[0][0])


def _steps_in(graph: Graph, environment: str) -> dict[str, StepSpec]:
    if environment in graph.get("environments", ()):
        graph = derived_graph(graph, environment)
    return {step["name"]: step for step in graph["steps"]}


def _limits_of(spec: StepSpec) -> object:
    return spec["limit"], spec.get("limits")
