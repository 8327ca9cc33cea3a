"""The methods of `App` that save ways to run a flow, on a schedule or on demand."""

from __future__ import annotations

from typing import Any, Unpack, overload

from pgflowq.api.flow import Flow
from pgflowq.api.task import Task
from pgflowq.api.workflow import Workflow
from pgflowq.client.client import Client
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.workflow import (
    CronWorkflowOptions,
    IntervalWorkflowOptions,
)
from pgflowq.errors import DefinitionError
from pgflowq.schedules import declaring, stored


class Scheduling:
    _client: Client
    _definition: AppDefinition

    @overload
    def workflow(
        self, name: str, flow: Flow | Task[..., Any, Any], **options: Unpack[CronWorkflowOptions]
    ) -> Workflow: ...
    @overload
    def workflow(
        self,
        name: str,
        flow: Flow | Task[..., Any, Any],
        **options: Unpack[IntervalWorkflowOptions],
    ) -> Workflow: ...
    def workflow(self, name: str, flow: Flow | Task[..., Any, Any], **options: Any) -> Workflow:
        """Save a named way to run a flow, on a schedule or on demand.

        Workers fire the schedules, so no other process has to run.

        Args:
            name: The workflow's name, which is unique in the database.
            flow: A flow or task of this app.
            **options: When it runs: `cron` and `timezone`, or `every`, with `overlap` and
                `catch_up`. With neither `cron` nor `every`, it runs only on demand. What it runs:
                `input`, `environment`, `release`, `tags`, `steps`, `include_deps` and
                `include_dependents`. See `CronOptions`, `IntervalOptions` and `RunOptions`.

        Returns:
            The workflow, with which to run, pause or backfill it.

        Raises:
            DefinitionError: The name is taken, the flow is another app's, or an option is wrong.

        Example:
            ```python
            app.workflow("nightly", sales, cron="30 2 * * *", timezone="Europe/Paris")
            ```
        """
        flow = flow.flow if isinstance(flow, Task) else flow
        if not isinstance(flow, Flow) or flow._client is not self._client:
            raise DefinitionError(f"workflow() takes a flow or task of this app, not {flow!r}.")
        self._definition.add_workflow(name, flow._definition, options)
        return Workflow(self._client, name, flow)

    def list_workflows(self) -> list[stored.WorkflowState]:
        """List the database's workflows, after registering this app's if no worker has yet.

        Returns:
            Each workflow's state, in the order of their names.
        """
        return declaring.list_workflows(self._client)
