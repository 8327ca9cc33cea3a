"""Answers a handler's requests for checkpoints and streams, in place of a worker's supervisor."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from pgflowq.client.client import Client
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.execution.requests import Answer, Request, answers_in, statement_for

_RETRY_SECONDS = 0.01


class DirectLink:
    """Answers on a thread of its own, so that a timeout never cuts a statement in two."""

    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._database = client.database
        self._catalog = catalog
        self._thread = ThreadPoolExecutor(1)

    def ask(self, request: Request) -> Answer:
        return self._thread.submit(self._answer, request).result()

    async def aask(self, request: Request) -> Answer:
        return await asyncio.wrap_future(self._thread.submit(self._answer, request))

    def drain(self) -> None:
        """Wait for what a stopped handler has asked. Its locks would hold up the task's report."""
        self._thread.submit(lambda: None).result()

    def _answer(self, request: Request) -> Answer:
        if request.action == "version":
            version_id = self._catalog.look_up_version(request.name or "", request.value.decode())
            self._catalog.refresh()
            return "ok", version_id
        while True:
            rows = self._database.fetch_once(*statement_for([request], is_resent=False))
            if (answer := answers_in(rows, [request])[0])[0] != "busy":
                return answer
            time.sleep(_RETRY_SECONDS)
