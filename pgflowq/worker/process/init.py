"""Does the duties of PID 1, for a worker that is the first process of a container."""

from __future__ import annotations

import os
import signal

from pgflowq.worker.process.fork_server import reap
from pgflowq.worker.process.signals import SUPERVISOR_SIGNALS

_SIGNALS = {signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, *SUPERVISOR_SIGNALS}


def fork_below_init() -> None:
    """Return in a new process. This one passes signals on to it, reaps orphans, and exits with it.

    The supervisor cannot do the reaping: it would take the exit statuses of its own subprocesses.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if (worker := os.fork()) == 0:
        os.setsid()  # Or a terminal's Ctrl-C would reach it twice, which means "stop now".
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        if (number := signal.sigwait(_SIGNALS)) != signal.SIGCHLD:
            os.kill(worker, number)
        for pid, exit_code in reap():
            if pid == worker:
                os._exit(exit_code if exit_code >= 0 else 128 - exit_code)  # As a shell reports it.
