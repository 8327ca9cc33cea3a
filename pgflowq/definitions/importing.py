"""Tells code that runs on import, which a worker runs too, from code that runs later."""

from __future__ import annotations

import inspect
import traceback

# Django calls each app's ready() after it has imported them, in a worker as anywhere else.
_LOADERS = ("pgflowq.api.loading", "django.apps.registry")


def is_importing() -> bool:
    """Whether the caller is part of an import. The main script is not: no worker runs that."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__")
        is_top_level = frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals
        if module in _LOADERS or (is_top_level and module != "__main__"):
            return True
    return False
