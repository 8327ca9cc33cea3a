"""Claims tasks when a queue may have some and the children have room for them."""

from __future__ import annotations

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

from pgflowq.broker.bookmarks import Bookmarks
from pgflowq.db.statements import Prepared, array_literal
from pgflowq.worker.catalog import ServedStep
from pgflowq.worker.execution.records import CLAIM_COLUMNS, ClaimedTask
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.prefetch import ALONE, DEPTHS, OVERLAPPING, UNTRIED
from pgflowq.worker.service import WorkerState

# If the database has lost the catalog's newest version, as after a restore, the step ids may have
# come to mean other steps. A claim then does nothing and returns no row.
_IF_VERSION_EXISTS = """
    where exists (select from pgflowq.flow_versions where version_id = %s and registered_at = %s)
"""
_CLAIM = Prepared(f"""
    select {CLAIM_COLUMNS} from pgflowq.claim_tasks(%s, %s, %s, %s, %s, %s, %s, %s, %s)
    {_IF_VERSION_EXISTS}
""")
_SETTLE_AND_CLAIM = Prepared(f"""
    select {CLAIM_COLUMNS} from pgflowq.settle_and_claim(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s)
    {_IF_VERSION_EXISTS}
""")
_HAS_WORK = "select pgflowq.has_work(%s, %s::jsonb, %s, %s, %s)"

_QUEUES_PER_CLAIM = 16
_TASKS_PER_CLAIM = 1000
_PAUSE_SECONDS = 0.003


