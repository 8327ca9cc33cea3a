"""Checks inputs and starts their runs."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import from_json, to_json

from pgflowq.client import tracing
from pgflowq.client.client import Client
from pgflowq.db.connection import Connection
from pgflowq.db.database import Database, Rows, fetch_rows
from pgflowq.db.statements import statements
from pgflowq.db.transaction import CallerTransaction, caller_transaction
from pgflowq.definitions.durations import seconds_to_wait
from pgflowq.definitions.environments import EnvironmentVersion
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.graph import has_condition
from pgflowq.definitions.options import Duration, refuse_unknown
from pgflowq.definitions.selection import Selection, plain_selection, selected_steps
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits

SQL = statements(__file__)

_LONGEST_KEY = 500
# A statement's arrays stay within the server's default work_mem.
_RUNS_PER_STATEMENT = 2000
_BYTES_PER_STATEMENT = 4_000_000


class StartOptions(Selection, total=False):
    """The options of one start, with those of `Selection` to run only part of a flow."""

    connection: object
    """A psycopg, Django or SQLAlchemy connection, with whose transaction the start commits."""
    idempotency_key: str | None
    """Up to 500 characters. If a run of this flow has the key, it is returned and none starts."""
    start_delay: Duration | None
    """Holds the first steps back for this long. A negative delay means now."""
    priority: int | None
    """From 0, the default, to 9. Within a queue, higher runs first."""


def start(
    client: Client,
    flow: FlowDefinition,
    inputs: Iterable[Any],
    options: StartOptions,
    fields: Mapping[str, Any] = {},
) -> list[str]:
    """Start runs in one transaction and return their ids. `fields` are of pgflowq.new_run."""
    caller = caller_transaction(options.get("connection"))
    run_ids, calls = _prepare(client, flow, inputs, options, fields)
    if not calls:
        return []
    for _ in range(2):
        version, _variant = client.version_to_start(flow)
        results = _send(client.database, caller, [[*call, *version] for call in calls])
        if all(results):
            return _started(run_ids, results)
        client.forget_versions()
    raise _not_visible(flow)


async def astart(
    client: Client, flow: FlowDefinition, inputs: Iterable[Any], options: StartOptions
) -> list[str]:
    caller = caller_transaction(options.get("connection"))
    if not caller:
        return await asyncio.to_thread(start, client, flow, inputs, options)
    run_ids, calls = await asyncio.to_thread(_prepare, client, flow, inputs, options, {})
    if not calls:
        return []
    for _ in range(2):
        version, _variant = await asyncio.to_thread(client.version_to_start, flow)
        results = [
            await caller.afetch(client.database, SQL["start"], [*call, *version]) for call in calls
        ]
        if all(results):
            return _started(run_ids, results)
        client.forget_versions()
    raise _not_visible(flow)


def start_version(
    connection: Connection, payloads: list[bytes], options: StartOptions, fields: Mapping[str, Any]
) -> list[str]:
    """Start runs without the flow's code. `fields` are of pgflowq.new_run, and name the version."""
    shared = to_json({**_shared_fields(options), **fields}).decode()
    run_ids = new_run_ids(len(payloads))
    calls = [[runs, shared] for runs in _batches(run_ids, payloads)]
    return _started(run_ids, [fetch_rows(connection, SQL["start_version"], c) for c in calls])


def encoded_inputs(
    flow: FlowDefinition,
    inputs: Iterable[Any],
    limits: PayloadLimits,
    selected: list[str] | None = None,
    variant: EnvironmentVersion | None = None,
) -> list[bytes]:
    """The inputs as JSON, once each has passed the annotations of the steps that will get it."""
    # Whether a step with a condition gets this input is for the engine to say.
    readers = [step for step in flow.steps.values() if not has_condition(step.spec)]
    if selected:
        readers = [step for step in readers if step.name in selected]
    checks = [check for step in readers if step.handler for check in step.binding.input_checks]
    is_mapped = any(s.spec["kind"] == "map" and s.spec["source"] is None for s in readers)
    what = "arguments" if readers and readers[0].takes_arguments else "input"
    encoded: list[bytes] = []
    for input in inputs:
        try:
            payload = encode(input, what, limits)
            if variant:
                payload = variant.overridden(payload)
            # What an environment overrides is not meant to arrive.
            sent = None if variant and variant.input else input
            if is_mapped:
                _check_mappable(payload, limits.max_map_width)
            for check in checks:
                check(sent, payload)
        except PayloadError as error:
            which = f" with input number {len(encoded) + 1}" if encoded else ""
            raise PayloadError(f'"{flow.name}" cannot start{which}: {error}') from None
        encoded.append(payload)
    return encoded


