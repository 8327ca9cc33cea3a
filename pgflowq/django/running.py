"""A Django task as a flow of one step, whose handler calls it and sends Django's signals."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.utils import timezone

from pgflowq.client.client import Client
from pgflowq.definitions.context import Context
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.options import TaskOptions
from pgflowq.django.framework import changed, signals, tasks
from pgflowq.django.results import Status, as_stored, read_run, result_of
from pgflowq.errors import Fail, PgflowqError, Snooze

_SECONDS_UNTIL_NEXT_READ = 1.0


def flow_of(client: Client, task: Any, options: Mapping[str, Any]) -> FlowDefinition:
    """The task's flow, with its queue and these options.

    Each queue and set of options makes a version of one flow, and a worker serves them all.
    """
    name = task.module_path
    flow = FlowDefinition(
        name,
        {**options, "queue": task.queue_name},
        step_queues=False,
        limits={},
        on_change=lambda: None,
    )
    handler = _handler(client, task)
    flow.add_handler(handler, "single", {"name": name}, TaskOptions, takes_arguments=True)
    return flow


def _handler(client: Client, task: Any) -> Callable[..., Any]:
    """Its parameters are the keys of a run's input."""

    def call(
        ctx: Context, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}, backend: str = ""
    ) -> Any:
        attempt = _Call(client, task, ctx)
        attempt.start()
        try:
            value = as_stored(attempt.call_function(args, kwargs))
        except (Exception, SystemExit) as error:
            attempt.fail(error)
            raise
        attempt.succeed(value)
        return value

    async def acall(
        ctx: Context, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}, backend: str = ""
    ) -> Any:
        attempt = await asyncio.to_thread(_Call, client, task, ctx)
        await sync_to_async(attempt.start)()  # A signal's receivers may use the ORM.
        try:
            value = as_stored(await attempt.call_function(args, kwargs))
        except (Exception, SystemExit) as error:
            await sync_to_async(attempt.fail)(error)
            raise
        await sync_to_async(attempt.succeed)(value)
        return value

    return acall if inspect.iscoroutinefunction(task.func) else call


class _Call:
    """One attempt, with the `TaskResult` that its context and the signals' receivers get."""

    def __init__(self, client: Client, task: Any, ctx: Context) -> None:
        self._ctx = ctx
        try:
            run = read_run(client.database.fetch, ctx.run_id)
        except PgflowqError as error:
            ctx.logger.warning("cannot read the task's run, and will try again: %s", error)
            run = None
        if not (run and run["latest"]):  # The function has not run, so this must cost no attempt.
            raise Snooze(_SECONDS_UNTIL_NEXT_READ)
        self._result = result_of(run, task)

    def start(self) -> None:
        self._send(signals.task_started)

    def call_function(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        task = self._result.task
        context = [tasks.TaskContext(task_result=self._result)] if task.takes_context else []
        return task.func(*context, *args, **kwargs)

    def succeed(self, value: object) -> None:
        self._finish(Status.SUCCESSFUL, _return_value=value)

    def fail(self, error: BaseException) -> None:
        """Call this while the error is being handled: Django's own receiver logs it from there."""
        is_final = self._ctx.is_last_attempt or isinstance(error, Fail)
        if is_final and not isinstance(error, Snooze):
            described = tasks.TaskError(
                exception_class_path=f"{type(error).__module__}.{type(error).__qualname__}",
                traceback="".join(traceback.format_exception(error)),
            )
            self._finish(Status.FAILED, errors=[*self._result.errors, described])

    def _finish(self, status: object, **changes: object) -> None:
        self._result = changed(self._result, status=status, finished_at=timezone.now(), **changes)
        self._send(signals.task_finished)

    def _send(self, signal: Any) -> None:
        """A receiver's error is logged, and does not change how the task ends."""
        signal.send_robust(type(self._result.task.get_backend()), task_result=self._result)
