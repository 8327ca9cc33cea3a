"""A Context for calling one handler directly."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

from pgflowq.definitions.context import Context, WorkerSettings
from pgflowq.definitions.options import refuse_unknown
from pgflowq.testing.plain_pass import PlainPass

_FIELDS = [field.name for field in dataclasses.fields(Context) if not field.name.startswith("_")]
_DERIVED = ["flow_input", "idempotency_key", "logger", "meta"]


def context(
    *, mocks: Mapping[Any, Any] = {}, stream: list[Any] | None = None, **overrides: Any
) -> Context:
    """Make a `Context`, so that a test can call a handler as a plain function.

    It needs no database. By default it describes the first attempt at a step named "step" of a
    flow named "flow", in a run with a random id and an input of None.

    The handler goes from top to bottom in one pass, so make a new context for each call.
    `checkpoint` calls its function and reads the value back from JSON, but stores nothing. `sleep`
    returns at once. `wait_for` returns its mock, or else times out, and without a timeout raises
    `RunStateError`. So do `run` and `run_many` without a mock. No size limit is checked.

    Args:
        mocks: A signal's payload under its name, and a child run's result under the name of its
            call, or under its flow or task. `run_many` uses the mock for each input. A function is
            called with a task's arguments, by name, or with a flow's input. An exception fails the
            child, so the handler gets `RunFailed`.
        stream: A list, to which `emit` appends each item's value as plain JSON.
        **overrides: Values for any of the attributes of `Context`, such as `attempt`,
            `is_last_attempt`, `flow_input`, `meta` or `idempotency_key`.

    Returns:
        The context to pass to the handler.

    Raises:
        DefinitionError: A keyword is not an attribute of `Context`.

    Example:
        ```python
        assert transfer(context(attempt=3, is_last_attempt=True), payment) == "paid"

        items = []
        ctx = context(mocks={"approval": True, search: ["a page"]}, stream=items)
        assert agent(ctx, "Why?") == items[-1]["text"]
        ```
    """
    refuse_unknown(overrides, [*_FIELDS, *_DERIVED, "mocks", "stream"], "context()")
    only_pass = PlainPass(mocks, [] if stream is None else stream)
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
        _pass=lambda: only_pass,
    )
    vars(made).update(overrides)
    return made
