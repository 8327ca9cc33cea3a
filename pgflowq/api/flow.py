"""`Flow`: a graph of steps, built by decorators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

from pgflowq.client import starting
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.client.starting import StartOptions
from pgflowq.definitions.flow import FlowDefinition, Outputs
from pgflowq.definitions.graph import Kind
from pgflowq.definitions.options import (
    Dependency,
    Duration,
    GraphOptions,
    MapOptions,
    StepOptions,
    SubflowOptions,
    TaskOptions,
)
from pgflowq.definitions.step import Step
from pgflowq.errors import DefinitionError

F = TypeVar("F", bound=Callable[..., Any])


class Flow:
    """Made by `app.flow(...)`."""

    def __init__(self, client: Client, definition: FlowDefinition) -> None:
        self.name = definition.name
        self._client = client
        self._definition = definition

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
        if over is None and (
            options or not callable(first) or self._definition.steps_meant_by(first)
        ):
            first, over = None, first
        decorator: Callable[[F], F] = self._decorator(first, "map", options, MapOptions, over)
        return decorator

    @overload
    def on_failure(self, function: F, /) -> F: ...
    @overload
    def on_failure(self, /, **options: Unpack[TaskOptions]) -> Callable[[F], F]: ...
    def on_failure(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function the handler that runs once when a run fails or is cancelled."""
        if existing := self._definition.failure_step:
            raise DefinitionError(
                f'flow "{self.name}" already has the failure handler "{existing.name}". '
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
        if not isinstance(child, Flow) or child._client is not self._client:
            raise DefinitionError(f"subflow() takes a flow of the same app, not {child!r}.")
        return self._definition.add_subflow(child._definition, child, input, over, options)

    def wait_for(
        self, name: str, *, timeout: Duration | None = None, **options: Unpack[GraphOptions]
    ) -> Step:
        """Add a step that holds no worker and completes with the payload of `run.signal(name)`."""
        return self._definition.add_wait(name, timeout, options)

    def start(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run."""
        return self.start_many([input], **options)[0]

    def start_many(
        self, inputs: Iterable[Any], **options: Unpack[StartOptions]
    ) -> list[Run[Outputs]]:
        """Start a run for each input, in one transaction."""
        return self._runs(starting.start(self._client, self._definition, inputs, options))

    async def astart(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run without blocking the event loop."""
        return self._runs(await starting.astart(self._client, self._definition, [input], options))[
            0
        ]

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"

    def _runs(self, run_ids: list[str]) -> list[Run[Outputs]]:
        return [self._client.run(run_id, self._definition.typed_outputs) for run_id in run_ids]

    def _decorator(
        self,
        function: Any,
        kind: Kind,
        options: Mapping[str, Any],
        allowed: type,
        source: Dependency = None,
    ) -> Any:
        def decorate(function: F) -> F:
            self._definition.add_handler(function, kind, options, allowed, source)
            return function

        return decorate if function is None else decorate(function)
