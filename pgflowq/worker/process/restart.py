"""Starts a worker's program afresh, in the same process, after SIGHUP has drained it."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def restartable() -> Iterator[Callable[[], None]]:
    """Yield a function that has the program start again when it exits.

    Enter this before the app is imported. The app's own exit handlers then run first, and what it
    does to the directory and the environment does not carry over.

    SIGHUP is held back until the supervisor listens for it. It would otherwise end a worker that
    is starting, as when two come in a row.
    """
    directory, environment = Path.cwd(), dict(os.environ)
    # There, SIGHUP means that the terminal has closed, and a new worker would run on unseen.
    is_on_terminal = os.isatty(1)
    is_wanted = False

    def ask() -> None:
        nonlocal is_wanted
        is_wanted = not is_on_terminal

    def restart_if_wanted() -> None:
        if is_wanted:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            sys.stdout.flush()
            os.chdir(directory)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    atexit.register(restart_if_wanted)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield ask
    finally:
        if not is_wanted:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
