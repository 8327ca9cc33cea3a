"""Gives back the prefetched tasks of a queue, a limit or a key that has been paused."""

from __future__ import annotations

import asyncio

from pgflowq.db.database import Database
from pgflowq.db.loops import on_loop
from pgflowq.worker.claimer import Claimer
from pgflowq.worker.dispatcher import Dispatcher
from pgflowq.worker.in_flight import InFlightTask, PoolTask

_PAUSED = """
    select pgflowq.paused_queues(%s::text[]),
        array(select array[name, key] from pgflowq.paused_limits(%s::text[], %s::text[]))
"""


class PauseWatcher:
    """Keeps no list of what is paused, since claims refuse that anyway.

    Behind a pooler the listener hears nothing, and wakes it several times a second instead.
    """

    def __init__(self, database: Database, claimer: Claimer, dispatcher: Dispatcher) -> None:
        self._database = database
        self._claimer = claimer
        self._dispatcher = dispatcher
        self._must_check = asyncio.Event()
        self._must_check_after_claim = False
        database.listener.subscribe("pgflowq_pauses", on_loop(self._on_notified))

    def notice_claim(self) -> None:
        """A claim that was under way when a pause was announced may not have seen the pause."""
        if self._must_check_after_claim:
            self._must_check_after_claim = self._claimer.claims_under_way > 1
            self._must_check.set()

    async def give_back_paused(self) -> None:
        """Wait until something may have been paused, and give back its unstarted tasks."""
        await self._must_check.wait()
        self._must_check.clear()
        tasks = [task for task in self._dispatcher.unstarted() if isinstance(task, InFlightTask)]
        if not tasks:
            return
        held_queues = list({task.claimed.queue_name for task in tasks})
        charged = dict.fromkeys(pair for task in tasks for pair in task.limits.items())
        params = [held_queues, [name for name, _ in charged], [key for _, key in charged]]
        ((queues, pairs),) = await asyncio.to_thread(self._database.fetch_once, _PAUSED, params)
        keys = set(map(tuple, pairs))

        def is_paused(task: PoolTask) -> bool:
            return isinstance(task, InFlightTask) and (
                task.claimed.queue_name in queues or not keys.isdisjoint(task.limits.items())
            )

        if queues or keys:
            self._dispatcher.give_back_unstarted(is_paused)

    def _on_notified(self) -> None:
        self._must_check.set()
        self._must_check_after_claim = self._claimer.claims_under_way > 0
