"""Mocks for the steps of a flow and of its subflows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pgflowq.api.internals import parts_of
from pgflowq.api.task import Task
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.handler import Handler
from pgflowq.definitions.step import Step
from pgflowq.errors import DefinitionError
from pgflowq.suggestions import choices


def mocks_by_step(flow: FlowDefinition, mocks: Mapping[Any, Any]) -> dict[Step, Any]:
    """Resolve the keys of `run(mocks=...)` to steps."""
    by_step = {step: mock for key, mock in mocks.items() for step in _steps_for_key(flow, key)}
    for step in by_step:
        if subflow := step.spec["subflow"]:
            child = next(each for each in flow.with_subflows() if each.name == subflow)
            raise DefinitionError(
                f'step "{step.name}" is a subflow, which has no handler to replace. Mock its '
                f'steps, such as "{subflow}.{next(iter(child.steps))}".'
            )
    return by_step


def mock_handler(mock: Any, step: Step) -> Handler:
    """A handler that raises an exception, calls a function, or returns anything else."""
    is_error = issubclass(mock if isinstance(mock, type) else type(mock), BaseException)

    def constant(*args: Any, **kwargs: Any) -> Any:
        if is_error:
            raise mock
        return mock

    return Handler(constant if is_error or not callable(mock) else mock, f'step "{step.name}"')


def _steps_for_key(flow: FlowDefinition, key: object) -> list[Step]:
    """A key is a step of the flow by name, `"flow.step"`, a function or a Step."""
    named = {step.name: step for step in flow.all_steps()} | {
        f"{each.name}.{step.name}": step
        for each in flow.with_subflows()
        for step in each.all_steps()
    }
    if isinstance(key, str) and key in named:
        return [named[key]]
    key = parts_of(key)[1].steps[key.name] if isinstance(key, Task) else key
    steps = [s for s in named.values() if key is s or (s.handler and key == s.handler.function)]
    if not steps:
        name = str(getattr(key, "__name__", key))
        raise DefinitionError(
            f'mocks= names "{name}", which is no step of flow "{flow.name}" or of its subflows. '
            + choices(name, (known for known in named if not known.startswith(f"{flow.name}.")))
        )
    return steps
