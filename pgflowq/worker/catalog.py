"""Which steps a worker can run, in any version of its flows, and which queues it serves."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from pgflowq.broker.queues import ensure_queue
from pgflowq.db.statements import statements
from pgflowq.errors import ConfigurationError, choices
from pgflowq.flows import environments
from pgflowq.flows.app import App
from pgflowq.flows.graph import Graph, StepSpec
from pgflowq.flows.workflows.definition import Definition
from pgflowq.flows.workflows.workflow import own_definitions
from pgflowq.worker.messages import StepFacts
from pgflowq.worker.pace import Stopwatch

SQL = statements(__file__)


@dataclass(eq=False)
class ServedStep:
    """A step of one version, with the handler that this worker has for it."""

    flow_name: str
    spec: StepSpec
    is_async: bool
    next_queues: list[str]
    """The queues of its dependents."""
    may_decline: bool
    """Whether this version of a task allows calls that the worker's function cannot take."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def __post_init__(self) -> None:
        spec = self.spec
        self.label = f"{self.flow_name}.{spec['name']}"
        has_timeout = spec["timeout"] is not None
        self.facts = tuple(
            StepFacts(
                self.flow_name, spec["name"], spec["max_attempts"], has_timeout, spec["depends_on"]
            )
        )
        # A claim starts these for good: it takes a limit's slot, or can no longer be cancelled.
        self.can_wait = spec["limit"] is None and spec["interruptible"]


class Catalog:
    def __init__(self, app: App, chosen_queues: tuple[str, ...]) -> None:
        self.steps: dict[int, ServedStep] = {}
        """By id. One that `may_decline` is also under its negative id, which tells the database
        to offer this worker none of its calls that have been declined."""
        self.channels: dict[str, str] = {}
        """Each queue that is served, with its notification channel."""
        self.own_versions: list[int] = []
        self.workflows: list[Definition] = []
        self._app = app
        self._database = app._client.database
        self._chosen_queues = chosen_queues
        self._seen_versions: list[int] = []

    def register(self) -> None:
        """Register the app's flows, once it is clear that the chosen queues are theirs."""
        flows = self._app._flows.values()
        if not flows:
            raise ConfigurationError("The app has no flows or tasks. Import their modules in it.")
        environments.check_names(self._app)
        graphs = [flow._graph() for flow in flows]
        queues = {step["queue"] for graph in graphs for step in graph["steps"]}
        queues.update(*map(environments.overridden_queues, graphs))
        self._database.migrate()
        if not queues.issuperset(self._chosen_queues):
            queues |= {step.spec["queue"] for step in self._new_steps([]).values()}
        for queue in self._chosen_queues:
            if queue not in queues:
                known = choices(queue, filter(None, queues))
                raise ConfigurationError(f'The app has no queue "{queue}". {known}')
        self.own_versions = list(self._app._client.register(flows).values())
        self._database.fetch(SQL["update_limits"], [json.dumps(list(self._app._limits.values()))])
        self.workflows = own_definitions(self._app)
        self.refresh()

    def refresh(self) -> None:
        """Learn of the versions that others have registered since."""
        seen = list(self._seen_versions)
        steps = {
            step_id: step
            for step_id, step in self._new_steps(seen).items()
            if not self._chosen_queues or step.spec["queue"] in self._chosen_queues
        }
        queues = {queue for step in steps.values() if (queue := step.spec["queue"])}
        channels = {
            queue: ensure_queue(self._database, queue, "flows")
            for queue in sorted(queues - self.channels.keys())
        }
        # Replaced, not changed: the event loop reads them while this runs on another thread.
        if steps:
            self.steps, self.channels = self.steps | steps, self.channels | channels
        self._seen_versions = seen

    def _new_steps(self, seen: list[int]) -> dict[int, ServedStep]:
        """The steps that can be served in versions that are not `seen`, which it adds there."""
        served: dict[int, ServedStep] = {}
        rows = self._database.fetch_once(SQL["new_versions"], [list(self._app._flows), seen])
        for version_id, graph, step_ids in rows:
            seen.append(version_id)
            for step in self._bindable(graph):
                step_id = step_ids[step.spec["name"]]
                served[step_id] = step
                if step.may_decline:
                    served[-step_id] = step
        return served

    def _bindable(self, graph: Graph) -> list[ServedStep]:
        own_steps = {step.name: step for step in self._app._flows[graph["name"]]._all_steps()}
        specs = {spec["name"]: spec for spec in graph["steps"]}
        next_queues: dict[str, set[str]] = {name: set() for name in specs}
        for spec in graph["steps"]:
            if spec["queue"] and spec["kind"] != "failure":
                for dependency in spec["depends_on"]:
                    next_queues[dependency].add(spec["queue"])
        return [
            ServedStep(
                graph["name"],
                spec,
                own.handler.is_async,
                list(next_queues[name]),
                own.binding.may_decline(spec),
            )
            for name, spec in specs.items()
            if (own := own_steps.get(name))
            and own.handler
            and spec["queue"]
            and own.binding.fits(spec, specs)
        ]
