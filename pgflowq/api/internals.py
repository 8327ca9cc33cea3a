"""What lies behind the public objects, for the worker, the commands and the test helpers."""

from __future__ import annotations

from typing import Any

from pgflowq.api.app import App
from pgflowq.api.flow import Flow
from pgflowq.api.task import Task
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.definitions.flow import FlowDefinition
from pgflowq.errors import DefinitionError

Startable = Flow | Task[..., Any, Any]


def client_of(app: App) -> Client:
    return app._client


def parts_of(flow: Startable) -> tuple[Client, FlowDefinition]:
    if not isinstance(flow, Flow | Task):
        raise DefinitionError(f"{flow!r} is no flow or task. Pass the object itself.")
    return flow._client, flow._definition


def handles_on(flow: Startable, run_ids: list[str]) -> list[Run[Any]]:
    """Runs as the flow's `start`, or the task's `delay`, would have returned them."""
    return flow._runs(run_ids)
