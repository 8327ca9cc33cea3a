"""What this worker cannot do for a Celery app. It refuses or warns at start, by name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from celery import Task
from celery.app.defaults import DEFAULTS
from kombu.utils.compat import detect_environment

from pgflowq.broker.celery.settings import warn_once
from pgflowq.errors import ConfigurationError

_REPLACED_CLASSES = ("worker_consumer", "worker_timer", "worker_autoscaler", "worker_agent")
_PREFORK = ("prefork", "processes", "celery.concurrency.prefork:TaskPool")
_WITHOUT_EFFECT = {
    "worker_lost_wait": "It learns of a child's death at once.",
    "worker_pool_putlocks": "It hands tasks only to children that have room.",
    "worker_pool_restarts": "Restart the worker in place of its pool.",
    "worker_pool_start_method": "Use --start-method.",
    "worker_proc_alive_timeout": "A child may take any time to start.",
}


def check_app(app: Any) -> None:
    """Call this once the app's modules are imported, and its start-up signals have been sent."""
    if unsupported := list(_unsupported(app)):
        raise ConfigurationError(
            f"pgflowq worker does not support {', or '.join(unsupported)}. Run this app with "
            "`celery worker`, which works on the same broker."
        )
    for name, advice in _WITHOUT_EFFECT.items():
        if name in DEFAULTS and app.conf[name] != DEFAULTS[name]:
            warn_once(f"The setting {name} has no effect on pgflowq worker. {advice}")


def _unsupported(app: Any) -> Iterator[str]:
    for blueprint, steps in app.steps.items():
        for step in steps:
            yield f"the custom {blueprint} bootstep {getattr(step, 'name', step)}"
    if app.conf.worker_pool not in _PREFORK:
        yield f"the pool {app.conf.worker_pool}"
    if (environment := detect_environment()) != "default":
        yield f"a process that {environment} has patched"
    for name in _REPLACED_CLASSES:
        if app.conf[name] != DEFAULTS[name]:
            yield f"the setting {name}"
    for task in app.tasks.values():
        if task.Strategy != Task.Strategy:
            yield f"the custom Strategy of the task {task.name}"
