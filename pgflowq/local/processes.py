"""Workers that live as long as the command that started them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from subprocess import DEVNULL, Popen
from typing import IO, Any


@contextmanager
def worker_process(
    arguments: Sequence[str], environment: Mapping[str, str], log: IO[Any] | None = None
) -> Iterator[Popen[bytes]]:
    """Run `pgflowq worker`, and on leaving the block stop it and wait for it to exit."""
    command = [sys.executable, "-m", "pgflowq", "worker", *arguments]
    variables = {**os.environ, **environment}
    process = Popen(command, env=variables, stdin=DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        try:
            process.terminate()
            process.wait()
        finally:
            process.kill()  # This matters only if a second Ctrl-C interrupted the wait.


def interrupt_on_termination() -> None:
    """Make SIGTERM and a closed terminal raise KeyboardInterrupt, so that cleanup code runs."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP on purpose.
            signal.signal(number, signal.default_int_handler)
