"""`App`: a program's flows, tasks and hooks, and the database that they run on."""

from __future__ import annotations

import typing
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from pgflowq.api.finding import Finding
from pgflowq.api.flow import Flow
from pgflowq.api.hooks import Hooks
from pgflowq.api.limit import Limit
from pgflowq.api.scheduling import Scheduling
from pgflowq.api.task import Task
from pgflowq.client.client import Client
from pgflowq.db.url import DatabaseUrl
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.context import Context
from pgflowq.definitions.environments import StepOverrides, make_declaration
from pgflowq.definitions.limits import make_limit
from pgflowq.definitions.options import (
    AppFlowOptions,
    FlowOptions,
    Key,
    TaskOptions,
    check_label,
    checked_options,
    refuse_unknown,
)
from pgflowq.definitions.workflow import (
    SCHEDULE_OPTIONS,
    CronTaskOptions,
    IntervalTaskOptions,
)
from pgflowq.errors import DefinitionError

P = ParamSpec("P")
R = TypeVar("R")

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


class App(Finding, Scheduling, Hooks):
    """Holds a program's tasks, flows and workflows, and the database that they run on.

    An app connects on first use, when it also creates the schema in a database that has none. It is
    safe to share across threads and `fork`.

    Args:
        database_url: A libpq URL, or a function that returns one for each new connection. The
            default is `PGFLOWQ_DATABASE_URL`, and then the project's local cluster.
        environment: The environment in which this process starts runs. Its workers take only that
            environment's runs, and those that have none. See `App.environment`.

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
            name: Up to 128 letters, digits and single inner underscores, starting with a letter,
                or a dotted Python path. No other flow or task of the app may have it, in any case.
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
        - `aliases`: its former names, under which calls may still be queued.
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

    def _gather(self) -> None:
        """Find the tasks that are defined elsewhere, as Django's are, when a command loads it."""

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
