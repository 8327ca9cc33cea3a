"""Decides, just before `celery worker` starts a task, whether the task may still start.

Celery decides when it hands a task to its pool, where the task may then wait for a long time.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from celery.exceptions import TaskRevokedError
from celery.worker import state
from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name


class StartGate:
    """Stops a task that is revoked or paused, and marks one without `acks_late` as begun."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def guard_children(self) -> None:
        """Put the gate where a prefork pool picks a free child's next task.

        The pool reads its buffer when it joins the event loop, so call this before that.
        """
        children = self._consumer.pool._pool
        if hasattr(children, "outbound_buffer"):
            children.outbound_buffer = _GuardedJobs(self._admits_job)

    def add(self, request: Any) -> None:
        """Guard a task that has just been received."""
        pool = self._consumer.pool
        if not pool.uses_semaphore:
            self._guard_acceptance(request, pool)
        elif not hasattr(pool._pool, "outbound_buffer"):
            return  # Without an event loop, prefork's children take tasks for themselves.
        with self._lock:
            self._waiting.add(request)

    def give_back(self, is_unwanted: Callable[[Any], bool]) -> None:
        """Give back chosen tasks that have not started. The pool drops each when its turn comes."""
        with self._lock:
            for request in list(self._waiting):
                if not request.acknowledged and is_unwanted(request):
                    give_back(request)

    def _guard_acceptance(self, request: Any, pool: Any) -> None:
        """A pool in this process accepts a task on the thread or greenlet that then runs it."""
        on_accepted = request.on_accepted
        # Either ends the task's turn without a word in the log.
        refusal = symbol_by_name("greenlet:GreenletExit") if pool.is_green else TaskRevokedError

        def accept_if_admitted(*args: Any, **kwargs: Any) -> None:
            if not self._admits(request):
                raise refusal
            on_accepted(*args, **kwargs)

        request.on_accepted = accept_if_admitted

    def _admits_job(self, job: Any) -> bool:
        request = getattr(job._accept_callback, "__self__", None)
        if not isinstance(request, Request) or self._admits(request):
            return True
        job.discard()
        # Not at once, since the release hands the pool its next job.
        self._consumer.call_soon(self._consumer.controller.semaphore.release)
        return False

    def _admits(self, request: Any) -> bool:
        with self._lock:
            self._waiting.discard(request)
        message, is_admitted = request.message, False
        try:
            if not (request.acknowledged or message.must_go_back or request.revoked()):
                is_admitted = request.task.acks_late or message.mark_begun()
        finally:
            if not is_admitted:
                give_back(request)
        return is_admitted


class _GuardedJobs(deque[Any]):
    """A prefork pool's jobs that wait for a child."""

    def __init__(self, admits: Callable[[Any], bool]) -> None:
        super().__init__()
        self._admits = admits

    def popleft(self) -> Any:
        while not self._admits(job := super().popleft()):
            pass
        return job


def give_back(request: Any) -> None:
    """Return a task's message to its place in its queue. This is no rejection, so has no event."""
    if state.requests.get(request.id) is request:  # By now, the id may be a later delivery's.
        state.task_ready(request)
    state.reserved_requests.discard(request)
    if not request.acknowledged:
        request.acknowledged = True
        request.message.channel.settle([request.message.delivery_tag], "released")
