"""The methods of `App` that have pgflowq call your functions at certain moments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, overload

from pgflowq.definitions.app import AppDefinition, ProcessHook
from pgflowq.definitions.context import Context
from pgflowq.errors import DefinitionError

Hook = TypeVar("Hook", bound=Callable[[], object])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[None] | AbstractContextManager[Any]])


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
