"""The methods of `App` that have pgflowq call your functions at certain moments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, overload

from pgflowq.definitions.app import AppDefinition, ProcessHook
from pgflowq.definitions.context import Context
from pgflowq.definitions.failure import TaskFailure
from pgflowq.errors import DefinitionError

Hook = TypeVar("Hook", bound=Callable[[], object])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[None] | AbstractContextManager[Any]])
OnFailure = TypeVar("OnFailure", bound=Callable[[Context, TaskFailure], object])
OnStart = TypeVar("OnStart", bound=Callable[[], Mapping[str, object] | None])


class Hooks:
    _definition: AppDefinition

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

    def on_process_stop(self, hook: Hook) -> Hook:
        """Have each of a worker's child processes call a function before it exits.

        Use it to flush or close something, since a child does not run `atexit` functions. It is
        called when the worker stops and when the child is replaced, but not in a child that
        crashes or is killed. The hooks run in the order of their definition, and have 10 seconds
        together. An exception is logged.

        Args:
            hook: A `def` or `async def` function that takes no arguments.

        Returns:
            The hook, unchanged.

        Raises:
            DefinitionError: The hook needs arguments, or is a generator.
        """
        _check_hook(hook, "on_process_stop")
        self._definition.stop_hooks.append(hook)
        return hook

    def on_start(self, hook: OnStart) -> OnStart:
        """Call a function whenever this process starts a flow or task, to fill `Context.meta`.

        Its dict travels with the run, its subflows and its child runs. The dicts of several hooks
        are merged, and may be 2,048 bytes of JSON together. If they are more, or are not JSON, the
        start raises `PayloadError`. If a hook raises, so does the start. It is called once for a
        `start_many` or `delay_many`, and not for the runs of a workflow.

        Args:
            hook: A plain `def` function that takes no arguments, and returns a dict or `None`. It
                sees the caller's context variables.

        Returns:
            The hook, unchanged.

        Raises:
            DefinitionError: The hook is async, needs arguments, or is a generator.

        Example:
            ```python
            @app.on_start
            def remember_request() -> dict[str, str]:
                return {"request_id": request_id.get()}
            ```
        """
        if inspect.iscoroutinefunction(hook):
            raise DefinitionError(
                "An on_start hook is called by sync starts too, so it cannot be async. "
                "Write it with a plain def."
            )
        _check_hook(hook, "on_start")
        self._definition.meta_hooks.append(hook)
        return hook

    def on_task_failure(self, hook: OnFailure) -> OnFailure:
        """Have workers call a function for every failed attempt, whatever its cause.

        It is called in a child process once the failure has been recorded, so it cannot change the
        outcome, and the retry does not wait for it. A sync hook gets a thread of its own. An
        exception is logged, and after 10 seconds the child goes on without the hook. A worker that
        is killed may miss a call, so put work that must happen in `Flow.on_failure`.

        Args:
            hook: A `def` or `async def` function that takes the `Context` and a `TaskFailure`.

        Returns:
            The hook, unchanged.

        Raises:
            DefinitionError: The hook cannot take these two arguments, or is a generator.

        Example:
            ```python
            @app.on_task_failure
            def alert(ctx: Context, failure: TaskFailure) -> None:
                if failure.is_last:
                    pager.send(f"{ctx.flow}.{ctx.step} gave up: {failure.message}")
            ```
        """
        _check_hook(hook, "on_task_failure", "ctx", "failure")
        self._definition.failure_hooks.append(hook)
        return hook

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


def _check_hook(hook: Any, decorator: str, *parameters: str) -> None:
    """Refuse now what would otherwise go wrong only in a worker's log."""
    way_out = f"Put @app.{decorator} on a function such as `def hook({', '.join(parameters)})`."
    if inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook):
        raise DefinitionError(f"An {decorator} hook cannot yield, or it would never run. {way_out}")
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(hook, follow_wrapped=False).bind(*parameters)
    except TypeError as error:
        raise DefinitionError(
            f"The {decorator} hook cannot be called: {error}. {way_out}"
        ) from None
    except ValueError:  # Some built-in functions do not tell their signature.
        pass
