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
    """Make a `Context`, so that a test can call a handler as a plain function.

    It needs no database. By default it describes the first attempt at a step named "step" of a
    flow named "flow", in a run with a random id and an input of None.

    Args:
        **overrides: Values for any of the attributes of `Context`, such as `attempt`,
            `is_last_attempt`, `flow_input` or `idempotency_key`.

    Returns:
        The context to pass to the handler.

    Raises:
        DefinitionError: A keyword is not an attribute of `Context`.

    Example:
        ```python
        assert transfer(context(attempt=3, is_last_attempt=True), payment) == "paid"
        ```
    """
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
        _pass=lambda: None,  # type: ignore
    )
    vars(made).update(overrides)
    return made
