"""How the database learns of the workflows that are defined in an app's code."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from pgflowq.client.client import Client
from pgflowq.definitions.workflow import WorkflowDefinition
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.schedules import stored
from pgflowq.schedules.planning import checked_against_code

Declarer = Literal["starting", "running", "client", "release"]
"""Who declares a workflow, which decides what it may replace. See pgflowq.declare_workflows."""


def own_definitions(client: Client) -> list[WorkflowDefinition]:
    return [_definition(client, name) for name in client.app.own_workflows()]


def list_workflows(client: Client) -> list[stored.WorkflowState]:
    """The database's workflows by name, with the app's registered if no worker has yet."""
    if definitions := own_definitions(client):
        declare(client, definitions, "client")
    return stored.list_workflows(client.database)


def declared(client: Client, name: str) -> WorkflowDefinition:
    """The definition of one of the app's workflows, registered if no worker has done so yet."""
    definition = _definition(client, name)
    if name in client.app.own_workflows():
        declare(client, [definition], "client")
    return definition


def declare(
    client: Client,
    definitions: Iterable[WorkflowDefinition],
    declarer: Declarer,
    worker_id: str | None = None,
) -> None:
    """Register definitions, all or none."""
    now = stored.database_time(client.database)
    rows = f"[{','.join(definition.as_row(now) for definition in definitions)}]"
    client.database.fetch(
        "select pgflowq.declare_workflows(%s::jsonb, %s::text[], %s, %s)",
        [rows, list(client.app.flows), declarer, worker_id],
    )


def _definition(client: Client, name: str) -> WorkflowDefinition:
    definition, input = client.app.workflows[name]
    try:
        return checked_against_code(
            client, definition.with_input(input, client.database.payload_limits)
        )
    except (DefinitionError, PayloadError) as error:
        raise type(error)(f'workflow "{name}": {error}') from None
