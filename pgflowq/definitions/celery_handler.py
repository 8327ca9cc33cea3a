"""Calls a Celery task as a step's handler, in the step's own process and with no message."""

from __future__ import annotations

import functools
import inspect
from contextvars import ContextVar
from typing import Any

from pgflowq.definitions.celery_tasks import Declaration
from pgflowq.definitions.context import Context
from pgflowq.definitions.handler import Handler
from pgflowq.errors import Fail

# As a parameter, the context would reach mocks, and make the flow accept a signal of any name.
_context: ContextVar[Context] = ContextVar("pgflowq_celery_step")


def celery_handler(task: Any, declared: Declaration, owner: str) -> Handler:
    """A handler with the parameters of the task's function, less its `self`."""

    @functools.wraps(declared.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _call(task, _context.get(), args, kwargs)

    signature = inspect.signature(declared.function)
    parameters = list(signature.parameters.values())
    if declared.takes_self and parameters and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    call.__dict__["__signature__"] = signature.replace(parameters=parameters)
    return Handler(call, owner, receive_context=_context.set)


def _call(task: Any, context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from celery import Task, _state
    from celery.exceptions import Ignore
    from celery.local import Proxy
    from celery.result import allow_join_result

    if issubclass(type(task), Proxy):
        task = task._get_current_object()
    task.push_request(
        id=context.idempotency_key,
        retries=context.attempt - 1,
        args=args,
        kwargs=kwargs,
        called_directly=True,  # So `retry()` raises, and sends nothing.
        is_eager=True,  # So `replace()` runs its signature here, and sends nothing.
    )
    _state._task_stack.push(task)
    try:
        # In Celery 5.3, the plain `__call__` would hide this request behind an empty one.
        is_plain = type(task).__call__ is Task.__call__
        with allow_join_result():  # `replace()` asks its eager result for the value.
            return (task.run if is_plain else task)(*args, **kwargs)
    except Ignore as error:
        raise Fail(
            f'The Celery task "{task.name}" raised Ignore, but a step needs an output. '
            "Return a value, and skip the later steps with if_=."
        ) from error
    finally:
        _state._task_stack.pop()
        task.pop_request()
