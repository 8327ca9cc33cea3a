"""Everything that an app's code has declared: flows, workflows, limits, environments and hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from pgflowq.definitions import environments
from pgflowq.definitions.binding import TaskBinding
from pgflowq.definitions.context import Context
from pgflowq.definitions.failure import TaskFailure
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.graph import Graph
from pgflowq.definitions.handler import is_context
from pgflowq.definitions.importing import is_importing
from pgflowq.definitions.keys import with_keys
from pgflowq.definitions.limits import LimitDefinition
from pgflowq.definitions.options import check_name
from pgflowq.definitions.signal_schemas import payload_schemas
from pgflowq.definitions.workflow import WorkflowDefinition
from pgflowq.errors import ConfigurationError, DefinitionError
from pgflowq.suggestions import choices


class ProcessHook(NamedTuple):
    function: Callable[[], object]
    queues: frozenset[str] | None


class WorkflowDraft(NamedTuple):
    """A workflow in the code. Its input is kept apart, since only the database knows its limits."""

    definition: WorkflowDefinition
    input: object


class AppDefinition:
    """What an `App` has been told. It needs no database."""

    def __init__(self, environment: str | None) -> None:
        self.environment = environment
        """The environment that this process runs in."""
        self.declared_environments: list[environments.Declaration] = []
        self.flows: dict[str, FlowDefinition] = {}
        self.workflows: dict[str, WorkflowDraft] = {}
        self.limits: dict[str, LimitDefinition] = {}
        self.process_hooks: list[ProcessHook] = []
        self.task_hooks: list[Callable[[Context], AbstractContextManager[Any]]] = []
        self.failure_hooks: list[Callable[[Context, TaskFailure], object]] = []
        self.meta_hooks: list[Callable[[], object]] = []
        """The `on_start` hooks."""
        self.stop_hooks: list[Callable[[], object]] = []
        self.was_imported = is_importing()
        """Whether an import made the app, so that a worker gets only what imports add to it."""
        self.may_use_queue: Callable[[str], bool] = lambda _: False
        """Whether a start may choose a queue that no step names, as a Django task's can."""
        self.revision = 0
        """Rises whenever the graph of any flow changes."""

    @property
    def has_hooks_for_outcomes(self) -> bool:
        """Whether a worker has anything to call once it has recorded how an attempt ended."""
        steps = (step for flow in self.flows.values() for step in flow.all_steps())
        return bool(self.failure_hooks) or any(step.end_hook for step in steps)

    def new_flow(
        self, name: str, options: Mapping[str, Any], step_queues: bool = False
    ) -> FlowDefinition:
        """A flow with a name that is still free. The caller adds it to `flows` once it is valid."""
        check_name(name, "flow or task")
        wanted = {each.lower() for each in (name, *options.get("aliases", ()))}
        for taken, flow in self.flows_with_aliases().items():
            if taken.lower() in wanted:
                alias = "" if taken == flow.name else f', with the alias "{taken}"'
                raise DefinitionError(
                    f'The app already has a flow or task "{flow.name}"{alias}. Give this one '
                    "another name."
                )
        return FlowDefinition(
            name, options, step_queues=step_queues, limits=self.limits, on_change=self._revise
        )

    def add_workflow(self, name: str, flow: FlowDefinition, options: Mapping[str, Any]) -> None:
        definition = WorkflowDefinition.checked(name, flow.name, flow.with_step_names(options))
        if name in self.workflows:
            raise DefinitionError(f'The app already has a workflow "{name}". Rename one of them.')
        self.workflows[name] = WorkflowDraft(definition, options.get("input"))

    def add_environment(self, declaration: environments.Declaration) -> None:
        self.declared_environments.append(declaration)
        self._revise()

    def flow_named(self, name: str) -> FlowDefinition:
        if name not in self.flows:
            known = choices(name, self.flows)
            raise DefinitionError(f'The app has no flow or task "{name}". {known}')
        return self.flows[name]

    def flows_with_aliases(self) -> dict[str, FlowDefinition]:
        """Each flow under its name, and under each of its former names."""
        return {alias: flow for flow in self.flows.values() for alias in flow.aliases} | self.flows

    def own_workflows(self) -> list[str]:
        """An app that has an environment keeps to that one's workflows and to those with none."""
        return [
            name
            for name, draft in self.workflows.items()
            if self.environment is None or draft.definition.environment in (None, self.environment)
        ]

    def graph_of(self, flow: FlowDefinition) -> Graph:
        """A flow as plain data, which is what the database stores as a version."""
        if not flow.steps:
            raise DefinitionError(f'flow "{flow.name}" has no steps. Add one with @flow.step().')
        if flow.failure_step:
            flow.failure_step.spec["depends_on"] = list(flow.steps)
        flow.inherit_celery_options()
        default_arguments: dict[str, Any] = {}
        for step in flow.all_steps():
            if step.handler:
                # Binding also raises what a forward reference has put off.
                step.spec["needs"] = sorted(step.binding.needed_outputs)
                if any(map(is_context, step.handler.parameters)):
                    step.spec["takes_context"] = True
                if isinstance(step.binding, TaskBinding):
                    step.spec["arguments"] = step.binding.signature
                    default_arguments = step.binding.defaults
            elif step.spec["kind"] == "wait" and (schemas := payload_schemas(flow, step)):
                step.spec["payload_schemas"] = schemas
        steps = [step.spec for step in flow.all_steps()]
        graph = Graph(name=flow.name, steps=steps)
        key_options = dict(flow.options)
        if "retention" in key_options:
            graph["retention"] = key_options.pop("retention")
        flow.check_fields(is_complete=True)
        if self.declared_environments:
            graph["environments"] = environments.overrides_of(flow, self.declared_environments)
            for overrides in graph["environments"].values():
                flow.check_fields(is_complete=True, overrides=overrides["steps"])
        return with_keys(graph, key_options, default_arguments)

    def check_is_complete(self) -> None:
        """Refuse an app that has no flows, or names one that it lacks, once all is imported."""
        if not self.flows:
            raise ConfigurationError("The app has no flows or tasks. Import their modules in it.")
        used = [
            self.environment,
            *(each.definition.environment for each in self.workflows.values()),
        ]
        environments.check_names(self.declared_environments, self.flows, used)

    def _revise(self) -> None:
        self.revision += 1
