"""The methods of `App` that save ways to run a flow, on a schedule or on demand."""

from __future__ import annotations

from typing import Any, Unpack, overload

from pgflowq.api.flow import Flow
from pgflowq.api.task import Task
from pgflowq.api.workflow import Workflow
from pgflowq.client.client import Client
from pgflowq.definitions.app import AppDefinition
from pgflowq.definitions.importing import is_importing
from pgflowq.definitions.options import check_label, refuse_unknown
from pgflowq.definitions.workflow import (
    CronWorkflowOptions,
    IntervalWorkflowOptions,
    ScheduleOptions,
)
from pgflowq.errors import DefinitionError
from pgflowq.schedules import declaring, saving, stored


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

        Workers fire the schedules, so no other process has to run. Call it in a module that they
        import. For a schedule that is made while the program runs, use `schedule`.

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
        flow = self._own_flow(flow, "workflow()")
        self._definition.add_workflow(name, flow._definition, options)
        if self._definition.was_imported and not is_importing():
            declaring.warn_of_no_worker(name, "is defined too late for any worker to see it")
        return Workflow(self._client, name, flow)

    def schedule(
        self, name: str, flow: Flow | Task[..., Any, Any], **options: Unpack[ScheduleOptions]
    ) -> Workflow:
        """Make or change a schedule while the program runs, from any process.

        It is a workflow that is saved only in the database, so it lasts through deploys until
        `unschedule` removes it. Any worker that has the flow fires it. Inside `pgflowq.transaction`
        it commits or rolls back with that transaction.

        Calling it again replaces every option. The next tick stays unless `cron`, `timezone` or
        `every` has changed, and a paused schedule stays paused.

        Args:
            name: Up to 128 letters, digits, dots, hyphens and underscores. It is unique in the
                database, so put the customer's id in it.
            flow: A flow or task of this app.
            **options: `cron` and `timezone`, or `every`. Also `input`, `labels`, `connection` and
                the other options of `workflow`. `environment` is this app's by default. See
                `ScheduleOptions`.

        Returns:
            The workflow, with which to run it now or read its firings.

        Raises:
            DefinitionError: An option is wrong, or a workflow in code has the name.
            PayloadError: The input does not fit the flow, or a label is past its limits.
            TransactionError: The caller's connection cannot be used.

        Example:
            ```python
            app.schedule(
                "report-42", send_report, input={"customer": 42}, cron="0 8 * * mon",
                timezone="Europe/Paris", labels={"customer": 42},
            )
            ```
        """
        flow = self._own_flow(flow, "schedule()")
        saved = self._options_to_save(name, flow, options)
        saving.create(self._client, name, flow.name, saved, True, options.get("connection"))
        return Workflow(self._client, name, flow)

    async def aschedule(
        self, name: str, flow: Flow | Task[..., Any, Any], **options: Unpack[ScheduleOptions]
    ) -> Workflow:
        """Like `schedule`, without blocking the event loop. It takes async connections too."""
        flow = self._own_flow(flow, "aschedule()")
        saved = self._options_to_save(name, flow, options)
        connection = options.get("connection")
        await saving.acreate_or_replace(self._client, name, flow.name, saved, connection)
        return Workflow(self._client, name, flow)

    def unschedule(self, name: str, *, connection: object = None) -> bool:
        """Remove a schedule that was made at run time. The runs that it has started go on.

        Args:
            name: The schedule's name.
            connection: A connection with whose transaction the removal commits. The default is
                that of the enclosing `pgflowq.transaction`, if there is one.

        Returns:
            Whether there was such a schedule.

        Raises:
            DefinitionError: The workflow is defined in code.
        """
        return saving.unschedule(self._client.database, self._not_in_code(name), connection)

    async def aunschedule(self, name: str, *, connection: object = None) -> bool:
        """Like `unschedule`, without blocking the event loop. It takes async connections too."""
        return await saving.aunschedule(self._client.database, self._not_in_code(name), connection)

    def list_workflows(self, search: str | None = None) -> list[stored.WorkflowState]:
        """List the database's workflows, after registering this app's if no worker has yet.

        Args:
            search: Only those with this text in their name, those of the flow with this name, or
                those with this label, written as `"customer=42"`.

        Returns:
            Each workflow's state, in the order of their names.
        """
        if search is not None and not (isinstance(search, str) and search.isprintable()):
            raise DefinitionError(f"search= takes printable text, not {search!r}.")
        return declaring.list_workflows(self._client, search)

    def _own_flow(self, flow: Flow | Task[..., Any, Any], method: str) -> Flow:
        flow = flow.flow if isinstance(flow, Task) else flow
        if not isinstance(flow, Flow) or flow._client is not self._client:
            raise DefinitionError(f"{method} takes a flow or task of this app, not {flow!r}.")
        return flow

    def _not_in_code(self, name: str) -> str:
        if check_label(name, "a workflow") in self._definition.workflows:
            raise DefinitionError(
                f'Workflow "{name}" is defined in code, so it can only be changed or removed there.'
            )
        return name

    def _options_to_save(self, name: str, flow: Flow, options: ScheduleOptions) -> dict[str, Any]:
        owner = f'workflow "{self._not_in_code(name)}"'
        refuse_unknown(options, ScheduleOptions.__annotations__, owner)
        if options.get("cron") is None and options.get("every") is None:
            raise DefinitionError(f"{owner}: A schedule needs cron= or every=.")
        saved = dict(flow._definition.with_step_names(options))
        saved.pop("connection", None)
        return saved | {"environment": options.get("environment") or self._definition.environment}
