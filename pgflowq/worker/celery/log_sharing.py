"""Fits the worker's own log in with the logging that Celery has set up."""

from __future__ import annotations

import logging

from celery import signals

from pgflowq.worker import logs


def share_log(level: str, format: str) -> None:
    """Call this after Celery's set-up, and before it redirects standard error.

    Celery's format would drop our records' fields. A format that is asked for applies to all.
    """
    if format != "auto":
        task_logger = logging.getLogger("celery.task")
        task_logger.handlers, task_logger.propagate = [], True
        root_level = logging.getLogger().level
        logs.configure(level, format)
        logging.getLogger().setLevel(root_level)
    elif signals.setup_logging.receivers:  # The app has handlers of its own.
        logs.set_levels(level, format)
    else:
        logs.configure_own_records(level)
