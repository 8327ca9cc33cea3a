"""Warns a handler that blocks on another run, which can leave no child free to serve that run."""

import functools
import logging
from contextvars import ContextVar

is_in_handler = ContextVar("pgflowq_is_in_handler", default=False)


def warn_if_in_handler() -> None:
    if is_in_handler.get():
        _warn_once()


@functools.cache
def _warn_once() -> None:
    logging.getLogger("pgflowq.task").warning(
        "a handler is blocking on get() or wait() for another run, and holds its child meanwhile. "
        "If every child does, they wait for ever. Use ctx.run(), which frees the child."
    )
