"""`Flow`: a graph of steps, built by decorators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

from pgflowq.client import starting
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.client.starting import StartManyOptions, StartOptions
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
    """A graph of steps, made by `App.flow`. Each start of it is a `Run`.

    A step starts once each of its dependencies has completed or been skipped. A run's output is a
    dict of the outputs of the completed steps on which no other depends.

    Attributes:
        name: The flow's name.

    Example:
        ```python
        report = app.flow("report")

        @report.step
        def pages(site: str) -> list[str]: ...

        @report.map(over=pages)
        def words(page: str) -> int: ...

        @report.step(depends_on=[words])
        def total(words: list[int]) -> int:
            return sum(words)

        report.start("example.com").get(timeout=60)  # {"total": ...}
        ```
    """

    def __init__(self, client: Client, definition: FlowDefinition) -> None:
        self.name = definition.name
        self._client = client
        self._definition = definition

    @overload
    def step(self, function: F, /) -> F: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> Callable[[F], F]: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function a step, as `@flow.step` or `@flow.step(**options)`.

        A parameter that is named after a dependency gets that step's output. One annotated
        `Input[T]` gets the run's input, and one annotated `Context` gets the context. In a step
        with no dependencies, the one remaining parameter gets the run's input too.

        A Celery task can be the handler, as in `flow.step(max_attempts=5)(task)`. It keeps its
        `max_retries` and time limits, unless the step sets `max_attempts` or `timeout`.
        `self.retry()` fails the attempt, and sends nothing.

        Args:
            function: The handler: a `def` or `async def` function, or a Celery task.
            **options: Such as `depends_on`, `max_attempts`, `timeout` and `if_`. See `StepOptions`.

        Returns:
            The function unchanged, or a decorator if no function is given.

        Raises:
            DefinitionError: An option is wrong, or nothing provides a required parameter.
        """
        return self._decorator(function, "single", options, StepOptions)

    def map(
        self, first: Dependency = None, /, over: Dependency = None, **options: Unpack[MapOptions]
    ) -> Callable[[F], F]:
        """Make a function a step that runs once for each item of a list.

        The handler's first parameter that is no `Context` or `Input` gets the item. Each item is
        retried alone, and the step's output is the list of results in the items' order. With
        `batch=`, one task gets a list of items and returns a list of as many results. As with
        `step`, the handler may be a Celery task.

        Args:
            first: The same as `over`, given by position.
            over: The step whose output is the list. The default is the run's input.
            **options: Those of a step, `batch` and `when_item_exhausted`. See `MapOptions`.

        Returns:
            A decorator, which returns its function unchanged.

        Raises:
            DefinitionError: An option is wrong, or `over` is annotated to return no list.
        """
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
        """Make a function the flow's failure handler, which runs when a run fails or is cancelled.

        It runs once, as a task with its own retries, and the run stays failed or cancelled. It can
        take any step's output by name, as an optional parameter. `ctx.error` says what happened.

        Args:
            function: The handler, a `def` or `async def` function.
            **options: Such as `max_attempts` and `timeout`. See `TaskOptions`.

        Returns:
            The function unchanged, or a decorator if no function is given.

        Raises:
            DefinitionError: The flow already has a failure handler, or an option is wrong.
        """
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
        """Add a step that runs another flow, once or for each item of a list.

        The step's output is the child run's. A child that fails or is cancelled exhausts the step,
        and a parent that stops cancels its children.

        Args:
            child: Another flow of the same app.
            input: The step whose output is the child's input, or `"run"` for this run's input. The
                default is the only dependency, or the run's input if there is none.
            over: In place of `input`, the step whose output is a list of inputs, or `"run"`.
            **options: Such as `name` and `depends_on`. See `SubflowOptions`.

        Returns:
            The step, to name in another's `depends_on`.

        Raises:
            DefinitionError: The child is another app's, the flow would run itself, subflows would
                nest over 128 deep, or an option is wrong.
        """
        if not isinstance(child, Flow) or child._client is not self._client:
            raise DefinitionError(f"subflow() takes a flow of the same app, not {child!r}.")
        return self._definition.add_subflow(child._definition, child, input, over, options)

    def wait_for(
        self, name: str, *, timeout: Duration | None = None, **options: Unpack[GraphOptions]
    ) -> Step:
        """Add a step that waits for a signal, and holds no worker while it does.

        Args:
            name: The step's name. `run.signal(name, payload)` completes it, and the payload is its
                output.
            timeout: How long it waits from its start, after which it follows `when_exhausted`. The
                default is for ever.
            **options: Such as `depends_on` and `when_exhausted`. See `GraphOptions`.

        Returns:
            The step, to name in another's `depends_on`.

        Raises:
            DefinitionError: The name is invalid or taken, or an option is wrong.
        """
        return self._definition.add_wait(name, timeout, options)

    def start(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run, and return without waiting for it.

        Args:
            input: The run's input: anything that pydantic can write as JSON.
            **options: `connection`, `idempotency_key`, `start_delay`, `eta`, `expires`, `priority`,
                `labels`, and a selection of steps. See `StartOptions`.

        Returns:
            The run. Its `get` waits for the outputs, by step name.

        Raises:
            PayloadError: The input does not fit JSON, a limit or a step's annotation.
            DefinitionError: An option is wrong.
            DatabaseUnavailable: PostgreSQL cannot be reached.
        """
        return self.start_many([input], **options)[0]

    def start_many(
        self, inputs: Iterable[Any], **options: Unpack[StartManyOptions]
    ) -> list[Run[Outputs]]:
        """Start a run for each input, in one transaction.

        Args:
            inputs: The runs' inputs.
            **options: As for `start`, for all the runs, and `idempotency_keys`, with one key for
                each input. See `StartManyOptions`.

        Returns:
            The runs, in the order of their inputs.

        Raises:
            PayloadError: An input does not fit. No run is started then.
        """
        return self._runs(starting.start(self._client, self._definition, inputs, options))

    async def astart(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Outputs]:
        """Start a run without blocking the event loop. It is otherwise the same as `start`.

        Args:
            input: The run's input.
            **options: As for `start`. The `connection` may be an async one.

        Returns:
            The run. Await its `aget` for the outputs.
        """
        run_ids = await starting.astart(self._client, self._definition, input, options)
        return self._runs(run_ids)[0]

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"

    def _runs(self, run_ids: list[str]) -> list[Run[Outputs]]:
        return [self._client.run(run_id, self._result, self._definition) for run_id in run_ids]

    def _result(self, outputs: Outputs) -> Outputs:
        return self._definition.typed_outputs(outputs)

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
