"""Sends a signal, once its name and its payload have been checked against the run's steps.

Their annotations are stored with the flow's graph, so the check needs only the database.
"""

from __future__ import annotations

import asyncio
from typing import Any

from pydantic_core import from_json

from pgflowq.client.read_model import found
from pgflowq.db.database import Database, Rows
from pgflowq.db.transaction import afetch_joined, fetch_joined
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.definitions.signal_schemas import payload_codecs
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.payloads.codec import encode_for
from pgflowq.payloads.decoding import decode
from pgflowq.payloads.portable_schemas import Schema, adapter_for
from pgflowq.suggestions import choices, is_misspelling

_AWAITED = "select pgflowq.awaited_signals(%(run_id)s::uuid, %(name)s)"
_SCHEMAS = "select pgflowq.signal_schemas(%(run_id)s::uuid, %(name)s, %(payload)s::jsonb)::text"
_SEND = """
    select pgflowq.signal(run_id, %(name)s, %(payload)s::jsonb)
    from pgflowq.runs where run_id = %(run_id)s
"""


def send(
    database: Database,
    connection: object,
    run_id: str,
    name: str,
    payload: Any,
    flow: FlowDefinition | None,
) -> bool:
    """Send a signal, and return whether it changed anything."""
    # This goes first, so that a new process learns the payload limits on the caller's connection.
    wait = {"run_id": run_id, "name": name}
    _refuse_typo(name, fetch_joined(database, connection, _AWAITED, wait))
    signal = _signal(database, run_id, name, payload, flow)
    _check_payload(signal, fetch_joined(database, connection, _SCHEMAS, signal))
    return bool(found(fetch_joined(database, connection, _SEND, signal), run_id)[0][0])


async def asend(
    database: Database,
    connection: object,
    run_id: str,
    name: str,
    payload: Any,
    flow: FlowDefinition | None,
) -> bool:
    wait = {"run_id": run_id, "name": name}
    _refuse_typo(name, await afetch_joined(database, connection, _AWAITED, wait))
    signal = await asyncio.to_thread(_signal, database, run_id, name, payload, flow)
    versions = await afetch_joined(database, connection, _SCHEMAS, signal)
    await asyncio.to_thread(_check_payload, signal, versions)
    return bool(found(await afetch_joined(database, connection, _SEND, signal), run_id)[0][0])


def _signal(
    database: Database, run_id: str, name: str, payload: Any, flow: FlowDefinition | None
) -> dict[str, str]:
    """The parameters of this module's statements."""
    codecs = payload_codecs(flow, name) if flow else []
    encoded = encode_for(codecs, payload, "payload", database.payload_limits).decode()
    return {"run_id": run_id, "name": name, "payload": encoded}


def _refuse_typo(name: str, awaited: Rows) -> None:
    """A handler may wait for any name, so the database would keep a misspelt signal for it."""
    names = [each for (each,) in awaited]
    if name not in names and (close := [each for each in names if is_misspelling(name, each)]):
        raise DefinitionError(f'The run does not wait for "{name}". {choices(name, close)}')


def _check_payload(signal: dict[str, str], versions: Rows) -> None:
    """Raise a PayloadError if a step is certain to refuse the payload.

    A wait can outlast a deploy, and the new code then takes the payload. So it is enough that
    the payload fits one of the versions that may serve the run.
    """
    problems = [_problem(from_json(schemas), signal["payload"]) for (schemas,) in versions]
    if problems and all(problems):
        raise PayloadError(f'The signal "{signal["name"]}" was not sent, because {problems[0]}.')


def _problem(schemas_by_step: dict[str, list[Schema]], payload: str) -> str | None:
    for step, schemas in schemas_by_step.items():
        for schema in schemas:
            try:
                decode(adapter_for(schema), payload, "payload")
            except PayloadError as error:
                return f'step "{step}" cannot take it: {error}'
    return None
