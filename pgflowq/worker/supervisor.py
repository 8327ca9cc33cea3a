"""Runs a worker: wires its services together, and stops them in the right order."""

from __future__ import annotations

import asyncio
import logging
import resource
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress

from pgflowq.broker.leases import Lease, LeaseKeeper
from pgflowq.client.client import Client
from pgflowq.db.loops import on_loop
from pgflowq.db.url import describe_url
from pgflowq.definitions.context import WorkerSettings
from pgflowq.errors import PgflowqError
from pgflowq.worker.catalog import Catalog
from pgflowq.worker.claimer import Claimer
from pgflowq.worker.completer import Completer
from pgflowq.worker.dispatcher import KILL_AFTER_SECONDS, Dispatcher
from pgflowq.worker.execution.django_connections import close_django_connections
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.maintenance import upkeep
from pgflowq.worker.maintenance.heartbeat import Heartbeat
from pgflowq.worker.maintenance.housekeeping import Housekeeper
from pgflowq.worker.maintenance.scheduler import Scheduler
from pgflowq.worker.process.child import SHUTDOWN_SIGNALS
from pgflowq.worker.process.fork_server import ForkServer
from pgflowq.worker.service import DedicatedConnection, Trouble, keep_doing, wait_for

logger = logging.getLogger("pgflowq.worker")

_LAST_WORDS_SECONDS = 5.0
_DESCRIPTORS_PER_CHILD = 8
_CONNECTION_CHECK_SECONDS = 0.2


def run_worker(client: Client, worker: WorkerSettings, app_reference: str | None = None) -> None:
    """Serve an app until told to stop. Spawned children import it by `app_reference`."""
    _allow_descriptors(1024 + worker.concurrency * _DESCRIPTORS_PER_CHILD)
    starts_over = True
    while starts_over:
        client.close()  # Whatever importing the app has opened must not reach the children.
        close_django_connections()
        with closing(ForkServer(client, worker, app_reference)) as forker, closing(client):
            catalog = Catalog(client, worker.queues)
            catalog.register()
            starts_over = asyncio.run(_supervise(client, worker, catalog, forker))


async def _supervise(
    client: Client, worker: WorkerSettings, catalog: Catalog, forker: ForkServer
) -> bool:
    """Returns whether the worker has to register its flows again and start over."""
    supervisor = _Supervisor(client, worker, catalog, forker)
    with ExitStack() as extras:
        if worker.metrics_port is not None:
            from pgflowq.worker.metering import metering

            steps = catalog.steps.values()
            supervisor.count = extras.enter_context(metering(worker, steps, supervisor.held_tasks))
        await supervisor.run()
    return supervisor.starts_over


