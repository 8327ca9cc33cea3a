"""What a signal's payload must fit: the annotations of the steps that will take it.

They are also stored with the flow's graph as plain data, for a sender that lacks the code.
"""

from __future__ import annotations

from types import GenericAlias
from typing import Any

from pgflowq.definitions.binding import StepBinding, annotation_of
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.graph import has_condition
from pgflowq.definitions.step import Step
from pgflowq.payloads.annotations import adapter_for
from pgflowq.payloads.codec import Codec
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
            found = (schema_of(adapter_for(each)) for each in _annotations(flow, step, wait.name))
            schemas[step.name] = [each for each in found if each != ANY]
    return {name: each for name, each in schemas.items() if each}


def payload_codecs(flow: FlowDefinition, name: str) -> list[Codec]:
    """One for each parameter that may get the payload of the signal of this name."""
    name = flow.new_step_names.get(name, name)
    return [
        Codec(annotation, adapter_for(annotation), "payload")
        for step in flow.all_steps()
        if name in step.spec["depends_on"]
        for annotation in _annotations(flow, step, name)
    ]


def _annotations(flow: FlowDefinition, step: Step, dependency: str) -> list[Any]:
    """What the output of a dependency must fit for the step to accept it."""
    if step.handler and isinstance(binding := step.binding, StepBinding):
        return binding.annotations_of(dependency)
    if step.spec["source"] != dependency or not (child := step.spec["subflow"]):
        return []
    inputs = _input_annotations(flow.subflows[child])
    if step.spec["kind"] == "map":
        return [GenericAlias(list, (each,)) for each in inputs or [Any]]
    return inputs


def _input_annotations(flow: FlowDefinition) -> list[Any]:
    """What a subflow's input must fit for the steps that it starts with."""
    annotations: list[Any] = []
    for step in flow.steps.values():
        is_first = not step.spec["depends_on"] and not has_condition(step.spec)
        if is_first and step.handler and isinstance(binding := step.binding, StepBinding):
            annotations += [GenericAlias(list, (each,)) for each in binding.item_annotations]
            annotations += map(annotation_of, binding.required_inputs)
    return annotations
