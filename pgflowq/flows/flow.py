"""A flow: a graph of steps, built by decorators and checked as it is built."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast, overload

from pydantic_core import to_json

from pgflowq.errors import DefinitionError, PayloadError, choices
from pgflowq.flows import environments, signals, starting
from pgflowq.flows.binding import TaskBinding
from pgflowq.flows.graph import Graph, Kind, StepSpec, has_condition
from pgflowq.flows.handler import Handler, UnresolvedAnnotation, may_be_array
from pgflowq.flows.options import (
    DEFAULTS,
    Dependency,
    Duration,
    GraphOptions,
    MapOptions,
    StepOptions,
    SubflowOptions,
    TaskOptions,
    check_name,
    checked_options,
)
from pgflowq.flows.run import Run
from pgflowq.flows.starting import StartOptions
from pgflowq.flows.step import Step

if TYPE_CHECKING:
    from pgflowq.flows.app import App

F = TypeVar("F", bound=Callable[..., Any])
Outputs = dict[str, Any]

_LONGEST_RETRY_DELAY = 3600.0
# The engine recurses for each level, and PostgreSQL's default stack can run out at about 70.
_DEEPEST_SUBFLOW = 50


class Flow:
    """Made by `app.flow(...)`."""

    def __init__(self, app: App, name: str, step_queues: bool, defaults: Mapping[str, Any]) -> None:
        self.name = name
        self._app = app
        self._step_queues = step_queues
        self._defaults = defaults
        self._steps: dict[str, Step] = {}
        self._failure_step: Step | None = None
        self._specs: dict[str, StepSpec] = {}
        self._names_by_lower_case: dict[str, str] = {}
        self._parents: set[Flow] = set()
        self._children: set[Flow] = set()

    @overload
    def step(self, function: F, /) -> F: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> Callable[[F], F]: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function a step. It runs once its dependencies are resolved."""
        return self._decorator(function, "single", options, StepOptions)

    def map(
        self, first: Dependency = None, /, over: Dependency = None, **options: Unpack[MapOptions]
    ) -> Callable[[F], F]:
        """Make a function a step that runs for each item of `over`'s output, or of the input."""
        # A bare `@flow.map` passes its handler where `@flow.map(step)` passes the source.
        if over is None and (options or not callable(first) or self._matches(first)):
            first, over = None, first
        decorator: Callable[[F], F] = self._decorator(first, "map", options, MapOptions, over)
        return decorator

    @overload
    def on_failure(self, function: F, /) -> F: ...
    @overload
    def on_failure(self, /, **options: Unpack[TaskOptions]) -> Callable[[F], F]: ...
    def on_failure(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function the handler that runs once when a run fails or is cancelled."""
        if self._failure_step:
            raise DefinitionError(
                f'flow "{self.name}" already has the failure handler "{self._failure_step.name}". '
                "Call the second function from the first."
            )
        return self._decorator(function, "failure", options, TaskOptions)

    def subflow(
        self,
        child: Flow,
        *,
        input: Dependency = None,
        over: Dependency = None,
        **options: Unpack[SubflowOptions],
    ) -> Step:
        """Run another flow as a step, or once for each item of `over`.

        Its input is the output of `input`, which defaults to the only dependency. With no
        dependency, or `"run"` for either argument, it reads this run's input.
        """
        if not isinstance(child, Flow) or child._app is not self._app:
            raise DefinitionError(f"subflow() takes a flow of the same app, not {child!r}.")
        name = options.get("name", child.name)
        owner = f'step "{name}"'
        if self in child._with_subflows():
            raise DefinitionError(f'{owner} would make flow "{self.name}" run itself.')
        depth = _levels(self, lambda f: f._parents) + 1 + _levels(child, lambda f: f._children)
        if depth > _DEEPEST_SUBFLOW:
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
        source = over or input or next(iter(dependencies), None)
        spec = self._spec(name, "single" if over is None else "map", checked, source)
        spec.update({"subflow": child.name, "queue": None, "limit": None, "interruptible": True})
        self._children.add(child)
        child._parents.add(self)
        return self._add(Step(self, spec, child=child))

    def wait_for(
        self, name: str, *, timeout: Duration | None = None, **options: Unpack[GraphOptions]
    ) -> Step:
        """Add a step that holds no worker and completes with the payload of `run.signal(name)`."""
        owner = f'step "{name}"'
        checked = checked_options(options, GraphOptions, owner)
        checked |= checked_options({"timeout": timeout}, StepOptions, owner)
        spec = self._spec(name, "wait", checked)
        spec.update({"queue": None, "limit": None})
        return self._add(Step(self, spec))

    def start(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run."""
        return self.start_many([input], **options)[0]

    def start_many(
        self, inputs: Iterable[Any], **options: Unpack[StartOptions]
    ) -> list[Run[Outputs]]:
        """Start a run for each input, in one transaction."""
        return self._runs(starting.start(self, inputs, options))

    async def astart(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run without blocking the event loop."""
        return self._runs(await starting.astart(self, [input], options))[0]

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"

    def _runs(self, run_ids: list[str]) -> list[Run[Outputs]]:
        return [Run(self._app._client, run_id, self._typed_outputs) for run_id in run_ids]

    def _typed_outputs(self, outputs: Outputs) -> Outputs:
        """A run's output, with each value as its step's return annotation where it fits that."""
        for name, output in outputs.items():
            if step := self._steps.get(name):
                with suppress(PayloadError):
                    outputs[name] = step.output_reader(to_json(output))
        return outputs

    def _all_steps(self) -> list[Step]:
        return [*self._steps.values(), *filter(None, [self._failure_step])]

    def _step(self, name: str) -> Step:
        if self._failure_step and self._failure_step.name == name:
            return self._failure_step
        return self._steps[name]

    def _graph(self) -> Graph:
        if not self._steps:
            raise DefinitionError(f'flow "{self.name}" has no steps. Add one with @flow.step().')
        if self._failure_step:
            self._failure_step.spec["depends_on"] = list(self._steps)
        for step in self._all_steps():
            if step.handler:
                # Binding also raises what a forward reference has put off.
                step.spec["needs"] = sorted(step.binding.needed_outputs)
                if isinstance(step.binding, TaskBinding):
                    step.spec["arguments"] = step.binding.signature
            elif step.spec["kind"] == "wait" and (schemas := signals.payload_schemas(step)):
                step.spec["payload_schemas"] = schemas
        graph: Graph = {"name": self.name, "steps": [step.spec for step in self._all_steps()]}
        if self._app._environments:
            graph["environments"] = environments.overrides_of(self)
        return graph

    def _with_subflows(self) -> list[Flow]:
        """This flow and all that it runs, each after those that it runs."""
        children = [step.child for step in self._steps.values() if step.child]
        return list(dict.fromkeys([*(f for c in children for f in c._with_subflows()), self]))

    def _decorator(
        self,
        function: Any,
        kind: Kind,
        options: Mapping[str, Any],
        allowed: type,
        source: Dependency = None,
    ) -> Any:
        def decorate(function: F) -> F:
            self._add_handler(function, kind, options, allowed, source)
            return function

        return decorate if function is None else decorate(function)

    def _add_handler(
        self,
        function: Callable[..., Any],
        kind: Kind,
        options: Mapping[str, Any],
        allowed: type,
        source: Dependency = None,
        takes_arguments: bool = False,
    ) -> Step:
        if not callable(function):
            raise DefinitionError(f"{function!r} is no function. To name a step, use name=.")
        name = options.get("name", getattr(function, "__name__", None))
        owner = f'{"task" if takes_arguments else "step"} "{name}"'
        checked = checked_options(options, allowed, owner)
        if kind == "failure":
            checked |= {"depends_on": list(self._steps), "when_exhausted": "fail"}
        step = Step(
            self,
            self._spec(name, kind, checked, source),
            Handler(function, owner),
            retry_on=checked.get("retry_on", self._defaults.get("retry_on")),
            takes_arguments=takes_arguments,
        )
        with suppress(UnresolvedAnnotation):
            _ = step.binding
        return self._add(step)

    def _add(self, step: Step) -> Step:
        if step.spec["kind"] == "failure":
            self._failure_step = step
        else:
            self._steps[step.name] = step
            self._specs[step.name] = step.spec
        self._names_by_lower_case[step.name.lower()] = step.name
        self._app._client.forget_versions()
        return step

    def _spec(
        self, name: str, kind: Kind, options: Mapping[str, Any], source: Dependency = None
    ) -> StepSpec:
        check_name(name, "step")
        owner = f'step "{name}"'
        if taken := self._names_by_lower_case.get(name.lower()):
            raise DefinitionError(
                f'flow "{self.name}" already has a step "{taken}". Pass another name=.'
            )
        source_step = None if source in (None, "run") else self._find(source, owner)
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
        if spec["limit"] is not None and spec["limit"] not in self._app._limits:
            raise DefinitionError(
                f'{owner} names the limit "{spec["limit"]}". Declare it first with app.limit(). '
                + choices(str(spec["limit"]), self._app._limits)
            )
        _check_condition_keys(cast(StepSpec, spec), owner)
        return cast(StepSpec, spec)

    def _matches(self, dependency: Any) -> list[Step]:
        """The steps that a dependency may mean. Other decorators may have wrapped a function."""

        def steps_of(meant: object) -> list[Step]:
            return [
                step
                for step in self._steps.values()
                if meant in (step, step.handler and step.handler.function, step.child)
            ]

        if isinstance(dependency, str) and dependency in self._steps:
            return [self._steps[dependency]]
        return steps_of(dependency) or steps_of(inspect.unwrap(dependency, stop=steps_of))

    def _find(self, dependency: Dependency, owner: str) -> Step:
        matches = self._matches(dependency)
        if len(matches) == 1:
            return matches[0]
        name = getattr(dependency, "__name__", None) or getattr(dependency, "name", dependency)
        if matches:
            names = ", ".join(step.name for step in matches)
            raise DefinitionError(f'{owner} depends on "{name}", which is {names}. Use a name.')
        raise DefinitionError(
            f'{owner} depends on "{name}", which is no step of flow "{self.name}" so far. '
            f"Define a step before its dependents. {choices(str(name), self._steps)}"
        )


def _levels(flow: Flow, next_level: Callable[[Flow], set[Flow]]) -> int:
    """How many levels of flows lie beyond this one, going up or going down."""
    count, level = 0, {flow}
    while level := {each for flow in level for each in next_level(flow)}:
        count += 1
    return count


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
