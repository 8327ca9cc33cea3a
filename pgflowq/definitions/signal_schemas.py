"""What a signal's payload must fit, as plain data that is stored with the flow's graph."""

from __future__ import annotations

from inspect import Parameter
from typing import Any

from pgflowq.definitions.binding import StepBinding
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.graph import has_condition
from pgflowq.definitions.step import Step
from pgflowq.payloads.portable_schemas import ANY, Schema, schema_of


def payload_schemas(flow: FlowDefinition, wait: Step) -> dict[str, list[Schema]]:
    """What the payload of a wait's signal must fit, by the name of the step that takes it."""
    steps = flow.steps.values()
    earlier = {wait.name}
    for step in reversed(steps):
        if step.name in earlier:
            earlier.update(step.spec["depends_on"])
    # An unmet condition may keep the steps after it from running, whatever their annotations.
    uncertain: set[str] = set()
    schemas: dict[str, list[Schema]] = {}
    for step in steps:
        spec = step.spec
        if uncertain.intersection(spec["depends_on"]):
            uncertain.add(step.name)
            continue
        if step.name not in earlier and has_condition(spec) and spec["when_unmet"] != "skip":
            uncertain.add(step.name)
        if wait.name in spec["depends_on"]:
            schemas[step.name] = [
                each for each in _output_schemas(flow, step, wait.name) if each != ANY
            ]
    return {name: each for name, each in schemas.items() if each}


def _output_schemas(flow: FlowDefinition, step: Step, dependency: str) -> list[Schema]:
    """What the output of a dependency must fit for the step to accept it."""
    item, schemas = None, []
    if step.handler and isinstance(binding := step.binding, StepBinding):
        item = binding.item
        if taker := next((p for p in binding.dependencies if p.name == dependency), binding.rest):
            schemas.append(_schema(step, taker))
    if step.spec["source"] != dependency:
        return schemas
    sources = _input_schemas(flow.subflows[child]) if (child := step.spec["subflow"]) else []
    if item:
        sources.append(_schema(step, item))
    if step.spec["kind"] == "map":
        sources = [_list_of(each) for each in sources or [ANY]]
    return schemas + sources


def _input_schemas(flow: FlowDefinition) -> list[Schema]:
    """What a subflow's input must fit for the steps that it starts with."""
    schemas: list[Schema] = []
    for step in flow.steps.values():
        is_first = not step.spec["depends_on"] and not has_condition(step.spec)
        if is_first and step.handler and isinstance(binding := step.binding, StepBinding):
            schemas += [_list_of(_schema(step, binding.item))] if binding.item else []
            schemas += [_schema(step, parameter) for parameter in binding.required_inputs]
    return schemas


def _schema(step: Step, parameter: Parameter) -> Schema:
    assert step.handler
    annotation: Any = parameter.annotation
    if parameter.default is None:
        annotation = annotation | None
    return schema_of(step.handler.adapter(annotation))


def _list_of(items: Schema) -> Schema:
    return {"type": "list", "items_schema": items}
