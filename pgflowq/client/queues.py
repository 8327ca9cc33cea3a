"""Creates the queues of flows that have too many for one transaction."""

from __future__ import annotations

from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.definitions.graph import Graph

SQL = statements(__file__)

_QUEUES_PER_TRANSACTION = 20


def create_many_queues(database: Database, graphs: list[Graph]) -> None:
    """Create the queues in batches, unless they are few enough for registration to do it.

    A new queue holds about a dozen locks until its transaction ends, and the server's room for
    locks is shared with the application.
    """
    queues = sorted({step["queue"] for graph in graphs for step in graph["steps"] if step["queue"]})
    if len(queues) > _QUEUES_PER_TRANSACTION:
        for start in range(0, len(queues), _QUEUES_PER_TRANSACTION):
            database.fetch(SQL["create"], [queues[start : start + _QUEUES_PER_TRANSACTION]])
