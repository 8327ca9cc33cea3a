"""Fails a task whose message becomes a dead letter, so that nothing waits for it for ever."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context
from celery.backends.base import BaseKeyValueStoreBackend

from pgflowq.broker.backend import Backend
from pgflowq.broker.transport.channel import Message

logger = logging.getLogger("pgflowq.broker")

_CANVAS = ("chain", "chord", "errbacks")


def fail_and_dead_letter(consumer: Any, message: Message, reason: str, error: Exception) -> None:
    """Fail a message's task with `error`, and then make the message a dead letter.

    In this order, a worker that is lost in between leaves the message for another to do both.
    """
    if message.delivery_tag not in message.channel.unsettled():
        return
    backend = consumer.app.backend
    try:
        if (request := _request_in(message, consumer.hostname)).id:
            task = consumer.app.tasks.get(request.task)
            backend = task.backend if task else backend
            _fail(request, task, backend, error, consumer.event_dispatcher)
    except Exception as fault:  # The message may hold anything, and errbacks are the app's code.
        logger.exception("could not fail the task of a dead letter")
        if backend.exception_safe_to_retry(fault):
            message.channel.settle([message.delivery_tag], "released")
            return
    message.dead_letter(reason)


def _request_in(message: Message, hostname: str) -> Any:
    """As much of a task's request as can be read. Its chain and its chord are in the body."""
    fields = {"task": None, **message.headers}
    with suppress(Exception):
        match message.decode():
            case [args, kwargs, dict(canvas)]:
                fields |= {"args": args, "kwargs": kwargs}
                fields |= {name: canvas.get(name) for name in _CANVAS}
            case {"task": _, "id": _} as body:  # Celery's first protocol.
                fields |= {"group": body.get("taskset"), **body}
    fields |= {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
    return Context(fields | {"hostname": hostname, "delivery_info": message.delivery_info})


def _fail(request: Any, task: Any, backend: Any, error: Exception, events: Any) -> None:
    """Do what Celery does for a task whose child has died."""
    if isinstance(backend, BaseKeyValueStoreBackend):
        stored = backend.get_task_meta(request.id, cache=False)
        if stored["status"] == states.SUCCESS:  # Only its chord may not have heard of that.
            backend.mark_as_done(request.id, stored["result"], request, store_result=False)
            return
    if isinstance(backend, Backend):
        backend.prepare_for_replay(request)
    is_ignored = vars(request).get("ignore_result", task and task.ignore_result)
    is_stored = not is_ignored or (task and task.store_errors_even_if_ignored)
    backend.mark_as_failure(request.id, error, request=request, store_result=is_stored)
    if not task:  # Celery announces an unknown task itself.
        return
    try:
        raise error
    except Exception:
        signals.task_failure.send(
            sender=task, task_id=request.id, exception=error, args=request.args,
            kwargs=request.kwargs, traceback=error.__traceback__, einfo=ExceptionInfo(),
        )  # fmt: skip
    if events and task.send_events:
        events.send("task-failed", uuid=request.id, exception=repr(error))
