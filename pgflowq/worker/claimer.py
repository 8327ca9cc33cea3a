"""Claims tasks when a queue has news and the pool has room."""

from __future__ import annotations

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterable

from pgflowq.db.statements import statements
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker.catalog import Catalog, ServedStep
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.prefetch import ALONE, OVERLAPPING, PrefetchTier
from pgflowq.worker.process.protocol import ClaimedTask
from pgflowq.worker.service import DedicatedConnection

SQL = statements(__file__)

_QUEUES_PER_CLAIM = 16
_TASKS_PER_CLAIM = 1000
_REST_SECONDS = 0.003


class Claimer:
    def __init__(
        self,
        line: DedicatedConnection,
        worker_id: str,
        worker: WorkerSettings,
        catalog: Catalog,
        *,
        budgets: Callable[[bool], list[int]],
        on_claimed: Callable[[list[InFlightTask], float], None],
    ) -> None:
        self.is_claiming = False
        self._line = line
        self._worker_id = worker_id
        self._worker = worker
        self._catalog = catalog
        self._budgets = budgets
        self._on_claimed = on_claimed
        self._wake = asyncio.Event()
        # The queues that are worth a look, in turn, each with the budgets that it waits for.
        self._due: dict[str, list[int]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._steps: dict[int, ServedStep] = {}
        self._paces: dict[int, PrefetchTier] = {}
        self._budget_of_step = "{}"
        self._budgets_in_use: set[int] = set()
        self._retimed: set[int] = set()
        self._rest_until = 0.0
        self._has_left_tasks = False

    def look_at(self, queue: str) -> None:
        self._due[queue] = []
        self._wake.set()

    def notice_results(self, finished: list[InFlightTask]) -> None:
        self._retimed.update(assignment.job.step_id for assignment in finished)

    def notice_room(self) -> None:
        if self._due:
            self._wake.set()

    async def has_work(self) -> bool:
        """Whether anything that this worker can run is due or running, here or elsewhere."""
        self._update_paces()
        params = [list(self._catalog.channels), self._budget_of_step, *self._pin]
        return bool((await self._line.fetch(SQL["has_work"], params))[0][0])

    async def claim(self) -> None:
        while True:
            if self._due and not self.is_claiming:
                if (rest := self._rest_until - time.monotonic()) > 0:
                    await asyncio.sleep(rest)
                    continue
                budgets = self._useful_budgets()
                if any(budgets) and (queues := self._worth_trying(budgets)):
                    await self._claim(SQL["claim"], [], queues, budgets)
                    return
            self._wake.clear()
            await self._wake.wait()

    async def settle_and_claim(self, finished: list[InFlightTask], reports: str) -> bool:
        """On a quiet worker, record completions and claim what follows in one transaction.

        That takes a commit, a notification and a round trip out of each step of a chain.
        Returns False, having done nothing, if the worker is busy or nothing can follow here.
        """
        following = {queue for assignment in finished for queue in assignment.step.next_queues}
        queues = [queue for queue in following if queue in self._catalog.channels]
        if self.is_claiming or not 0 < len(queues) <= _QUEUES_PER_CLAIM:
            return False
        if not self._due.keys() <= following or not any(budgets := self._useful_budgets()):
            return False
        if not await self._claim(SQL["settle_and_claim"], [reports], queues, budgets):
            return False
        # Its own notification is on the way, and the next step's claim will answer it for free.
        if not self._has_left_tasks:
            self._rest_until = time.monotonic() + _REST_SECONDS
        return True

    async def _claim(
        self, statement: str, leading: list[str], queues: list[str], budgets: list[int]
    ) -> bool:
        """Returns whether it took place. News that comes meanwhile makes a queue due again."""
        for queue in queues:
            self._due.pop(queue, None)
        self.is_claiming = True
        self._has_left_tasks = False
        unvisited = dict.fromkeys(queues)
        try:
            asked_at, paces, steps = time.monotonic(), self._paces, self._steps
            lease = f"{self._worker.lease:f} s"
            wishes = [_array(queues), self._budget_of_step, _array(budgets), lease, *self._pin]
            params = [*leading, self._worker_id, *wishes, *self._catalog.newest_version]
            if not (rows := await self._line.fetch(statement, params)):
                self._catalog.on_outdated()
                return False
            assignments, now = [], time.monotonic()
            for job in map(ClaimedTask._make, rows):
                if job.token is None:
                    del unvisited[job.queue_name]
                    self._plan_next_look(job)
                else:
                    pace = ALONE if job.lost_leases else paces[job.step_id]
                    assignments.append(InFlightTask(job, steps[job.step_id], pace, now))
            if assignments:
                self._on_claimed(assignments, asked_at)
            return True
        finally:
            self.is_claiming = False
            if unvisited:
                self._due = {queue: [] for queue in unvisited} | self._due
            self.notice_room()

    @property
    def _pin(self) -> tuple[str | None, bool]:
        return self._worker.git_commit, self._worker.pinned_only

    def _useful_budgets(self) -> list[int]:
        self._update_paces()
        rooms = self._budgets(OVERLAPPING.budget in self._budgets_in_use)
        return [
            min(room, _TASKS_PER_CLAIM) if number in self._budgets_in_use else 0
            for number, room in enumerate(rooms, 1)
        ]

    def _worth_trying(self, budgets: list[int]) -> list[str]:
        worthwhile = (
            queue
            for queue, awaited in self._due.items()
            if not awaited or any(budgets[number - 1] for number in awaited)
        )
        return list(itertools.islice(worthwhile, _QUEUES_PER_CLAIM))

    def _plan_next_look(self, row: ClaimedTask) -> None:
        queue = row.queue_name
        if timer := self._timers.pop(queue, None):
            timer.cancel()
        if row.look_again_in == 0:
            self._due[queue] = []
            self._has_left_tasks = True
            return
        if row.awaited_budgets:
            self._due.setdefault(queue, row.awaited_budgets)
        if row.look_again_in is not None:
            loop = asyncio.get_running_loop()
            self._timers[queue] = loop.call_later(row.look_again_in, self.look_at, queue)

    def _update_paces(self) -> None:
        """Follow new steps, and the stopwatches of those that have had results."""
        changed: Iterable[int] = self._retimed
        self._retimed = set()
        if self._steps is not self._catalog.steps:
            changed = self._steps = self._catalog.steps
        news = {
            step_id: pace
            for step_id in changed
            if (pace := _pace_of(self._steps[step_id])) is not self._paces.get(step_id)
        }
        if news:
            self._paces = self._paces | news
            self._budget_of_step = json.dumps({i: pace.budget for i, pace in self._paces.items()})
            self._budgets_in_use = {pace.budget for pace in (ALONE, *self._paces.values())}
            self._due = {queue: [] for queue in self._due}


def _pace_of(step: ServedStep) -> PrefetchTier:
    if step.is_async:
        return OVERLAPPING
    return step.stopwatch.pace if step.can_wait else ALONE


def _array(values: list[str] | list[int]) -> str:
    """A PostgreSQL array of numbers or printable names, in a tenth of psycopg's time."""
    return "{" + json.dumps(values, ensure_ascii=False)[1:-1] + "}"