class _Supervisor:
    def __init__(
        self, client: Client, worker: WorkerSettings, catalog: Catalog, forker: ForkServer
    ) -> None:
        self.count: Callable[[list[InFlightTask]], None] | None = None
        self.starts_over = False
        self._worker = worker
        self._catalog = catalog
        self._database = database = client.database
        self._id = str(uuid.uuid4())
        self._lines: list[DedicatedConnection] = []
        self._draining = asyncio.Event()
        self._hurrying = False
        self._progress = asyncio.Event()
        self._failure: BaseException | None = None
        self._lack_of_connections: Trouble | None = None
        self._services: list[asyncio.Task[None]] = []

        self._leases = LeaseKeeper(database, worker.lease, on_loop(self._lose))
        self._report_line, self._claim_line = self._line("report"), self._line("claim")
        self._claimer = Claimer(
            self._claim_line,
            self._id,
            worker,
            catalog,
            budgets=self._budgets,
            on_claimed=self._claimed,
        )
        self._reporter = Completer(
            self._report_line, self._line("spare"), self._claimer, self._recorded
        )
        self._pool = Dispatcher(
            forker,
            worker,
            database,
            catalog.channels,
            on_finished=self._finished,
            on_room=self._claimer.notice_room,
            on_failure=self._fail,
        )
        self._housekeeper = Housekeeper(
            self._line("chores"), client, worker, catalog, self._leases, self._claimer.look_at
        )
        self._heartbeat = Heartbeat(
            self._line("heartbeat"), self._id, worker, catalog, database.listener
        )
        self._scheduler = Scheduler(client, self._id, worker, catalog.workflows)
        database.listener.subscribe("pgflowq_withdrawn", self._leases.check_now)
        catalog.on_outdated = on_loop(self._start_over)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        # A fault in a callback would leave tasks held and renewed for ever.
        loop.set_exception_handler(
            lambda _, context: self._fail(context.get("exception") or RuntimeError(context))
        )
        for number in SHUTDOWN_SIGNALS:
            loop.add_signal_handler(number, self._hear_signal)
        try:
            await self._heartbeat.beat("running", [])
            await self._scheduler.register()
            self._start("open the connections for taking work", self._connect)
            self._start("claim tasks", self._claimer.claim)
            self._start("record results", self._reporter.report)
            self._start("record results meanwhile", self._reporter.report_past_slow_write)
            self._start("watch locked runs", self._reporter.watch_locks)
            self._start("send a heartbeat", self._beat)
            self._start("guard leases", self._guard_leases)
            self._start("recover lost tasks", self._housekeeper.sweep)
            self._start("check the queues", self._housekeeper.mend_slowly)
            self._start("read new versions", self._housekeeper.follow_versions)
            self._start("apply the retention", lambda: upkeep.keep_up(self._database))
            if self._worker.burst:
                self._start("check for work", self._end_burst)
            else:
                self._start("fire schedules", self._fire)
            self._announce()
            await self._draining.wait()
            await self._drain()
        finally:
            await self._close()
        if self._failure:
            raise self._failure

    def held_tasks(self) -> int:
        return len(self._pool.held)

    def _line(self, name: str) -> DedicatedConnection:
        self._lines.append(DedicatedConnection(self._database, name))
        return self._lines[-1]

    def _start(self, what: str, once: Callable[[], Awaitable[None]]) -> None:
        async def serve() -> None:
            try:
                await keep_doing(what, once)
            except Exception as error:
                self._fail(error)

        self._services.append(asyncio.create_task(serve()))

    def _announce(self) -> None:
        url = self._database.url
        fields = {
            "queues": ",".join(self._catalog.channels),
            "concurrency": self._worker.concurrency,
            "database": "(from a function)" if callable(url) else describe_url(url),
            "worker_id": self._id,
        }
        logger.info("worker ready", extra=fields)

    @property
    def _is_connected(self) -> bool:
        """Whether work that is taken now can also be renewed and reported."""
        return all(
            each.is_connected for each in (self._leases, self._report_line, self._claim_line)
        )

    async def _connect(self) -> None:
        if not self._is_connected:
            try:
                await asyncio.to_thread(self._leases.connect)
                await self._report_line.connect()
                await self._claim_line.connect()
            except PgflowqError as error:
                earlier = self._lack_of_connections
                since = earlier.since if earlier else time.monotonic()
                self._lack_of_connections = Trouble(since, f"open its connections: {error}")
                raise
        self._lack_of_connections = None
        self._claimer.notice_room()
        await asyncio.sleep(_CONNECTION_CHECK_SECONDS)

    def _budgets(self, with_async: bool) -> list[int]:
        if self._draining.is_set() or self._reporter.backlog.is_full or not self._is_connected:
            return []
        return self._pool.budgets(with_async)

    def _claimed(self, assignments: list[InFlightTask], asked_at: float) -> None:
        self._leases.hold([assignment.lease for assignment in assignments], asked_at)
        if self._draining.is_set():
            self._reporter.add([assignment.given_back() for assignment in assignments])
        else:
            self._pool.add(assignments)

    def _finished(self, assignments: list[InFlightTask]) -> None:
        self._reporter.add(assignments, len(self._pool.held))
        self._claimer.notice_results(assignments)

    def _recorded(self, assignments: list[InFlightTask]) -> None:
        self._leases.drop(assignment.lease for assignment in assignments)
        self._claimer.notice_room()
        self._progress.set()
        if self.count:
            self.count(assignments)

    def _lose(self, leases: list[Lease]) -> None:
        self._pool.stop(leases, "lease")

    async def _guard_leases(self) -> None:
        await asyncio.sleep(min(self._worker.lease / 20, 1.0))
        if self._pool.held:
            self._lose(self._leases.running_out())

    async def _beat(self) -> None:
        await asyncio.sleep(self._heartbeat.interval)
        status = "draining" if self._draining.is_set() else "running"
        trouble = self._lack_of_connections or self._reporter.backlog.trouble
        if await self._heartbeat.beat(status, list(self._pool.held.values()), trouble):
            self._begin_draining("an operator asked for it")

    async def _fire(self) -> None:
        await (asyncio.sleep(1) if self._draining.is_set() else self._scheduler.fire())

    async def _end_burst(self) -> None:
        await wait_for(self._progress, 0.1)
        if self._is_idle() and not await self._claimer.has_work():
            if self._draining.is_set() or await self._scheduler.fire_what_is_due():
                return
            await self._housekeeper.learn_versions()
            await self._housekeeper.mend()
            await self._housekeeper.expire_waits()
            if not await self._claimer.has_work():
                self._begin_draining("nothing is left to do")

    def _is_idle(self) -> bool:
        return not (self._pool.held or self._reporter.backlog or self._claimer.is_claiming)

    def _hear_signal(self) -> None:
        if self._draining.is_set() and not self.starts_over:
            self._hurrying = True
        self._begin_draining("signal it again to stop now")

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._hurrying = True
        self._begin_draining("it cannot go on")

    def _start_over(self) -> None:
        if not self._draining.is_set():
            self._begin_draining("the database has lost flow versions, so it will start over")
            self.starts_over = True

    def _begin_draining(self, why: str) -> None:
        self.starts_over = False
        if not self._draining.is_set():
            logger.info("worker draining: %s", why)
            self._draining.set()
        self._progress.set()

    async def _drain(self) -> None:
        """Let running handlers finish within the grace period, then give back what is left."""
        self._pool.give_back_unstarted()
        await self._wait_until_idle(self._worker.grace, lambda: self._hurrying)
        self._pool.stop(list(self._pool.held), "shutdown")
        await self._wait_until_idle(KILL_AFTER_SECONDS + _LAST_WORDS_SECONDS, lambda: False)
        if left := len(self._reporter.backlog):
            logger.warning("%d results were not recorded, and their tasks will run again", left)

    async def _wait_until_idle(self, seconds: float, give_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_idle() and not give_up() and time.monotonic() < deadline:
            await wait_for(self._progress, 0.05)

    async def _close(self) -> None:
        for service in self._services:
            service.cancel()
        await self._pool.close()
        with suppress(PgflowqError, TimeoutError):
            await asyncio.wait_for(self._heartbeat.beat("stopped", []), _LAST_WORDS_SECONDS)
        self._leases.close()
        for line in self._lines:
            line.close()
        logger.info("worker stopped")


def _allow_descriptors(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
