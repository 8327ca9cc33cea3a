"""What is stored in plain text beside a result, so that the dashboard never has to decode one."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from celery import states

from pgflowq.broker.celery.plain_text import plain_text

_ERROR_CHARACTERS = 300
_TRACEBACK_CHARACTERS = 4000


class ResultSummary(NamedTuple):
    task_name: str | None = None
    details: str | None = None
    """A JSON object. A plain success has none, since every byte of it is written for each task."""


def summarize(meta: dict[str, Any], request: Any, value: bytes) -> ResultSummary:
    """`meta` is a task's state as Celery stores it, and `value` is its encoded form."""
    name = plain_text(getattr(request, "task", None))
    state, is_extended = meta["status"], "args" in meta
    if state == states.SUCCESS and not is_extended:
        return ResultSummary(name)
    details = {
        "state": plain_text(state),
        "args": plain_text(getattr(request, "argsrepr", None)),
        "kwargs": plain_text(getattr(request, "kwargsrepr", None)),
        "worker": plain_text(getattr(request, "hostname", None)),
    }
    if state in states.EXCEPTION_STATES:
        details["error"] = plain_text(_error_in_words(meta["result"]), _ERROR_CHARACTERS)
        if not value.startswith(b"{") and isinstance(traceback := meta.get("traceback"), str):
            # The dashboard reads the traceback from a value that is plain JSON, and from no other.
            end = traceback[-_TRACEBACK_CHARACTERS:]
            details["traceback"] = plain_text(end, _TRACEBACK_CHARACTERS)
    stated: dict[str, object] = {key: text for key, text in details.items() if text}
    if isinstance(retries := getattr(request, "retries", None), int):
        stated["retries"] = retries
    return ResultSummary(name, json.dumps(stated))


def _error_in_words(error: object) -> str:
    try:
        match error:
            case {"exc_type": kind, "exc_message": [*parts]}:
                return f"{kind}: {', '.join(map(str, parts))}"
            case {"exc_type": kind, "exc_message": message}:
                return f"{kind}: {message}"
            case _:
                return f"{type(error).__name__}: {error}"
    except Exception:  # A broken __str__ must not keep the failure from being stored.
        return type(error).__name__
