"""A Context for calling one handler directly."""

from __future__ import annotations

import dataclasses
import uuid
from typing import Any

from pgflowq.definitions.context import Context, WorkerSettings
from pgflowq.definitions.options import refuse_unknown

_FIELDS = [field.name for field in dataclasses.fields(Context) if not field.name.startswith("_")]
_DERIVED = ["flow_input", "idempotency_key", "logger"]


def context(**overrides: Any) -> Context:
    """The Context of a first attempt, with any of its attributes replaced. It needs no database."""
    refuse_unknown(overrides, _FIELDS + _DERIVED, "context()")
    made = Context(
        run_id=str(uuid.uuid4()),
        flow="flow",
        step="step",
        task_index=0,
        attempt=1,
        is_last_attempt=False,
        queue_name="default",
        message_id=1,
        worker=WorkerSettings(),
        _load_input=lambda: None,
    )
    vars(made).update(overrides)
    return made
