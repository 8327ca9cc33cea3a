"""`App`: a program's flows, tasks and hooks, and the database that they run on."""

from __future__ import annotations

import inspect
import typing
import uuid
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from pgflowq.api.flow import Flow
from pgflowq.api.task import Task
from pgflowq.api.workflow import Workflow
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.client.states import RunStatus
from pgflowq.db.url import DatabaseUrl
from pgflowq.definitions.app import AppDefinition, ProcessHook
from pgflowq.definitions.context import Context
from pgflowq.definitions.environments import StepOverrides, make_layer
from pgflowq.definitions.flow import Outputs
from pgflowq.definitions.limits import make_limit
from pgflowq.definitions.options import (
    FlowDefaults,
    TaskOptions,
    check_label,
    checked_options,
    positive_integer,
    refuse_unknown,
)
from pgflowq.definitions.workflow import (
    SCHEDULE_OPTIONS,
    CronTaskOptions,
    CronWorkflowOptions,
    IntervalTaskOptions,
    IntervalWorkflowOptions,
)
from pgflowq.errors import DefinitionError, choices
from pgflowq.schedules import declaring, saved

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[[], object])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[None] | AbstractContextManager[Any]])

living_clients: weakref.WeakSet[Client] = weakref.WeakSet()
"""For `pgflowq.testing`, which moves them all to a throwaway database."""


