"""Workflows that are in no app's code, as `App.schedule` and `pgflowq workflows create` make."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pgflowq.client.client import Client
from pgflowq.client.starting import run_fields
from pgflowq.db.database import Database
from pgflowq.db.transaction import afetch_joined, fetch_joined
from pgflowq.definitions.options import check_label
from pgflowq.definitions.workflow import WorkflowDefinition
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.schedules.planning import checked_against_code, checked_run, with_input

_CREATE = "select pgflowq.create_workflow(%s::jsonb, %s)::text"
_UNSCHEDULE = "select pgflowq.unschedule_workflow(%s)"


def create(
    client: Client,
    name: str,
    flow_name: str,
    options: Mapping[str, Any],
    replacing: bool = False,
    connection: object = None,
) -> None:
    """Save a workflow. `options` are those of `app.workflow`, and `labels`.

    What its first firing would refuse is refused now. That includes the input, given the code.
    """
    row = _checked_row(client, name, flow_name, options)
    fetch_joined(client.database, connection, _CREATE, [row, replacing])


async def acreate_or_replace(
    client: Client, name: str, flow_name: str, options: Mapping[str, Any], connection: object
) -> None:
    row = await asyncio.to_thread(_checked_row, client, name, flow_name, options)
    await afetch_joined(client.database, connection, _CREATE, [row, True])


def unschedule(database: Database, name: str, connection: object) -> bool:
    params = [check_label(name, "a workflow")]
    return bool(fetch_joined(database, connection, _UNSCHEDULE, params)[0][0])


async def aunschedule(database: Database, name: str, connection: object) -> bool:
    params = [check_label(name, "a workflow")]
    return bool((await afetch_joined(database, connection, _UNSCHEDULE, params))[0][0])


def _checked_row(client: Client, name: str, flow_name: str, options: Mapping[str, Any]) -> str:
    database = client.database
    others = {option: value for option, value in options.items() if option != "labels"}
    definition = WorkflowDefinition.checked(name, flow_name, others)
    try:
        labels = run_fields({"labels": options.get("labels")}).get("labels")
        definition = replace(definition, labels=labels or None)
        definition = with_input(client, definition, options.get("input"))
        if flow_name not in client.app.flows or definition.release:
            checked_run(database, definition, None)
        else:
            checked_against_code(client, definition)
    except (DefinitionError, PayloadError) as error:
        raise type(error)(f'workflow "{name}": {error}') from None
    return definition.as_row(database.now())
