"""An app's link to its database: the versions that it has registered, and the runs it awaits."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from pydantic_core import to_json

from pgflowq.db.database import Database, Rows
from pgflowq.db.statements import statements
from pgflowq.db.url import DatabaseUrl
from pgflowq.errors import DatabaseUnavailable
from pgflowq.flows.environments import Variant, variant_of
from pgflowq.flows.queues import create_many_queues
from pgflowq.flows.watcher import RunWatcher

if TYPE_CHECKING:
    from pgflowq.flows.flow import Flow

SQL = statements(__file__)


class Version(NamedTuple):
    """Names a version for good, which its id alone does not.

    After a restore, or a failover that lost commits, the database may give an id out again.
    """

    version_id: int
    registered_at: datetime


class Client:
    def __init__(self, url: DatabaseUrl | None) -> None:
        self.database = Database(url)
        self.watcher = RunWatcher(self.database)
        self._known: dict[tuple[Flow, str | None], tuple[Version, Variant | None]] = {}

    def version_to_start(self, flow: Flow) -> tuple[Version, Variant | None]:
        """The flow's version in its app's environment, with the overrides if there are any.

        It is remembered, so the statement that uses it must check that the database still has it.
        """
        app = flow._app
        key = (flow, app._environment if app._environments else None)
        if not (known := self._known.get(key)):
            known = self._known[key] = self.database.persist(lambda: self._look_up(*key))
        return known

    def _look_up(self, flow: Flow, environment: str | None) -> tuple[Version, Variant | None]:
        version_id = self.version_of(flow)
        variant = variant_of(self.database, version_id, environment) if environment else None
        params = [variant.version_id if variant else version_id, flow.name]
        if not (rows := self.database.fetch_once(SQL["version"], params)):
            raise DatabaseUnavailable(f'The database lost "{flow.name}" as it was registered.')
        return Version(*rows[0]), variant

    def version_of(self, flow: Flow) -> int:
        """The id that the database has now for this process's flow, registered if need be."""
        return self.register([flow])[flow]

    def register(self, flows: Iterable[Flow]) -> dict[Flow, int]:
        """Register flows with their subflows, all or none, and create their queues."""
        ordered = list(dict.fromkeys(each for flow in flows for each in flow._with_subflows()))
        graphs = [flow._graph() for flow in ordered]
        create_many_queues(self.database, graphs)
        limits = list(ordered[0]._app._limits.values()) if ordered else []
        params = [to_json(graphs).decode(), to_json(limits).decode()]
        ((version_ids,),) = self.database.fetch(SQL["register"], params)
        return dict(zip(ordered, version_ids, strict=True))

    def forget_versions(self) -> None:
        self._known.clear()

    def runs(self, flow: str | None, status: str | None, workflow: str | None, limit: int) -> Rows:
        """The ids and flow names of the newest runs."""
        params = {"flow": flow, "status": status, "workflow": workflow, "limit": limit}
        return self.database.fetch(SQL["list_runs"], params)

    def close(self) -> None:
        self.watcher.close()
        self.database.close()
