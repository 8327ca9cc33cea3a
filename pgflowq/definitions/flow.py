"""A flow's steps and the edges between them, checked as each step is added."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, cast

from pydantic_core import to_json

from pgflowq.definitions import fields
from pgflowq.definitions.celery_handler import celery_handler, inherited_options
from pgflowq.definitions.celery_tasks import declaration_of, identity_of
from pgflowq.definitions.graph import Kind, StepSpec, has_condition
from pgflowq.definitions.handler import Handler, UnresolvedAnnotation, may_be_array
from pgflowq.definitions.keys import START_RULES, check_combination
from pgflowq.definitions.limits import Limits, limit_spec
from pgflowq.definitions.options import (
    DEFAULTS,
    Dependency,
    FlowOptions,
    GraphOptions,
    StepOptions,
    SubflowOptions,
    check_name,
    checked_options,
    listed,
)
from pgflowq.definitions.step import Step, name_of
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.suggestions import choices

Outputs = dict[str, Any]

_LONGEST_RETRY_DELAY = 3600.0
# A cancel recurses in the server for each level, and each level nests the run's output once more.
_DEEPEST_SUBFLOW = 128


class FlowDefinition:
    """What a `Flow` or a `Task` has been told. A task is a flow of one step."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any],
        *,
        step_queues: bool,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        own = FlowOptions.__annotations__
        self.options = {key: options[key] for key in own if options.get(key) is not None}
        """Those of its `FlowOptions` that are set. The other options are its steps' defaults."""
        self.aliases: list[str] = self.options.pop("aliases", [])
        self.new_step_names: dict[str, str] = {}
        """The name that a step has now, by each of its aliases."""
        check_combination(self.options, f'"{name}"')
        self.steps: dict[str, Step] = {}
        """Each comes after its dependencies. The failure handler is not among them."""
        self.failure_step: Step | None = None
        self.subflows: dict[str, FlowDefinition] = {}
        """The flows that its steps run, by the flows' names."""
        self._parents: set[FlowDefinition] = set()
        self._defaults = {key: value for key, value in options.items() if key not in own}
        self._step_queues = step_queues
        self._limits = limits
        self._on_change = on_change
        self._specs: dict[str, StepSpec] = {}
        self._names_by_lower_case: dict[str, str] = {}
        self._celery_steps: list[tuple[Step, Any, Collection[str]]] = []
        """Each step that calls a Celery task, that task, and the options that the step sets."""

    def add_handler(
        self,
        function: Callable[..., Any],
        kind: Kind,
        options: Mapping[str, Any],
        allowed: type,
        source: Dependency = None,
        takes_arguments: bool = False,
    ) -> Step:
        """Add a step that calls a function or a Celery task. `allowed` is its options' type."""
        if not callable(function):
            raise DefinitionError(f"{function!r} is no function. To name a step, use name=.")
        declared = declaration_of(function)
        own_name = declared.name if declared else getattr(function, "__name__", None)
        name = options.get("name", own_name)
        owner = f'{"task" if takes_arguments else "step"} "{name}"'
        checked = checked_options(options, allowed, owner)
        if kind == "failure":
            checked |= {"depends_on": list(self.steps), "when_exhausted": "fail"}
        spec = self._spec(name, kind, checked, source)
        handler = (
            celery_handler(function, declared, owner, checked)
            if declared
            else Handler(function, owner)
        )
        step = Step(
            self.name,
            spec,
            self._specs,
            made_from=declared.identity if declared else function,
            handler=handler,
            retry_on=checked.get("retry_on", self._defaults.get("retry_on")),
            takes_arguments=takes_arguments,
        )
        # Binding checks the parameters now, unless an annotation names what is defined later.
        with suppress(UnresolvedAnnotation):
            _ = step.binding
        self._add(step, checked)
        if declared:
            self._celery_steps.append((step, function, checked))
        if takes_arguments or "limits" in step.spec or len(self.steps) == 1:
            with suppress(UnresolvedAnnotation):
                self.check_fields(is_complete=takes_arguments)
        return step

    def add_subflow(
        self,
        child: FlowDefinition,
        made_from: object,
        input: Dependency,
        over: Dependency,
        options: Mapping[str, Any],
    ) -> Step:
        name = options.get("name", child.name)
        owner = f'step "{name}"'
        if self in child.with_subflows():
            raise DefinitionError(f'{owner} would make flow "{self.name}" run itself.')
        child.check_can_be_child(owner)
        above = len(_levels(self, lambda flow: flow._parents))
        if (depth := above + 1 + child.subflow_depth()) > _DEEPEST_SUBFLOW:
            raise DefinitionError(
                f'{owner} of flow "{self.name}" would nest subflows {depth} deep, and the limit is '
                f"{_DEEPEST_SUBFLOW}. Make some of them steps of one flow."
            )
        checked = checked_options(options, SubflowOptions, owner)
        dependencies = checked.get("depends_on", [])
        if input is not None and over is not None:
            raise DefinitionError(f"{owner} takes input= or over=, not both.")
        if input is None and over is None and len(dependencies) > 1:
            raise DefinitionError(f"{owner} has several dependencies. Name one as its input=.")
        source = identity_of(over) or identity_of(input) or next(iter(dependencies), None)
        kind: Kind = "single" if over is None else "map"
        spec = self._spec(name, kind, {**checked, "limit": None}, source)
        spec.update({"subflow": child.name, "queue": None, "interruptible": True})
        self.subflows[child.name] = child
        child._parents.add(self)
        return self._add(Step(self.name, spec, self._specs, made_from), checked)

    def add_wait(self, name: str, timeout: object, options: Mapping[str, Any]) -> Step:
        owner = f'step "{name}"'
        checked = checked_options(options, GraphOptions, owner)
        checked |= checked_options({"timeout": timeout}, StepOptions, owner)
        spec = self._spec(name, "wait", {**checked, "limit": None})
        spec["queue"] = None
        return self._add(Step(self.name, spec, self._specs), checked)

    def inherit_celery_options(self) -> None:
        """Give steps their Celery tasks' retries and time limits, once Celery may be configured."""
        for step, task, own_options in self._celery_steps:
            owner = f'the Celery task of step "{step.name}"'
            inherited = checked_options(inherited_options(task, own_options), StepOptions, owner)
            step.spec.update(cast(StepSpec, inherited))

    def all_steps(self) -> list[Step]:
        """The steps, and then the failure handler if there is one."""
        return [*self.steps.values(), *filter(None, [self.failure_step])]

    def step_named(self, name: str) -> Step:
        if self.failure_step and self.failure_step.name == name:
            return self.failure_step
        return self.steps[name]

    def steps_meant_by(self, dependency: Any) -> list[Step]:
        """The steps that a dependency may mean. Other decorators may have wrapped a function."""

        def steps_of(meant: object) -> list[Step]:
            return [step for step in self.steps.values() if meant in (step, step.made_from)]

        dependency = identity_of(dependency)
        if isinstance(dependency, str) and dependency in self.steps:
            return [self.steps[dependency]]
        return steps_of(dependency) or steps_of(inspect.unwrap(dependency, stop=steps_of))

    def with_subflows(self) -> list[FlowDefinition]:
        """This flow and all that it runs, each after those that it runs."""
        below = (flow for child in self.subflows.values() for flow in child.with_subflows())
        return list(dict.fromkeys([*below, self]))

    def subflow_depth(self) -> int:
        """How many levels of subflows lie below this flow."""
        return len(_levels(self, lambda flow: flow.subflows.values()))

    def check_can_be_child(self, owner: str) -> None:
        """A child has a run of its own at once, so nothing may hold its start back or answer it."""
        for option in self.options.keys() & START_RULES:
            raise DefinitionError(
                f'{owner} cannot run "{self.name}" as its child, since that has {option}=. '
                "Give the option to the parent, or start the run without waiting for it."
            )

    def check_fields(self, is_complete: bool, overrides: Mapping[str, Any] = {}) -> None:
        """Check the fields that its keys name. `overrides` are an environment's, by step."""
        specs = {s: overrides.get(s.name, s.spec) for s in self.all_steps() if s.handler}
        ancestors = (flow for level in _levels(self, lambda f: f._parents) for flow in level)
        labels = {label for flow in ancestors for label in flow.options.get("labels", ())}
        fields.check_fields(self.name, self.options, specs, labels, is_complete)

    def with_step_names(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Options whose `steps=` holds only names, where it may have held functions."""
        if not options.get("steps"):
            return options
        names = {step.made_from: step.name for step in self.steps.values() if step.handler}
        given = listed(options["steps"])
        return {**options, "steps": [names.get(identity_of(s)) or name_of(s) for s in given]}

    def renamed_among(self, step_names: Collection[str]) -> dict[str, str]:
        """The present names of those steps of another version that it has under an alias."""
        return {
            alias: name
            for alias, name in self.new_step_names.items()
            if alias in step_names and name not in step_names
        }

    def typed_outputs(self, outputs: Outputs) -> Outputs:
        """A run's output, with each value as its step's return annotation where it fits that."""
        if self.new_step_names:
            new_names = self.renamed_among(outputs)
            outputs = {new_names.get(name, name): output for name, output in outputs.items()}
        for name, output in outputs.items():
            if step := self.steps.get(name):
                with suppress(PayloadError):
                    outputs[name] = step.output_reader(to_json(output))
        return outputs

    def _add(self, step: Step, options: Mapping[str, Any]) -> Step:
        for dependency in step.spec["depends_on"]:
            self.steps[dependency].dependents.append(step)
        if step.spec["kind"] == "failure":
            self.failure_step = step
        else:
            self.steps[step.name] = step
            self._specs[step.name] = step.spec
        self.new_step_names |= dict.fromkeys(options.get("aliases", ()), step.name)
        for name in (step.name, *options.get("aliases", ())):
            self._names_by_lower_case[name.lower()] = step.name
        self._on_change()
        return step

    def _spec(
        self, name: str, kind: Kind, options: Mapping[str, Any], source: Dependency = None
    ) -> StepSpec:
        check_name(name, "step")
        owner = f'step "{name}"'
        for wanted in (name, *options.get("aliases", ())):
            if taken := self._names_by_lower_case.get(wanted.lower()):
                alias = "" if taken.lower() == wanted.lower() else f', with the alias "{wanted}"'
                raise DefinitionError(
                    f'flow "{self.name}" already has a step "{taken}"{alias}. Pass another name=.'
                )
        source_step = None if identity_of(source) in (None, "run") else self._find(source, owner)
        dependencies = [self._find(given, owner) for given in options.get("depends_on", ())]
        if source_step:
            dependencies.insert(0, source_step)
            if kind == "map" and not may_be_array(source_step.output_type):
                raise DefinitionError(
                    f'{owner} maps over "{source_step.name}", which is annotated to return no '
                    "array. Make it return a list, or use a plain step."
                )

        spec = {**DEFAULTS, **self._defaults, **options}
        del spec["retry_on"]
        spec.pop("aliases", None)  # They are no part of a version.
        own_queue = f"{self.name}__{name}" if self._step_queues else self.name
        if spec["max_delay"] is None:
            spec["max_delay"] = max(_LONGEST_RETRY_DELAY, spec["base_delay"])
        spec |= {
            "name": name,
            "kind": kind,
            "depends_on": list(dict.fromkeys(step.name for step in dependencies)),
            "source": source_step and source_step.name,
            "subflow": None,
            "queue": spec["queue"] or own_queue.lower(),
        }
        if kind != "map" and spec["when_item_exhausted"] != "fail":
            raise DefinitionError(f"{owner} has no items, so when_item_exhausted= means nothing.")
        if spec.get("batch") is None:
            spec.pop("batch", None)
        spec |= limit_spec(spec["limit"], self._limits, owner)
        _check_condition_keys(cast(StepSpec, spec), owner)
        return cast(StepSpec, spec)

    def _find(self, dependency: Dependency, owner: str) -> Step:
        matches = self.steps_meant_by(dependency)
        if len(matches) == 1:
            return matches[0]
        dependency = identity_of(dependency)
        name = getattr(dependency, "__name__", None) or getattr(dependency, "name", dependency)
        if matches:
            names = ", ".join(step.name for step in matches)
            raise DefinitionError(f'{owner} depends on "{name}", which is {names}. Use a name.')
        raise DefinitionError(
            f'{owner} depends on "{name}", which is no step of flow "{self.name}" so far. '
            f"Define a step before its dependents. {choices(str(name), self.steps)}"
        )


def _levels(
    flow: FlowDefinition, next_level: Callable[[FlowDefinition], Collection[FlowDefinition]]
) -> list[set[FlowDefinition]]:
    """The levels of flows that lie beyond this one, going up or going down."""
    levels, level = [], {flow}
    while level := {each for flow in level for each in next_level(flow)}:
        levels.append(level)
    return levels


def _check_condition_keys(step: StepSpec, owner: str) -> None:
    if not step["depends_on"] or not has_condition(step):
        return
    known = [*step["depends_on"], "run"]
    for option, pattern in (("if_", step["if_"]), ("if_not", step["if_not"])):
        if pattern is not None and not isinstance(pattern, dict):
            raise DefinitionError(
                f'{owner}: {option}= takes a dict by dependency, such as {{"{known[0]}": ...}}.'
            )
        for key in pattern or ():
            if key not in known:
                raise DefinitionError(
                    f'{owner}: {option}= looks at "{key}", which is neither a dependency nor '
                    f'"run", the run\'s input. {choices(key, known)}'
                )
