"""Ties the end of a child to its supervisor, and to no signal from outside."""

import fcntl
import os
import signal
import sys
from typing import Any

SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
SUPERVISOR_SIGNALS = (*SHUTDOWN_SIGNALS, signal.SIGHUP)
"""Those that drain a worker. After SIGHUP, it starts again."""


def die_with_supervisor(lifeline: int) -> None:
    """Have the kernel signal this whole process group when the supervisor's end closes."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def leave_shutdown_to_supervisor() -> None:
    """Ignore the shutdown signals, which a service manager sends to every process at once.

    A process that a handler forks gets the default behaviour back.
    """
    ignore_shutdown_signals()
    os.register_at_fork(after_in_child=lambda: _set_shutdown_signals(signal.SIG_DFL))


def ignore_shutdown_signals() -> None:
    _set_shutdown_signals(lambda *_: None)


def _set_shutdown_signals(handler: Any) -> None:
    for number in SUPERVISOR_SIGNALS:
        signal.signal(number, handler)
