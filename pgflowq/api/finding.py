"""The methods of `App` that find runs, and that cancel or retry all that they find."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable
from typing import Any, Unpack

from pgflowq.api.flow import Flow
from pgflowq.api.run_filters import RunFilters, checked_filter
from pgflowq.api.task import Task
from pgflowq.client import search
from pgflowq.client.bulk import BulkAction, BulkProgress
from pgflowq.client.bulk_wording import what_was_done
from pgflowq.client.client import Client
from pgflowq.client.retrying import RetryOptions
from pgflowq.client.run import Run
from pgflowq.client.states import RunStatus
from pgflowq.db.transaction import caller_transaction
from pgflowq.definitions.flow import Outputs
from pgflowq.definitions.options import positive_integer

logger = logging.getLogger("pgflowq")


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
        **filters: Unpack[RunFilters],
    ) -> list[Run[Outputs]]:
        """List the database's runs, the newest first. Subflows and child runs are among them.

        Args:
            flow: Only the runs of this flow or task, given as itself or by name.
            status: Only the runs that are `"started"`, `"completed"`, `"failed"` or `"cancelled"`.
            limit: The most runs to return.
            **filters: `workflow`, `labels`, `since`, `until`, `error` and `before`, as `RunFilters`
                describes them.

        Returns:
            The runs, as `get_run` would return them.

        Raises:
            DefinitionError: A filter is unknown or has a wrong value, or the limit is below 1.

        Example:
            ```python
            page = app.list_runs(labels={"tenant": "acme"})
            next_page = app.list_runs(labels={"tenant": "acme"}, before=page[-1])
            ```
        """
        chosen = checked_filter(flow, status, filters)
        return self._client.list_runs(chosen, positive_integer(limit, "limit="))

    def count_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Count the runs that `list_runs` would list if it had no limit. It reads each of them.

        Args:
            flow: Only the runs of this flow or task.
            status: Only the runs with this status.
            **filters: Those of `list_runs`.

        Returns:
            How many runs match.
        """
        return search.count(self._client.database, checked_filter(flow, status, filters))

    def cancel_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        *,
        on_progress: Callable[[BulkProgress], object] | None = None,
        connection: object = None,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Cancel every unfinished run that matches, the newest first. It needs at least one filter.

        It commits in batches, so it can be interrupted and called again. It leaves the runs that
        start meanwhile. A subflow or a child run is cancelled only with its outermost run. If
        another transaction keeps a run locked, it leaves that one and logs a warning.

        Inside `pgflowq.transaction`, or with `connection`, it all commits with your transaction
        instead. It then waits for locked runs, and keeps each run locked until you commit.

        Args:
            flow: Only the runs of this flow or task.
            status: Only the runs with this status.
            on_progress: Called after each batch with the counts so far, also of what was left.
            connection: A sync connection with whose transaction all of it commits.
            **filters: Those of `list_runs`.

        Returns:
            How many outermost runs it cancelled.

        Raises:
            DefinitionError: No filter is given, or one is unknown or has a wrong value.
        """
        chosen = checked_filter(flow, status, filters)
        return _take(BulkAction(self._client.database, "cancel", chosen), on_progress, connection)

    def retry_runs(
        self,
        flow: Flow | Task[..., Any, Any] | str | None = None,
        status: RunStatus | None = None,
        *,
        force: bool = False,
        ask_again: bool = False,
        latest: bool = False,
        skipped: bool = False,
        on_progress: Callable[[BulkProgress], object] | None = None,
        connection: object = None,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Retry every failed run that matches, once, the oldest first. It needs a filter.

        It works in batches as `cancel_runs` does, and skips a run that `Run.retry` would refuse.

        Args:
            flow: Only the runs of this flow or task.
            status: Only the runs with this status. Cancelled runs are retried only if it is
                `"cancelled"`.
            force: Retry although a failure handler has started.
            ask_again: Wait for a new signal in place of every one that a failed step was given.
            latest: Use the deployed version's options, such as its `timeout`.
            skipped: Also run what was skipped for failing, even in runs that have completed.
            on_progress: Called after each batch with the counts so far, also of what was left.
            connection: A sync connection with whose transaction all of it commits.
            **filters: Those of `list_runs`.

        Returns:
            How many outermost runs it retried.

        Raises:
            DefinitionError: No filter is given, or one is unknown or has a wrong value.

        Example:
            ```python
            app.retry_runs(status="failed", error="503 Service Unavailable")
            ```
        """
        chosen = checked_filter(flow, status, filters)
        options = RetryOptions(force=force, ask_again=ask_again, latest=latest, skipped=skipped)
        action = BulkAction(self._client.database, "retry", chosen, options)
        return _take(action, on_progress, connection)


def _take(
    action: BulkAction, on_progress: Callable[[BulkProgress], object] | None, connection: object
) -> int:
    action.caller = caller_transaction(connection)
    for progress in action.batches():
        if on_progress:
            on_progress(progress)
    level = logging.WARNING if action.progress.locked else logging.INFO
    logger.log(level, "%s", " ".join(what_was_done(action.verb, action.progress)))
    return action.progress.changed
