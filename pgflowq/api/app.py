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
from pgflowq.api.limit import Limit
from pgflowq.api.task import Task
from pgflowq.api.workflow import Workflow
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.client.states import RunStatus
from pgflowq.db.url import DatabaseUrl
from pgflowq.definitions.app import AppDefinition, ProcessHook
from pgflowq.definitions.context import Context
from pgflowq.definitions.environments import StepOverrides, make_declaration
from pgflowq.definitions.flow import Outputs
from pgflowq.definitions.limits import make_limit
from pgflowq.definitions.options import (
    AppFlowOptions,
    FlowOptions,
    Key,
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
from pgflowq.errors import DefinitionError
from pgflowq.schedules import declaring, stored
from pgflowq.suggestions import choices

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[[], object])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[None] | AbstractContextManager[Any]])

living_clients: weakref.WeakSet[Client] = weakref.WeakSet()
"""For `pgflowq.testing`, which moves them all to a throwaway database."""


class _TaskDecorator(Protocol):
    """The type of `App.task`, which documents it.

    The overloads give `delay` the function's parameters, less a leading Context, and give its run
    the function's result, awaited if the function is async.
    """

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
    def __call__(self, /, **options: Unpack[CronTaskOptions]) -> _TaskDecorator:
        """Make a function a task with these options, such as `max_attempts`, `queue` or `cron`."""

    @overload
    def __call__(self, /, **options: Unpack[IntervalTaskOptions]) -> _TaskDecorator:
        """Make a function a task that also runs on a schedule, once in `every` interval."""


