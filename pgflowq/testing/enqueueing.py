"""What the code under test has enqueued."""

from __future__ import annotations

from typing import Any
from unittest.mock import ANY

from pgflowq.api.internals import Startable, handles_on, parts_of
from pgflowq.client.run import Run
from pgflowq.db.statements import statements
from pgflowq.db.transaction import caller_transaction
from pgflowq.payloads.encoding import encode

SQL = statements(__file__)


_SHOWN_INPUTS = 10


def enqueued(flow: Startable, input: Any = ANY, *, connection: object = None) -> list[Run[Any]]:
    """The unfinished runs of a flow or task whose input contains `input`, oldest first.

    With `connection`, or inside `pgflowq.transaction`, it also sees what is not yet committed.
    """
    run_ids = [run_id for run_id, _ in _unfinished(flow, input, connection)]
    return handles_on(flow, run_ids)


def assert_enqueued(flow: Startable, input: Any = ANY, *, connection: object = None) -> Run[Any]:
    """Assert that `enqueued` finds a run, and return the newest."""
    __tracebackhide__ = True
    if runs := enqueued(flow, input, connection=connection):
        return runs[-1]
    others = [shown for _, shown in _unfinished(flow, ANY, connection)]
    if not others:
        raise AssertionError(f'No run of "{flow.name}" is enqueued.')
    raise AssertionError(
        f'No enqueued run of "{flow.name}" has an input that contains {input!r}. '
        f"The newest inputs, of {len(others)}:\n  " + "\n  ".join(others[-_SHOWN_INPUTS:])
    )


def _unfinished(flow: Startable, input: Any, connection: object) -> list[tuple[Any, ...]]:
    database = parts_of(flow)[0].database
    pattern = None if input is ANY else encode(input, "input", database.payload_limits).decode()
    if caller := caller_transaction(connection):
        return caller.fetch(database, SQL["unfinished"], [flow.name, pattern])
    return database.fetch(SQL["unfinished"], [flow.name, pattern])