class Claimer:
    """Decides when to claim, from which queues, and how many tasks.

    `budgets` says how many tasks of each prefetch depth there is room for. It is told whether the
    worker has async steps. `on_claimed` gets the tasks, and the time just before their claim.
    """

    def __init__(
        self,
        worker: WorkerState,
        budgets: Callable[[bool], dict[int, int]],
        on_claimed: Callable[[list[InFlightTask], float], None],
    ) -> None:
        self.is_claiming = False
        self.connection = worker.new_connection("claim")
        self._worker = worker
        self._catalog = worker.catalog
        self._pin = worker.settings.git_commit, worker.settings.pinned_only
        self._environment = worker.settings.environment
        self._budgets = budgets
        self._on_claimed = on_claimed
        self._wake = asyncio.Event()
        # The queues to claim from next, in order, each with the budgets that it needs room in.
        self._due: dict[str, list[int]] = {}
        self._bookmarks = Bookmarks()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._steps: dict[int, ServedStep] = {}
        self._depths: dict[int, int] = {}
        self._budget_of_step = "{}"
        self._depths_in_use: set[int] = set()
        self._prefetches_untried = False
        self._steps_with_results: set[int] = set()
        self._paused_until = 0.0
        self._has_left_tasks = False

    def look_at(self, queue: str) -> None:
        """Claim from a queue as soon as there is room."""
        self._due[queue] = []
        self._wake.set()

    def notice_results(self, finished: list[InFlightTask]) -> None:
        self._steps_with_results.update(task.claimed.step_id for task in finished)

    def notice_room(self) -> None:
        if self._due:
            self._wake.set()

    async def has_work(self) -> bool:
        """Whether anything that this worker can run is due or running, here or elsewhere."""
        self._update_depths()
        params = [list(self._catalog.channels), self._budget_of_step, *self._pin, self._environment]
        rows = await self.connection.fetch(_HAS_WORK, params)
        return bool(rows[0][0])

    async def claim(self) -> None:
        """Wait until a claim is worthwhile, and make it."""
        while True:
            if self._due and not self.is_claiming:
                if (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                    continue
                budgets = self._useful_budgets()
                if any(budgets) and (queues := self._worth_trying(budgets)):
                    await self._claim(_CLAIM, [], queues, budgets)
                    return
            self._wake.clear()
            await self._wake.wait()

    async def settle_and_claim(self, finished: list[InFlightTask], reports: str) -> bool:
        """On a quiet worker, record completions and claim what follows in one transaction.

        That takes a commit, a notification and a round trip out of each step of a chain.
        Returns False, having done nothing, if the worker is busy or nothing can follow here.
        """
        following = {queue for task in finished for queue in task.step.next_queues}
        queues = [queue for queue in following if queue in self._catalog.channels]
        if self.is_claiming or not 0 < len(queues) <= _QUEUES_PER_CLAIM:
            return False
        if not self._due.keys() <= following or not any(budgets := self._useful_budgets()):
            return False
        if not await self._claim(_SETTLE_AND_CLAIM, [reports], queues, budgets):
            return False
        # This transaction's own notification is about to arrive. Pause rather than claim for it,
        # because the next step's `settle_and_claim` will look at the same queues anyway.
        if not self._has_left_tasks:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return True

    async def _claim(
        self, statement: str, reports: list[str], queues: list[str], budgets: list[int]
    ) -> bool:
        """Return whether the claim took place. A notification meanwhile makes a queue due again."""
        for queue in queues:
            self._due.pop(queue, None)
        self.is_claiming = True
        self._has_left_tasks = False
        unvisited = dict.fromkeys(queues)
        try:
            asked_at, depths, steps = time.monotonic(), self._depths, self._steps
            lease = f"{self._worker.settings.lease:f} s"
            wanted = [
                array_literal(queues),
                self._budget_of_step,
                array_literal(budgets),
                lease,
                *self._pin,
                self._bookmarks.of(queues),
                self._environment,
            ]
            params = [*reports, self._worker.id, *wanted, *self._catalog.newest_version]
            if not (rows := await self.connection.fetch(statement, params)):
                self._catalog.on_outdated()
                return False
            tasks, now = [], time.monotonic()
            for claimed in map(ClaimedTask._make, rows):
                if claimed.token is None:
                    del unvisited[claimed.queue_name]
                    self._bookmarks.keep(claimed.queue_name, claimed.details)
                    self._plan_next_look(claimed)
                else:
                    depth = ALONE if claimed.lost_leases else depths[claimed.step_id]
                    tasks.append(InFlightTask(claimed, steps[claimed.step_id], depth, now))
            if tasks:
                _record_keys(tasks)
                self._on_claimed(tasks, asked_at)
            return True
        finally:
            self.is_claiming = False
            if unvisited:
                self._due = {queue: [] for queue in unvisited} | self._due
            self.notice_room()

    def _useful_budgets(self) -> list[int]:
        """The room at each depth, or zero for a depth that none of the steps has."""
        self._update_depths()
        rooms = self._budgets(OVERLAPPING in self._depths_in_use)
        return [
            min(rooms.get(depth, 0), _TASKS_PER_CLAIM) if depth in self._depths_in_use else 0
            for depth in DEPTHS
        ]

    def _worth_trying(self, budgets: list[int]) -> list[str]:
        worthwhile = (
            queue
            for queue, awaited in self._due.items()
            if not awaited or any(budgets[number - 1] for number in awaited)
        )
        return list(itertools.islice(worthwhile, _QUEUES_PER_CLAIM))

    def _plan_next_look(self, row: ClaimedTask) -> None:
        """Act on the row in which a claim says when a queue is worth visiting again."""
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

    def _update_depths(self) -> None:
        """Work out the prefetch depth of each step for which it may have changed."""
        changed: Iterable[int] = self._steps_with_results
        self._steps_with_results = set()
        prefetches_untried = self._catalog.stopwatch.allows(UNTRIED)
        if self._steps is not self._catalog.steps or prefetches_untried != self._prefetches_untried:
            changed = self._steps = self._catalog.steps
            self._prefetches_untried = prefetches_untried
        moved = {
            step_id: depth
            for step_id in changed
            if (depth := self._steps[step_id].depth) != self._depths.get(step_id)
        }
        if moved:
            self._depths = self._depths | moved
            budgets = {step_id: DEPTHS.index(depth) + 1 for step_id, depth in self._depths.items()}
            self._budget_of_step = json.dumps(self._catalog.with_decline_markers(budgets))
            self._depths_in_use = {ALONE, *self._depths.values()}
            self._due = {queue: [] for queue in self._due}


def _record_keys(tasks: list[InFlightTask]) -> None:
    for step, of_step in itertools.groupby(tasks, attrgetter("step")):
        if step.recent_keys:
            step.recent_keys.record([task.claimed.detail("key") for task in of_step])
