"""What all the parts of one running worker share."""

from __future__ import annotations

import asyncio
import uuid

from pgflowq.client.client import Client
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.service import DedicatedConnection


class WorkerState:
    """A worker that starts over gets a new one of these, and with it a new id."""

    def __init__(self, client: Client, settings: WorkerSettings) -> None:
        self.id = str(uuid.uuid4())
        self.client = client
        self.database = client.database
        self.settings = settings
        self.catalog = Catalog(client, settings.queues)
        self.draining = asyncio.Event()
        """Set once the worker takes no more tasks."""
        self.connections: list[DedicatedConnection] = []

    def new_connection(self, name: str) -> DedicatedConnection:
        """A connection for one service, which the supervisor closes when the worker stops."""
        self.connections.append(DedicatedConnection(self.database, name))
        return self.connections[-1]
