"""What Unix signals mean to a worker with a Celery app: the same as to `celery worker`."""

from __future__ import annotations

import os
import signal
from typing import Literal

from celery.apps.worker import install_rdb_handler

Stage = Literal["warm", "soft", "cold", "hard"]
"""Running tasks may finish, may do so within the soft timeout, are stopped, or are abandoned."""


class ShutdownStages:
    """Follows a shutdown from signal to signal."""

    def __init__(self) -> None:
        self._later: list[Stage] = ["soft", "cold"]
        self._warm_signals: set[int] = {signal.SIGINT}
        if os.environ.get("REMAP_SIGTERM") != "SIGQUIT":
            self._warm_signals.add(signal.SIGTERM)

    def after(self, number: int) -> Stage:
        """The stage that SIGTERM, SIGINT or SIGQUIT asks for now."""
        is_warm = number in self._warm_signals
        if number == signal.SIGINT or not is_warm:
            self._warm_signals.discard(signal.SIGINT)
        if is_warm:
            return "warm"
        return self._later.pop(0) if self._later else "hard"


def listen_for_debugger() -> None:
    """Have SIGUSR2 open Celery's remote debugger if CELERY_RDBSIG is set, and never kill."""
    install_rdb_handler()
    if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR2, lambda *_: None)