class App:
    """Holds a program's tasks, flows and workflows, and the database that they run on.

    An app connects on first use, when it also creates the schema in a database that has none. It is
    safe to share across threads and `fork`.

    Args:
        database_url: A libpq URL, or a function that returns one for each new connection. The
            default is `PGFLOWQ_DATABASE_URL`, and then the project's local cluster.
        environment: The environment in which this process starts runs. See `App.environment`.

    Example:
        ```python
        app = App("postgresql://localhost/shop")

        @app.task
        def add(a: int, b: int) -> int:
            return a + b

        add.delay(1, 2).get(timeout=30)  # 3, once `pgflowq worker` has run it
        ```
    """

    def __init__(
        self, database_url: DatabaseUrl | None = None, *, environment: str | None = None
    ) -> None:
        checked = check_label(environment, "an environment") if environment else None
        self._definition = AppDefinition(checked)
        self._client = Client(self._definition, database_url)
        living_clients.add(self._client)

    def flow(
        self, name: str, *, step_queues: bool = False, **options: Unpack[AppFlowOptions]
    ) -> Flow:
        """Define a flow, which is a graph of steps.

        Args:
            name: Up to 128 letters, digits and single inner underscores, starting with a letter.
                No other flow or task of the app may have it, in any case.
            step_queues: Give each step its own queue, `flow__step`. Otherwise the steps share a
                queue that is named after the flow.
            **options: Those of the flow as a whole, such as `retention`, `labels`, `fair_by` and
                `ordered_by`: see `FlowOptions`. The rest are for every step that does not set its
                own, such as `max_attempts` and `timeout`: see `FlowDefaults`.

        Returns:
            A flow with no steps yet. Add them with `Flow.step` and `Flow.map`.

        Raises:
            DefinitionError: The name is invalid or taken, or an option is wrong.
        """
        checked = checked_options(options, AppFlowOptions, f'flow "{name}"')
        flow = self._definition.flows[name] = self._definition.new_flow(name, checked, step_queues)
        return Flow(self._client, flow)

    @property
    def task(self) -> _TaskDecorator:
        """Make a function a background task, as `@app.task` or `@app.task(**options)`.

        The function may be `def` or `async def`. Its arguments and result travel as JSON, and its
        annotations bring their types back. A first parameter annotated `Context` gets the context.
        The decorator returns a `Task`, and raises `DefinitionError` if an option is wrong or the
        name is taken.

        The options, which `TaskOptions`, `FlowOptions`, `CronOptions` and `IntervalOptions`
        describe in full:

        - `name`: the task's name. The default is the function's.
        - `queue`: where its runs wait. The default is `"default"`.
        - `max_attempts` (3), `base_delay` (1 s), `backoff` (`"exponential"`), `max_delay` (1 h)
          and `retry_on` (every exception): how it is retried.
        - `timeout`: the seconds that one attempt may take. The default is no limit.
        - `start_delay`: holds the first attempt back.
        - `interruptible`: `False` lets it finish when its run is cancelled.
        - `limit`: a limit that `App.limit` has declared, a list of them, or a dict of their costs.
        - `labels`: the arguments that become labels of its runs.
        - `fair_by`, `ordered_by` and `unique_by`: an argument whose values take turns, go one at
          a time, or have one unfinished run each.
        - `debounce`, `debounce_by` and `debounce_max`: run it once, when the starts have stopped.
        - `tags`: words by which steps are selected.
        - `retention`: how long a completed run is kept. With 0, it is deleted within seconds.
        - `cron` and `timezone`, or `every`, with `overlap` and `catch_up`: run it on a schedule.

        Example:
            ```python
            @app.task(max_attempts=5, timeout=30)
            def send_receipt(order_id: int) -> None: ...

            send_receipt.delay(7)
            ```
        """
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
        """Save a named way to run a flow, on a schedule or on demand.

        Workers fire the schedules, so no other process has to run.

        Args:
            name: The workflow's name, which is unique in the database.
            flow: A flow or task of this app.
            **options: When it runs: `cron` and `timezone`, or `every`, with `overlap` and
                `catch_up`. With neither `cron` nor `every`, it runs only on demand. What it runs:
                `input`, `environment`, `release`, `tags`, `steps`, `include_deps` and
                `include_dependents`. See `CronOptions`, `IntervalOptions` and `RunOptions`.

        Returns:
            The workflow, with which to run, pause or backfill it.

        Raises:
            DefinitionError: The name is taken, the flow is another app's, or an option is wrong.

        Example:
            ```python
            app.workflow("nightly", sales, cron="30 2 * * *", timezone="Europe/Paris")
            ```
        """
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
        """Declare an environment, such as staging, and what differs in it.

        Calls add up, and a later one wins. Once an app has declared an environment, using an
        undeclared one is an error.

        Args:
            name: The environment's name.
            flows: The flows or tasks that this call applies to. The default is all of them.
            input: Keys that override those of a run's input.
            steps: Options for particular steps, by the step's name.
            **options: Options for every step that has a handler. See `StepOverrides`.

        Raises:
            DefinitionError: The name or an option is wrong.

        Example:
            ```python
            app.environment("staging", input={"table": "scratch"}, max_attempts=1)
            ```
        """
        declaration = make_declaration(self._definition.limits, name, flows, input, steps, options)
        self._definition.add_environment(declaration)

    def limit(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: str | None = None,
        burst: int | None = None,
        per: Key | None = None,
    ) -> Limit:
        """Declare a limit that holds across all workers, for the steps and tasks that name it.

        Args:
            name: What their `limit=` option calls it. Declare the limit before them.
            concurrency: How many handlers may run at once.
            rate: How many attempts may start in a period, such as `"100/min"` or `"5/10s"`. They
                are spaced evenly. Where a step gives a cost, an attempt counts as that many, here
                and in `concurrency`.
            burst: With a `rate`, how many may start at once after an idle spell.
            per: A field, or a tuple of fields. The limit then holds for each key apart. A field is
                looked for in a map's item, then in the run's labels, and then in its input.

        Returns:
            The limit, with which to pause and resume it.

        Raises:
            DefinitionError: It has neither `concurrency` nor `rate`, an option is wrong, or the
                name is already declared with other values.

        Example:
            ```python
            app.limit("vendor", concurrency=5, rate="100/min")
            app.limit("per_tenant", concurrency=2, per="tenant")

            @app.task(limit=["vendor", "per_tenant"])
            def look_up(tenant: str, code: str) -> str: ...
            ```
        """
        limit = make_limit(name, concurrency, rate, burst, per)
        if self._definition.limits.setdefault(name, limit) != limit:
            raise DefinitionError(f'limit "{name}" is declared twice, differently. Keep one.')
        return Limit(self._client, limit)

    @overload
    def on_process_start(self, function: Hook, /) -> Hook: ...
    @overload
    def on_process_start(
        self, /, *, queues: Sequence[str] | None = ...
    ) -> Callable[[Hook], Hook]: ...
    def on_process_start(
        self, function: Any = None, /, *, queues: Sequence[str] | None = None
    ) -> Any:
        """Have each of a worker's child processes call a function before its first task.

        Use it as `@app.on_process_start` or `@app.on_process_start(queues=[...])`, for example to
        load a model. No timeout applies to it.

        Args:
            function: A `def` or `async def` function that takes no arguments.
            queues: Call it only in workers that serve one of these queues.

        Returns:
            The function unchanged, or a decorator if no function is given.
        """

        def decorate(function: Hook) -> Hook:
            names = [queues] if isinstance(queues, str) else queues
            self._definition.process_hooks.append(
                ProcessHook(function, frozenset(names) if names else None)
            )
            return function

        return decorate if function is None else decorate(function)

    def around_task(self, hook: Around) -> Around:
        """Wrap every handler, sync or async, in a hook. The first one defined is the outermost.

        Args:
            hook: A generator function that takes the `Context` and yields once. The handler runs
                at the `yield`, and its exception is raised there. A function that returns a
                context manager works too.

        Returns:
            The hook, unchanged.

        Raises:
            DefinitionError: The hook is async.

        Example:
            ```python
            @app.around_task
            def timed(ctx: Context):
                began = time.monotonic()
                yield
                ctx.logger.info("took %.3f s", time.monotonic() - began)
            ```
        """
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
        """Find a run by its id.

        Args:
            id: The run's UUID.

        Returns:
            The run. Its `get` returns outputs by step name, even for a task. To get a task's bare
            result, use `Task.get_run`.

        Raises:
            RunNotFound: No run has that id.
        """
        return self._client.get_run(id)

    def list_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        limit: int = 100,
        *,
        workflow: str | None = None,
    ) -> list[Run[Outputs]]:
        """List the database's runs, the newest first.

        Args:
            flow: Only the runs of this flow or task, given as itself or by name.
            status: Only the runs that are `"started"`, `"completed"`, `"failed"` or `"cancelled"`.
            limit: The most runs to return.
            workflow: Only the runs of the workflow with this name.

        Returns:
            The runs, as `get_run` would return them.

        Raises:
            DefinitionError: The status is unknown, or the limit is below 1.
        """
        if status is not None and status not in (known := typing.get_args(RunStatus)):
            raise DefinitionError(f'No run is "{status}". {choices(status, known)}')
        name = flow.name if isinstance(flow, Flow | Task) else flow
        return self._client.list_runs(name, status, workflow, positive_integer(limit, "limit="))

    def list_workflows(self) -> list[stored.WorkflowState]:
        """List the database's workflows, after registering this app's if no worker has yet.

        Returns:
            Each workflow's state, in the order of their names.
        """
        return declaring.list_workflows(self._client)

    def migrate(self) -> None:
        """Create the schema, or bring it up to date, as `pgflowq migrate` does.

        Raises:
            SchemaError: The database holds a schema that this code cannot use.
        """
        self._client.database.migrate()

    def configure(self, *, database_url: DatabaseUrl | None) -> None:
        """Use another database from now on. Runs that were already returned keep the former.

        Args:
            database_url: As for `App`. `None` goes back to the default.
        """
        self._client.configure(database_url)

    def close(self) -> None:
        """Close the app's connections. The next use opens them again."""
        self._client.close()

    def _task(self, function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return lambda function: self._task(function, **options)
        if not callable(function):
            raise DefinitionError(f"{function!r} is no function. To name a task, use name=.")
        name = options.get("name", getattr(function, "__name__", ""))
        owner = f'task "{name}"'
        groups = (FlowOptions.__annotations__, TaskOptions.__annotations__, SCHEDULE_OPTIONS)
        refuse_unknown(options, [key for group in groups for key in group], owner)
        of_flow, of_step, schedule = (
            {key: value for key, value in options.items() if key in group} for group in groups
        )
        of_flow = checked_options(of_flow, FlowOptions, owner)
        flow = self._definition.new_flow(name, {"queue": "default", **of_flow})
        step = flow.add_handler(function, "single", of_step, TaskOptions, takes_arguments=True)
        if schedule:
            self._definition.add_workflow(name, flow, schedule)
        self._definition.flows[name] = flow
        return Task(Flow(self._client, flow), step, function)
