"""Turns a handler's wait into a call for pgflowq.start_checkpoints, and its end into a result."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json, to_json

from pgflowq.client.starting import encoded_inputs
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.checkpointing import ChildRuns, FlowOrTask, Signal, Wait
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.errors import DefinitionError, PayloadError, RunCancelled, RunFailed, WaitTimeout
from pgflowq.payloads.limits import PayloadLimits, too_large
from pgflowq.worker.execution.replay import Stored


def child_flow(name: str, runs: ChildRuns, app: AppDefinition) -> FlowDefinition:
    flow = getattr(runs.flow_or_task, "_definition", None)
    if not isinstance(flow, FlowDefinition) or app.flows.get(flow.name) is not flow:
        raise DefinitionError(
            f'"{name}" takes a flow or task of this app, not {runs.flow_or_task!r}.'
        )
    flow.check_can_be_child(f'"{name}"')
    return flow


def child_inputs(
    name: str, flow: FlowDefinition, runs: ChildRuns, limits: PayloadLimits
) -> list[bytes]:
    """The children's inputs as JSON, once they have passed the checks of a start."""
    if isinstance(runs.inputs, str | bytes | dict):
        raise PayloadError(f'"{name}" takes a list of inputs, not a {type(runs.inputs).__name__}.')
    if len(inputs := list(runs.inputs)) > limits.max_map_width:
        raise PayloadError(
            f'"{name}" has {len(inputs):,} inputs, and the limit (max_map_width) is '
            f"{limits.max_map_width:,}."
        )
    if any(step.takes_arguments for step in flow.steps.values()):
        inputs = [{} if input is None else input for input in inputs]
        if any(isinstance(input, tuple | list | str | int | float) for input in inputs):
            raise PayloadError(
                f'"{name}" runs a task, whose input is a dict of its arguments by name.'
            )
    encoded = encoded_inputs(flow, inputs, limits)
    if sum(map(len, encoded)) > limits.max_payload_bytes:
        raise too_large(f'the list of inputs of "{name}"', limits.max_payload_bytes)
    return encoded


def encode_call(name: str, wait: Wait, inputs: list[bytes] | None = None, **more: int) -> bytes:
    """Child runs that exist already need no `inputs`."""
    seconds = None if isinstance(wait, ChildRuns) else wait.seconds
    call = to_json({"name": name, "kind": wait.kind, "seconds": seconds, **more})
    return call if inputs is None else b'%b,"inputs":[%b]}' % (call[:-1], b",".join(inputs))


def child_result(flow_or_task: FlowOrTask[Any], outputs: dict[str, Any]) -> Any:
    """What `get` would return for a run of it with these outputs."""
    return flow_or_task._result(outputs)


def result_of(name: str, wait: Wait, stored: Stored) -> Any:
    """Return, or raise, what the handler gets from a wait that has ended."""
    value = from_json(stored.value or "null")
    if isinstance(wait, Signal) and stored.status == "failed":
        raise WaitTimeout(f'The signal "{name}" did not come in time.')
    if not isinstance(wait, ChildRuns):
        return value
    if stored.status == "completed":
        return [child_result(wait.flow_or_task, outputs) for outputs in value]
    if "refusal" in value:
        raise PayloadError(f'"{name}" failed, because {value["refusal"]}.')
    if value["status"] == "cancelled":
        raise RunCancelled(f'Run {value["run_id"]} of "{name}" was cancelled.')
    failure = RunFailed(value["step"], value["error"], value["traceback"])
    failure.add_note(f'It is run {value["run_id"]} of "{name}".')
    raise failure
