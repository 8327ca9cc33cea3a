"""`Workflow`: a saved way to run a flow, on a schedule or on demand."""

from __future__ import annotations

from datetime import datetime

from pgflowq.api.flow import Flow
from pgflowq.client.client import Client
from pgflowq.client.run import Run
from pgflowq.definitions.flow import Outputs
from pgflowq.releases.checkout import current_commit
from pgflowq.schedules import saved
from pgflowq.schedules.declaring import declared
from pgflowq.schedules.planning import new_run


class Workflow:
    """Made by `app.workflow(...)`."""

    def __init__(self, client: Client, name: str, flow: Flow) -> None:
        self.name = name
        self.flow = flow
        self._client = client

    def run_now(self) -> Run[Outputs]:
        """Start a run, whatever the schedule, a pause or a run that is going."""
        client = self._client
        definition = declared(client, self.name)
        run = new_run(client.database, definition, client.app.environment, current_commit())
        return client.run_of_flow(saved.start(client.database, run), self.flow.name)

    def backfill(self, start: datetime, end: datetime) -> list[Run[Outputs]]:
        """Run the past slots from `start` to `end`, both included. One that has a run keeps it."""
        client = self._client
        definition = declared(client, self.name)
        row = {**saved.find(client.database, self.name).row, **vars(definition)}
        own = saved.Saved(row, client.app.environment)
        run_ids = saved.start_slots(client.database, own, start, end)
        return [client.run_of_flow(run_id, self.flow.name) for run_id in run_ids]

    def pause(self) -> None:
        """Stop firing, through restarts and deploys, until it is resumed."""
        declared(self._client, self.name)
        saved.pause(self._client.database, self.name)

    def resume(self) -> None:
        """Go on with the next slot from now."""
        declared(self._client, self.name)
        saved.resume(self._client.database, self.name)

    def firings(self) -> list[saved.Firing]:
        """What became of the latest hundred slots, the newest first."""
        declared(self._client, self.name)
        return saved.firings(self._client.database, self.name)

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"