class _TaskDecorator(Protocol):
    """`delay` takes the function's parameters, less a leading Context, and awaits its result."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[Concatenate[Context, P], Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Callable[Concatenate[Context, P], Coroutine[Any, Any, R]]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, P], R], /
    ) -> Task[P, R, Callable[Concatenate[Context, P], R]]: ...
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Callable[P, Coroutine[Any, Any, R]]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, Callable[P, R]]: ...
    @overload
    def __call__(self, /, **options: Unpack[CronTaskOptions]) -> _TaskDecorator: ...
    @overload
    def __call__(self, /, **options: Unpack[IntervalTaskOptions]) -> _TaskDecorator: ...


class App:
    """Connects on first use, and is safe to share across threads and `fork`."""

    def __init__(
        self, database_url: DatabaseUrl | None = None, *, environment: str | None = None
    ) -> None:
        checked = check_label(environment, "an environment") if environment else None
        self._definition = AppDefinition(checked)
        self._client = Client(self._definition, database_url)
        living_clients.add(self._client)

    def flow(
        self, name: str, *, step_queues: bool = False, **defaults: Unpack[FlowDefaults]
    ) -> Flow:
        """Define a flow. With `step_queues`, each of its steps has a queue of its own."""
        checked = checked_options(defaults, FlowDefaults, f'flow "{name}"')
        flow = self._definition.flows[name] = self._definition.new_flow(name, checked, step_queues)
        return Flow(self._client, flow)

    @property
    def task(self) -> _TaskDecorator:
        """Make a function a task, as `@app.task` or `@app.task(...)`."""
        return typing.cast(_TaskDecorator, self._task)

    @overload
    def workflow(
        self, name: str, flow: Flow | Task[..., Any, Any], **options: Unpack[CronWorkflowOptions]
    ) -> Workflow: ...
    @overload
    def workflow(
        self,
        name: str,
        flow: Flow | Task[..., Any, Any],
        **options: Unpack[IntervalWorkflowOptions],
    ) -> Workflow: ...
    def workflow(self, name: str, flow: Flow | Task[..., Any, Any], **options: Any) -> Workflow:
        """Save a way to run a flow: by `cron=`, `every=` so often, or only on demand."""
        flow = flow.flow if isinstance(flow, Task) else flow
        if not isinstance(flow, Flow) or flow._client is not self._client:
            raise DefinitionError(f"workflow() takes a flow or task of this app, not {flow!r}.")
        self._definition.add_workflow(name, flow._definition, options)
        return Workflow(self._client, name, flow)

    def environment(
        self,
        name: str,
        *,
        flows: Sequence[Flow | Task[..., Any, Any] | str] = (),
        input: Mapping[str, Any] = {},
        steps: Mapping[str, StepOverrides] = {},
        **options: Unpack[StepOverrides],
    ) -> None:
        """Declare what differs in an environment, for `flows` or else for all. Calls add up."""
        layer = make_layer(self._definition.limits, name, flows, input, steps, options)
        self._definition.add_environment_layer(layer)

    def limit(self, name: str, *, concurrency: int | None = None, rate: str | None = None) -> None:
        """Declare a limit that holds across all workers for the steps that name it."""
        limit = make_limit(name, concurrency, rate)
        if self._definition.limits.setdefault(name, limit) != limit:
            raise DefinitionError(f'limit "{name}" is declared twice, differently. Keep one.')

    @overload
    def on_process_start(self, function: Hook, /) -> Hook: ...
    @overload
    def on_process_start(
        self, /, *, queues: Sequence[str] | None = ...
    ) -> Callable[[Hook], Hook]: ...
    def on_process_start(
        self, function: Any = None, /, *, queues: Sequence[str] | None = None
    ) -> Any:
        """Call a function in each child before its first task, if its worker serves `queues`."""

        def decorate(function: Hook) -> Hook:
            names = [queues] if isinstance(queues, str) else queues
            self._definition.process_hooks.append(
                ProcessHook(function, frozenset(names) if names else None)
            )
            return function

        return decorate if function is None else decorate(function)

    def around_task(self, hook: Around) -> Around:
        """Wrap every handler in a hook that takes the Context and yields once, where it runs."""
        if inspect.isasyncgenfunction(hook) or inspect.iscoroutinefunction(hook):
            raise DefinitionError(
                "An around_task hook wraps sync handlers too, so it cannot be async. "
                "Write it with a plain def and one yield."
            )
        is_generator = inspect.isgeneratorfunction(hook)
        wrapper: Any = contextmanager(hook) if is_generator else hook  # type: ignore[arg-type]
        self._definition.task_hooks.append(wrapper)
        return hook

    def get_run(self, id: str | uuid.UUID) -> Run[Outputs]:
        """The run with this id. Raises RunNotFound."""
        return self._client.get_run(id)

    def list_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        limit: int = 100,
        *,
        workflow: str | None = None,
    ) -> list[Run[Outputs]]:
        """The newest runs first."""
        if status is not None and status not in (known := typing.get_args(RunStatus)):
            raise DefinitionError(f'No run is "{status}". {choices(status, known)}')
        name = flow.name if isinstance(flow, Flow | Task) else flow
        return self._client.list_runs(name, status, workflow, positive_integer(limit, "limit="))

    def list_workflows(self) -> list[saved.WorkflowState]:
        """The database's workflows by name, with this app's registered if no worker has yet."""
        return declaring.list_workflows(self._client)

    def migrate(self) -> None:
        """Create the schema, or bring it up to date."""
        self._client.database.migrate()

    def configure(self, *, database_url: DatabaseUrl | None) -> None:
        """Use another database from now on."""
        self._client.configure(database_url)

    def close(self) -> None:
        """Close the connections. The next use opens them again."""
        self._client.close()

    def _task(self, function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return lambda function: self._task(function, **options)
        if not callable(function):
            raise DefinitionError(f"{function!r} is no function. To name a task, use name=.")
        name = options.get("name", getattr(function, "__name__", ""))
        flow = self._definition.new_flow(name, {"queue": "default"})
        refuse_unknown(options, [*TaskOptions.__annotations__, *SCHEDULE_OPTIONS], f'task "{name}"')
        own = {key: value for key, value in options.items() if key not in SCHEDULE_OPTIONS}
        step = flow.add_handler(function, "single", own, TaskOptions, takes_arguments=True)
        if schedule := {key: options[key] for key in options.keys() - own.keys()}:
            self._definition.add_workflow(name, flow, schedule)
        self._definition.flows[name] = flow
        return Task(Flow(self._client, flow), step, function)
