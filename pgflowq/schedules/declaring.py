"""How the database learns of the workflows that are defined in an app's code."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Literal

from pgflowq.client.client import Client
from pgflowq.db.statements import statements
from pgflowq.definitions.workflow import WorkflowDefinition
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.schedules import stored
from pgflowq.schedules.planning import checked_against_code, with_input

SQL = statements(__file__)

USE_SCHEDULE = (
    "Workers register only the app.workflow() calls that run when they import the app. To make a "
    "schedule while the program runs, use app.schedule()."
)

Declarer = Literal["starting", "running", "client", "release"]
"""Who declares a workflow, which decides what it may replace. See pgflowq.declare_workflows."""


def own_definitions(client: Client) -> list[WorkflowDefinition]:
    return [_definition(client, name) for name in client.app.own_workflows()]


def list_workflows(
    client: Client, search: str | None = None, after: str | None = None, limit: int | None = None
) -> list[stored.WorkflowState]:
    """The database's workflows by name, with the app's registered if no worker has yet."""
    if definitions := own_definitions(client):
        _declare_as_client(client, definitions)
    return stored.list_workflows(client.database, search, after, limit)


def declared(client: Client, name: str) -> WorkflowDefinition:
    """The definition of one of the app's workflows, registered if no worker has done so yet."""
    definition = _definition(client, name)
    if name in client.app.own_workflows():
        _declare_as_client(client, [definition])
    return definition


def declare(
    client: Client,
    definitions: Iterable[WorkflowDefinition],
    declarer: Declarer,
    worker_id: str | None = None,
) -> None:
    """Register definitions, all or none."""
    now = client.database.now()
    rows = f"[{','.join(definition.as_row(now) for definition in definitions)}]"
    client.database.fetch(
        "select pgflowq.declare_workflows(%s::jsonb, %s::text[], %s, %s)",
        [rows, list(client.app.flows), declarer, worker_id],
    )


def made_at_run_time(client: Client, definitions: Iterable[WorkflowDefinition]) -> list[str]:
    """The names that these definitions share with workflows that are in no code."""
    names = [definition.workflow_name for definition in definitions]
    return [name for (name,) in client.database.fetch(SQL["made_at_run_time"], [names])]


def warn_of_no_worker(name: str, cause: str) -> None:
    logging.getLogger("pgflowq").warning('Workflow "%s" %s. %s', name, cause, USE_SCHEDULE)


def _declare_as_client(client: Client, definitions: list[WorkflowDefinition]) -> None:
    declare(client, definitions, "client")
    names = [definition.workflow_name for definition in definitions]
    for (name,) in client.database.fetch(SQL["unknown_to_workers"], [names]):
        warn_of_no_worker(name, "is in the code of no serving worker, so none fires it")


def _definition(client: Client, name: str) -> WorkflowDefinition:
    definition, input = client.app.workflows[name]
    try:
        return checked_against_code(client, with_input(client, definition, input))
    except (DefinitionError, PayloadError) as error:
        raise type(error)(f'workflow "{name}": {error}') from None
