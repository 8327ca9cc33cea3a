"""Named overrides of input values and step options.

They are stored with a flow's graph, so a release freezes them and a caller without the code has
them too. A run whose options are overridden runs a version of its own, derived from that graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, cast

from pydantic_core import from_json, to_json

from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.graph import Graph, Overrides, StepSpec
from pgflowq.definitions.keys import with_lanes
from pgflowq.definitions.limits import Limits, limit_spec
from pgflowq.definitions.options import Duration, LimitOption, check_label, checked_options, listed
from pgflowq.errors import DefinitionError
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits
from pgflowq.suggestions import choices

_INPUT_LIMITS = PayloadLimits(65_536, 32, 0, 0)


class StepOverrides(TypedDict, total=False):
    """The options of a step that an environment can override. `HandlerOptions` describes each."""

    max_attempts: int
    base_delay: Duration
    max_delay: Duration
    backoff: Literal["exponential", "fixed"]
    timeout: Duration | None
    start_delay: Duration | None
    interruptible: bool
    queue: str
    limit: LimitOption


@dataclass(frozen=True)
class Declaration:
    """One call of `app.environment`. With no `flows`, it is for all of the app's."""

    environment: str
    flows: list[str]
    input: dict[str, Any]
    options: dict[str, Any]
    steps: dict[str, dict[str, Any]]


def with_overrides(input: bytes, overrides: Mapping[str, Any]) -> bytes:
    """A run's input with an environment's values. Only an object, or null, can take them."""
    if not overrides or not input.startswith((b"{", b"null")):
        return input
    own = b"" if input == b"null" else input[1:-1].strip()
    # The later of two equal keys wins. Parsing the input would round its numbers.
    return b"{%s,%s" % (own, to_json(overrides)[1:]) if own else to_json(overrides)


def make_declaration(
    limits: Limits,
    name: str,
    flows: Sequence[object],
    input: Mapping[str, Any],
    steps: Mapping[str, StepOverrides],
    options: StepOverrides,
) -> Declaration:
    owner = f'environment "{check_label(name, "an environment")}"'
    if not isinstance(input, Mapping):
        raise DefinitionError(f"{owner}: input= takes a dict of values, not {input!r}.")
    if not isinstance(steps, Mapping) or not all(isinstance(s, Mapping) for s in steps.values()):
        raise DefinitionError(
            f'{owner}: steps= takes options by step: {{"load": {{"timeout": 5}}}}'
        )
    return Declaration(
        name,
        [str(getattr(flow, "name", flow)) for flow in listed(flows)],
        from_json(encode(dict(input), f"{owner}: input", _INPUT_LIMITS)),
        _checked(limits, options, owner),
        {step: _checked(limits, given, f'{owner}, step "{step}"') for step, given in steps.items()},
    )


def check_names(
    declarations: list[Declaration],
    all_flows: Mapping[str, FlowDefinition],
    used: list[str | None],
) -> None:
    """Refuse what names no flow, step or environment. `used` are the environments in use."""
    for declared in declarations:
        owner = f'environment "{declared.environment}"'
        for name in declared.flows:
            if name not in all_flows:
                raise DefinitionError(
                    f'{owner} names no flow: "{name}". {choices(name, all_flows)}'
                )
        flows = [all_flows[name] for name in declared.flows or all_flows]
        known = {step.name for flow in flows for step in flow.all_steps() if step.handler}
        for name in declared.steps.keys() - known:
            raise DefinitionError(
                f'{owner} overrides "{name}", which is no step with a handler. '
                + choices(str(name), known)
            )
    names = {declared.environment for declared in declarations}
    for environment in used:
        if names and environment is not None and environment not in names:
            raise undeclared_environment(environment, sorted(names))


def overrides_of(flow: FlowDefinition, declarations: list[Declaration]) -> dict[str, Overrides]:
    """What each of the app's environments changes in a flow. A later declaration wins."""
    environments: dict[str, Overrides] = {}
    for declared in declarations:
        overrides = environments.setdefault(declared.environment, {"input": {}, "steps": {}})
        if declared.flows and flow.name not in declared.flows:
            continue
        overrides["input"] |= {
            key: value for key, value in declared.input.items() if _takes(flow, key)
        }
        for step in flow.all_steps():
            options = _overlaid(declared.options, declared.steps.get(step.name, {}))
            if step.handler and options:
                earlier = overrides["steps"].get(step.name, {})
                overrides["steps"][step.name] = _overlaid(earlier, options)
    return environments


def overridden_queues(graph: Graph) -> set[str]:
    return {
        options["queue"]
        for overrides in graph.get("environments", {}).values()
        for options in overrides["steps"].values()
        if "queue" in options
    }


def derived_graph(graph: Graph, environment: str) -> Graph:
    changes = graph["environments"][environment]["steps"]
    steps = [_changed(step, changes.get(step["name"], {})) for step in graph["steps"]]
    derived: Graph = {**graph, "steps": steps, "environment": environment}
    del derived["environments"]
    return with_lanes(derived)


def _changed(step: StepSpec, options: Mapping[str, Any]) -> StepSpec:
    if "base_delay" in options:
        options = {"max_delay": max(step["max_delay"], options["base_delay"]), **options}
    return cast(StepSpec, _overlaid(step, options))


def _overlaid(options: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Options with later ones on top. `limits` belongs to `limit`, and is replaced with it."""
    kept = {key: value for key, value in options.items() if key != "limits" or "limit" not in later}
    return {**kept, **later}


def _takes(flow: FlowDefinition, key: str) -> bool:
    """A task refuses an argument that it does not have, so it gets only the values for its own."""
    return all(
        any(p.name == key or p.kind is p.VAR_KEYWORD for p in step.handler.parameters)
        for step in flow.steps.values()
        if step.handler and step.takes_arguments
    )


def _checked(limits: Limits, options: StepOverrides, owner: str) -> dict[str, Any]:
    checked = checked_options(options, StepOverrides, owner)
    for option in ("queue", "max_delay"):
        if option in checked and checked[option] is None:
            del checked[option]
    if "limit" in checked:
        checked |= limit_spec(checked["limit"], limits, owner)
    return checked


def undeclared_environment(name: str, declared: list[str]) -> DefinitionError:
    return DefinitionError(
        f'There is no environment "{name}". Declare it with app.environment(). '
        + choices(name, declared)
    )