def _prepare(
    client: Client,
    flow: FlowDefinition,
    inputs: Iterable[Any],
    options: StartOptions,
    fields: Mapping[str, Any],
) -> tuple[list[str], list[list[str]]]:
    """The new runs' ids, and each statement's parameters, less the version."""
    shared = _shared_fields(options) if options else {}
    app = client.app
    if selection := options and plain_selection(flow.with_step_names(options)):
        shared["selected_steps"] = selected_steps(app.graph_of(flow), selection)
    has_overrides = app.environment and app.environments
    variant = client.version_to_start(flow)[1] if has_overrides else None
    payloads = encoded_inputs(
        flow, inputs, client.database.payload_limits, shared.get("selected_steps"), variant
    )
    if len(payloads) > 1 and "idempotency_key" in shared:
        raise DefinitionError("An idempotency key names one run. Start keyed runs one by one.")
    shared["environment"] = app.environment
    if tracing.is_on():
        shared["trace_context"] = tracing.start_carrier(flow.name, len(payloads))
    shared_json = to_json({**shared, **fields}).decode()
    run_ids = new_run_ids(len(payloads))
    return run_ids, [[runs, shared_json] for runs in _batches(run_ids, payloads)]


def _started(run_ids: list[str], results: list[Rows]) -> list[str]:
    """With an idempotency key, the run may be an earlier one."""
    ((keyed_run,),) = results[0]
    return [keyed_run] if keyed_run else run_ids


def _shared_fields(options: StartOptions) -> dict[str, Any]:
    refuse_unknown(options, StartOptions.__annotations__, "start")
    shared: dict[str, Any] = {}
    if (priority := options.get("priority")) is not None:
        if type(priority) is not int or not 0 <= priority <= 9:
            raise DefinitionError(f"priority= takes 0 to 9, higher first, not {priority!r}.")
        shared["priority"] = priority
    if (delay := options.get("start_delay")) is not None:
        shared["start_delay"] = seconds_to_wait(delay, "start_delay=")
    if (key := options.get("idempotency_key")) is not None:
        if not (isinstance(key, str) and 0 < len(key) <= _LONGEST_KEY and key.isprintable()):
            raise PayloadError(f"An idempotency key is 1 to {_LONGEST_KEY} printable characters.")
        shared["idempotency_key"] = key
    return shared


def _check_mappable(payload: bytes, widest: int) -> None:
    if not payload.startswith(b"["):
        raise PayloadError("a step maps over the input, so it must be a list.")
    if payload.count(b",") >= widest and (width := len(from_json(payload))) > widest:
        raise PayloadError(f"it has {width:,} items, and the limit (max_map_width) is {widest:,}.")


def new_run_ids(count: int) -> list[str]:
    """Rising version 7 UUIDs. They are chosen here so that a repeated start is recognised."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    clock = f"{milliseconds:012x}"
    random = int.from_bytes(os.urandom(8))
    variant = 0x8000 | random >> 50
    prefix = f"{clock[:8]}-{clock[8:]}-7{nanoseconds // 250:03x}-{variant:04x}-"
    first = random % 2**47
    return [f"{prefix}{number:012x}" for number in range(first, first + count)]


def _batches(run_ids: list[str], payloads: list[bytes]) -> Iterator[str]:
    batch: list[str] = []
    size = 0
    for run_id, payload in zip(run_ids, payloads, strict=True):
        batch.append(f'{{"run_id":"{run_id}","input":{payload.decode()}}}')
        size += len(payload)
        if len(batch) == _RUNS_PER_STATEMENT or size > _BYTES_PER_STATEMENT:
            yield f"[{','.join(batch)}]"
            batch, size = [], 0
    if batch:
        yield f"[{','.join(batch)}]"


def _send(
    database: Database, caller: CallerTransaction | None, calls: list[list[Any]]
) -> list[Rows]:
    if caller:
        return [caller.fetch(database, SQL["start"], params) for params in calls]
    if len(calls) == 1:
        return [database.fetch(SQL["start"], calls[0])]
    return database.retry(lambda: _in_one_transaction(database, calls))


def _not_visible(flow: FlowDefinition) -> DefinitionError:
    return DefinitionError(
        f'This version of "{flow.name}" is not visible to this transaction. It was registered '
        "after the snapshot was taken. Run the transaction again."
    )


def _in_one_transaction(database: Database, calls: list[list[Any]]) -> list[Rows]:
    with database.connection() as connection, connection.transaction():
        connection.execute(SQL["end_if_abandoned"])
        return [fetch_rows(connection, SQL["start"], params) for params in calls]
