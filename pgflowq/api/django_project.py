"""Recognises a Django project whose tasks pgflowq serves. Elsewhere, it does not import Django."""

from __future__ import annotations

import os
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from pgflowq.db.url import project_root

DJANGO_APP = "pgflowq.django:app"
SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"

_BACKEND = "pgflowq.django.Backend"
_DEFAULT_SETTINGS = re.compile(rf"""{SETTINGS_VARIABLE}["']\s*,\s*["']([\w.]+)["']""")


def settings_module() -> str | None:
    """The module that the environment names, or else the one that `manage.py` would use."""
    if module := os.environ.get(SETTINGS_VARIABLE):
        return module
    for script in (Path.cwd() / "manage.py", project_root() / "manage.py"):
        if script.is_file():
            found = _DEFAULT_SETTINGS.search(script.read_text(encoding="utf-8", errors="replace"))
            return found[1] if found else None
    return None


def uses_the_backend(module: str) -> bool:
    """Whether these settings name our backend. It raises whatever importing them raises."""
    if not find_spec("django"):
        return False
    entries = getattr(import_module(module), "TASKS", {})
    return any(entry.get("BACKEND") == _BACKEND for entry in entries.values())
