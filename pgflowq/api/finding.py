"""The methods of `App` that find runs."""

from __future__ import annotations

import typing
import uuid
from typing import Any

from pgflowq.api.flow import Flow
from pgflowq.api.task import Task
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.client.states import RunStatus
from pgflowq.definitions.flow import Outputs
from pgflowq.definitions.options import (
    positive_integer,
)
from pgflowq.errors import DefinitionError
from pgflowq.suggestions import choices


class Finding:
    _client: Client

    def get_run(self, id: str | uuid.UUID) -> Run[Outputs]:
        """Find a run by its id.

        Args:
            id: The run's UUID.

        Returns:
            The run. Its `get` returns outputs by step name, even for a task. To get a task's bare
            result, use `Task.get_run`.

        Raises:
            RunNotFound: No run has that id.
        """
        return self._client.get_run(id)

    def list_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        limit: int = 100,
        *,
        workflow: str | None = None,
    ) -> list[Run[Outputs]]:
        """List the database's runs, the newest first.

        Args:
            flow: Only the runs of this flow or task, given as itself or by name.
            status: Only the runs that are `"started"`, `"completed"`, `"failed"` or `"cancelled"`.
            limit: The most runs to return.
            workflow: Only the runs of the workflow with this name.

        Returns:
            The runs, as `get_run` would return them.

        Raises:
            DefinitionError: The status is unknown, or the limit is below 1.
        """
        if status is not None and status not in (known := typing.get_args(RunStatus)):
            raise DefinitionError(f'No run is "{status}". {choices(status, known)}')
        name = flow.name if isinstance(flow, Flow | Task) else flow
        return self._client.list_runs(name, status, workflow, positive_integer(limit, "limit="))
