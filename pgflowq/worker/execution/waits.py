"""Turns a handler's wait into a call for pgflowq.start_checkpoints, and its end into a result."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json, to_json

from pgflowq.client.starting import encoded_inputs
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.checkpointing import ChildRuns, FlowOrTask, Signal, Wait
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.errors import DefinitionError, PayloadError, RunCancelled, RunFailed, WaitTimeout
from pgflowq.payloads.limits import PayloadLimits, too_large
from pgflowq.worker.execution.replay import Stored, other_call


@dataclass(slots=True)
class OpenWait:
    """A wait that has not ended. One of asyncio's timeouts has the `kind` `timeout`."""

    name: str
    kind: str
    inside: list[str] | None
    deadline: float | None = None
    """By `time.monotonic`. A duration is the same on every clock, so the worker can measure it."""
    until: datetime | None = None
    is_new: bool = True
    """False if the database has it open already."""
    runs: dict[str, int] = field(default_factory=dict)
    """With `inputs`, what pgflowq.create_child_runs needs, unless the runs exist already."""
    inputs: list[bytes] | None = None

    def encode(self) -> bytes:
        seconds = None if self.deadline is None else max(self.deadline - time.monotonic(), 0)
        until = self.until and self.until.astimezone(UTC)
        members = {"name": self.name, "kind": self.kind, "inside": self.inside}
        call = to_json({**members, "seconds": seconds, "until": until, **self.runs})
        if self.inputs is None:
            return call
        return b'%b,"inputs":[%b]}' % (call[:-1], b",".join(self.inputs))


def open_wait(name: str, wait: Wait, inside: list[str] | None, stored: Stored | None) -> OpenWait:
    opened = OpenWait(name, wait.kind, inside, is_new=not stored or stored.status != "started")
    if isinstance(wait, ChildRuns):
        opened.runs["is_many"] = wait.is_many
        return opened
    # After a retry, a sleep ends when it would have, and a timeout is counted anew.
    is_counting = not opened.is_new or wait.kind == "sleep"
    end = stored.seconds_left if stored and is_counting else wait.end
    if isinstance(end, datetime):
        opened.until = end
    elif end is not None:
        opened.deadline = time.monotonic() + end
    return opened


def child_flow(name: str, runs: ChildRuns, app: AppDefinition) -> FlowDefinition:
    flow = _definition_of(runs.flow_or_task)
    if flow is None or app.flows.get(flow.name) is not flow:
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
    if _is_task(flow):
        inputs = [{} if input is None else input for input in inputs]
        if any(isinstance(input, tuple | list | str | int | float) for input in inputs):
            raise PayloadError(
                f'"{name}" runs a task, whose input is a dict of its arguments by name.'
            )
    encoded = encoded_inputs(flow, inputs, limits)
    if sum(map(len, encoded)) > limits.max_payload_bytes:
        raise too_large(f'the list of inputs of "{name}"', limits.max_payload_bytes)
    return encoded


def child_result(name: str, flow_or_task: FlowOrTask[Any], outputs: dict[str, Any]) -> Any:
    """What `get` would return for a run of it with these outputs."""
    if (flow := _definition_of(flow_or_task)) and _is_task(flow) and outputs:
        if len(outputs) > 1:
            raise DefinitionError(
                f'"{name}" has stored the result of a flow, and is now given the task '
                f'"{flow.name}". Give the new call another name.'
            )
        # The output is stored under the name that the task had then.
        outputs = dict(zip(flow.steps, outputs.values(), strict=True))
    return flow_or_task._result(outputs)


def check_same_call(runs: ChildRuns, stored: Stored) -> None:
    """Refuse to take what `run_many` has started for the result of `run`, or the reverse."""
    if stored.is_many is (not runs.is_many):
        calls = ("run_many", "run") if stored.is_many else ("run", "run_many")
        raise other_call(stored.name, *calls)


def result_of(wait: Wait, stored: Stored) -> Any:
    """Return, or raise, what the handler gets from a wait that has ended."""
    name, value = stored.name, from_json(stored.value or "null")
    if isinstance(wait, Signal) and stored.status == "failed":
        raise WaitTimeout(f'The signal "{name}" did not come in time.')
    if not isinstance(wait, ChildRuns):
        return value
    if stored.status == "completed":
        if len(value) > 1:
            check_same_call(wait, stored._replace(is_many=True))
        return [child_result(name, wait.flow_or_task, outputs) for outputs in value]
    if "refusal" in value:
        raise PayloadError(f'"{name}" failed, because {value["refusal"]}.')
    if value["status"] == "cancelled":
        raise RunCancelled(f'Run {value["run_id"]} of "{name}" was cancelled.')
    failure = RunFailed(value["step"], value["error"], value["traceback"])
    failure.add_note(f'It is run {value["run_id"]} of "{name}".')
    raise failure


def _definition_of(flow_or_task: object) -> FlowDefinition | None:
    flow = getattr(flow_or_task, "_definition", None)
    return flow if isinstance(flow, FlowDefinition) else None


def _is_task(flow: FlowDefinition) -> bool:
    return any(step.takes_arguments for step in flow.steps.values())
