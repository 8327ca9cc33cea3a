"""Hands claimed tasks to children, and sees each through to a result."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from pgflowq.broker.leases import Lease
from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker.in_flight import InFlightTask, StopReason
from pgflowq.worker.prefetch import ALONE, OVERLAPPING, PACES, SLOW_SECONDS
from pgflowq.worker.process.child_handle import ChildProcess
from pgflowq.worker.process.fork_server import ForkServer
from pgflowq.worker.process.pool import ProcessPool
from pgflowq.worker.process.protocol import Result

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.worker")

KILL_AFTER_SECONDS = 2.0
"""How long a handler has to stop before its child is killed."""

_TICK_SECONDS = 0.025
_LONGEST_WAIT_SECONDS = 0.5


class Dispatcher:
    """Every task that it is given comes out through `on_finished`, once, with a result."""

    def __init__(
        self,
        forker: ForkServer,
        worker: WorkerSettings,
        database: Database,
        queues: Iterable[str],
        *,
        on_finished: Callable[[list[InFlightTask]], None],
        on_room: Callable[[], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.held: dict[Lease, InFlightTask] = {}
        self._worker = worker
        self._database = database
        self._on_finished = on_finished
        self._on_room = on_room
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[InFlightTask] = deque()
        self._idle: list[ChildProcess] = []
        self._available: set[ChildProcess] = set()
        self._held_at_pace = dict.fromkeys([*PACES, OVERLAPPING], 0)
        self._tick: asyncio.TimerHandle | None = None
        greeting = tuple(database.payload_limits), list(queues)
        self._brood = ProcessPool(
            forker,
            worker.concurrency,
            lambda: ChildProcess(forker, greeting, self._hear, self._answer),
            self._mourn,
            on_failure,
        )

    def budgets(self, with_async: bool) -> list[int]:
        """How many more tasks of each pace to claim.

        Quicker tasks do not count against slower ones: their children will be free in a moment.
        """
        budgets, free = [], float(len(self._available))
        for pace in PACES:
            free -= self._held_at_pace[pace] / pace.depth
            room = int(free * pace.depth + 1e-6)
            # While half of what may be claimed ahead is still here, a larger claim can wait.
            reserve = len(self._available) * (pace.depth - 1)
            budgets.append(room if room > 0 and (room >= reserve / 2 or not self._waiting) else 0)
        overlap = sum(map(self._overlap_room, self._available)) if with_async else 0
        return [*budgets, overlap]

    def add(self, assignments: list[InFlightTask]) -> None:
        in_turn: list[InFlightTask] = []
        overlapping: list[InFlightTask] = []
        for assignment in assignments:
            self.held[assignment.lease] = assignment
            self._held_at_pace[assignment.pace] += 1
            (overlapping if assignment.pace is OVERLAPPING else in_turn).append(assignment)
        if overlapping:
            self._spread(overlapping)
        # Within a claim the quick go first, or a backlog of slow ones would starve them.
        in_turn.sort(key=lambda assignment: -assignment.pace.budget)
        self._waiting = deque(sorted([*self._waiting, *in_turn], key=lambda a: -a.job.priority))
        self._dispatch()
        if self._tick is None:
            self._tick = self._loop.call_later(_TICK_SECONDS, self._watch)

    def stop(self, leases: Iterable[Lease], reason: StopReason) -> None:
        """Give back those of the tasks that have not started, and interrupt the others."""
        targets = {a for lease in leases if (a := self.held.get(lease)) and not a.stop_reason}
        if not targets:
            return
        for child in {a.child for a in targets if a.child and a.pace is not OVERLAPPING}:
            self._take_back(child)
        for assignment in targets:
            assignment.stop_reason = reason
            if assignment.child:
                assignment.kill_at = time.monotonic() + KILL_AFTER_SECONDS
                assignment.child.interrupt(assignment)
        self._give_back(lambda assignment: assignment in targets)
        self._dispatch()

    def give_back_unstarted(self) -> None:
        for child in self._brood.children:
            self._take_back(child)
        self._give_back(lambda assignment: True)

    async def close(self) -> None:
        await self._brood.close()

    def _dispatch(self) -> None:
        waiting, now = self._waiting, time.monotonic()
        while waiting and self._idle:
            share = math.ceil(len(waiting) / len(self._idle))
            child = self._idle.pop()
            batch = [waiting.popleft()]
            size = min(share, batch[0].pace.batch, self._tasks_left(child))
            while len(batch) < size and waiting[0].pace is batch[0].pace:
                batch.append(waiting.popleft())
            batch[0].began_at = now
            child.run_in_turn(batch)

    def _spread(self, assignments: list[InFlightTask]) -> None:
        """Share async tasks among the children, the least busy first."""
        children = sorted(self._available, key=self._overlap_room)
        for place, child in enumerate(children):
            share = min(len(assignments) // (len(children) - place), self._overlap_room(child))
            if share:
                child.run_overlapping(assignments[:share])
                assignments = assignments[share:]
                self._update(child)
        self._finish((a, Result(a.job.token, "released")) for a in assignments)

    def _overlap_room(self, child: ChildProcess) -> int:
        return min(self._worker.async_concurrency - len(child.overlapping), self._tasks_left(child))

    def _tasks_left(self, child: ChildProcess) -> int:
        most = self._worker.max_tasks_per_child
        return most - child.tasks_given if most else 2**31

    def _hear(self, child: ChildProcess, messages: list[Any]) -> None:
        finished = []
        for message in messages:
            token = message[0]
            if token == "ready":
                child.is_ready = True
            elif token == "retire":
                child.is_retiring = True
                self._take_back(child)
            elif token == "began":
                child.overlapping[message[1]].began_at = time.monotonic()
            else:
                result = Result._make(message)
                assignment = child.overlapping.pop(token, None) or child.queued.popleft()
                assignment.step.stopwatch.record(result.seconds)
                finished.append((assignment, result))
        if child.queued and child.queued[0].began_at is None:
            child.queued[0].began_at = time.monotonic()
        self._update(child)
        self._dispatch()
        self._finish(finished)

    def _update(self, child: ChildProcess) -> None:
        """Put a child where its state says: idle, available, or on its way out."""
        if child.is_retiring or (not child.queued and self._tasks_left(child) <= 0):
            child.is_retiring = True
            self._available.discard(child)
            if child in self._idle:
                self._idle.remove(child)
            if not child.queued and not child.overlapping:
                child.dismiss()
        elif child.is_ready:
            self._available.add(child)
            if not child.queued and child not in self._idle:
                self._idle.append(child)

    def _finish(self, results: Iterable[tuple[InFlightTask, Result]]) -> None:
        finished = []
        for assignment, result in results:
            del self.held[assignment.lease]
            self._held_at_pace[assignment.pace] -= 1
            assignment.result = assignment.judged(result) if assignment.stop_reason else result
            finished.append(assignment)
        if finished:
            self._on_finished(finished)
        self._on_room()

    def _take_back(self, child: ChildProcess) -> None:
        self._waiting.extendleft(reversed(child.take_back()))
        self._update(child)

    def _give_back(self, is_unwanted: Callable[[InFlightTask], bool]) -> None:
        if unwanted := [assignment for assignment in self._waiting if is_unwanted(assignment)]:
            self._waiting = deque(a for a in self._waiting if not is_unwanted(a))
            self._finish((a, Result(a.job.token, "released")) for a in unwanted)

    def _watch(self) -> None:
        """Enforce timeouts, and free what waits behind a slow task."""
        self._tick = self._loop.call_later(_TICK_SECONDS, self._watch) if self.held else None
        now = time.monotonic()
        stale = now - _LONGEST_WAIT_SECONDS
        overdue = []
        for child in self._brood.children:
            for assignment in child.running:
                timeout, began_at = assignment.step.spec["timeout"], assignment.began_at
                if now > assignment.kill_at and not child.was_killed:
                    logger.warning("killing child %s: its handler did not stop", child.pid)
                    child.kill()
                    self._update(child)
                elif timeout is not None and began_at is not None and now > began_at + timeout:
                    overdue.append(assignment.lease)
            if child.queued and child.queued[0].pace is not ALONE:
                self._check_pace(child, now)
            if len(child.queued) > 1 and child.queued[-1].claimed_at < stale:
                self._take_back(child)
        self.stop(overdue, "timeout")
        self._dispatch()
        self._give_back(lambda assignment: assignment.claimed_at < stale)

    def _check_pace(self, child: ChildProcess, now: float) -> None:
        head = child.queued[0]
        if head.began_at is not None and now > head.began_at + SLOW_SECONDS:
            head.step.stopwatch.reset()
            self._held_at_pace[head.pace] -= 1
            self._held_at_pace[ALONE] += 1
            head.pace = ALONE
            self._take_back(child)

    def _mourn(self, child: ChildProcess, cause: str) -> None:
        """Settle the tasks of a dead child, charging an attempt only to a certain culprit."""
        self._take_back(child)
        victims = [*child.queued, *child.overlapping.values()]
        if victims and not child.was_killed:
            logger.warning("child %s %s", child.pid, cause)
        results = []
        for victim in victims:
            # One that has been in such a crowd before has the main thread to itself this time.
            is_culprit = len(victims) == 1 or victim.job.lost_leases > 0
            outcome = "released" if child.was_killed else "failed" if is_culprit else "lost"
            error = None if child.was_killed else f"its process {cause}"
            results.append((victim, Result(victim.job.token, outcome, error=error)))
        self._finish(results)
        self._dispatch()

    def _answer(self, child: ChildProcess, questions: list[Any]) -> None:
        def reply(fetching: asyncio.Future[list[tuple[Any, ...]]]) -> None:
            if fetching.cancelled():
                return
            if error := fetching.exception():
                logger.warning("could not fetch a payload: %s", error)
            child.answer(None if error else fetching.result()[0][0])

        for question in questions:
            fetching = self._loop.run_in_executor(
                None, self._database.fetch, SQL["payload"], question
            )
            fetching.add_done_callback(reply)
