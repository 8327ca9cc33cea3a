"""Runs a worker: wires its services together, and stops them in the right order."""

from __future__ import annotations

import asyncio
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from pgflowq.broker.leases import LeaseKeeper
from pgflowq.client.client import Client
from pgflowq.db.loops import on_loop
from pgflowq.db.url import describe_url
from pgflowq.definitions.context import WorkerSettings
from pgflowq.errors import PgflowqError
from pgflowq.worker.claimer import Claimer
from pgflowq.worker.completer import Completer
from pgflowq.worker.dispatcher import KILL_AFTER_SECONDS, Dispatcher
from pgflowq.worker.execution.django_connections import close_django_connections
from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.logs import logger
from pgflowq.worker.maintenance.jobs import Maintenance
from pgflowq.worker.process.child import SHUTDOWN_SIGNALS
from pgflowq.worker.process.fork_server import ForkServer
from pgflowq.worker.process.hooks import exit_seconds
from pgflowq.worker.service import Round, Stuck, WorkerState, repeat, wait_for

_LAST_WRITE_SECONDS = 5.0
_DESCRIPTORS_PER_CHILD = 8
_CONNECTION_CHECK_SECONDS = 0.2


def run_worker(client: Client, settings: WorkerSettings, app_reference: str | None = None) -> None:
    """Serve an app until told to stop. Spawned children import it by `app_reference`."""
    _allow_descriptors(1024 + settings.concurrency * _DESCRIPTORS_PER_CHILD)
    starts_over = True
    while starts_over:
        client.close()  # Whatever importing the app has opened must not reach the children.
        close_django_connections()
        with closing(ForkServer(client, settings, app_reference)) as fork_server, closing(client):
            worker = WorkerState(client, settings)
            worker.catalog.register()
            starts_over = asyncio.run(_supervise(worker, fork_server))


async def _supervise(worker: WorkerState, fork_server: ForkServer) -> bool:
    """Return whether the worker has to register its flows again and start over."""
    supervisor = _Supervisor(worker, fork_server)
    with ExitStack() as stack:
        if worker.settings.metrics_port is not None:
            from pgflowq.worker.metrics import serve_metrics

            supervisor.count = stack.enter_context(serve_metrics(worker, supervisor.held))
        await supervisor.run()
    return supervisor.starts_over


class _Supervisor:
    """Passes tasks from the claimer to the dispatcher, and on to the completer."""

    def __init__(self, worker: WorkerState, fork_server: ForkServer) -> None:
        self.count: Callable[[list[InFlightTask]], None] | None = None
        """Adds recorded results to the metrics, if they are served."""
        self.starts_over = False
        self._worker = worker
        self._draining = worker.draining
        self._skips_grace = False
        self._progress = asyncio.Event()
        self._failure: BaseException | None = None
        self._lack_of_connections: Stuck | None = None
        self._running: list[asyncio.Task[None]] = []

        self._claimer = Claimer(worker, self._budgets, self._on_claimed)
        self._completer = Completer(worker, self._claimer, self._on_recorded)
        self._dispatcher = Dispatcher(
            worker, fork_server, self._on_finished, self._claimer.notice_room, self._fail
        )
        self.held = self._dispatcher.held
        on_lost = on_loop(self._dispatcher.stop, "lease")
        self._leases = LeaseKeeper(worker.database, worker.settings.lease, on_lost)
        self._maintenance = Maintenance(
            worker, self._leases, self._claimer, self._dispatcher, self._stuck, self._begin_draining
        )
        worker.database.listener.subscribe("pgflowq_withdrawn", self._leases.check_now)
        worker.catalog.on_outdated = on_loop(self._start_over)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        # A fault in a callback would leave tasks held and renewed for ever.
        loop.set_exception_handler(
            lambda _, context: self._fail(context.get("exception") or RuntimeError(context))
        )
        for number in SHUTDOWN_SIGNALS:
            loop.add_signal_handler(number, self._on_signal)
        try:
            await self._maintenance.register_worker()
            for what, run_round in self._services().items():
                self._running.append(asyncio.create_task(repeat(what, run_round, self._fail)))
            self._announce()
            await self._draining.wait()
            await self._drain()
        finally:
            await self._close()
        if self._failure:
            raise self._failure

    def _services(self) -> dict[str, Round]:
        """The loops that move tasks along, and the periodic jobs of `maintenance.jobs`."""
        return {
            "open the connections for taking work": self._connect,
            "claim tasks": self._claimer.claim,
            "record results": self._completer.record,
            "record results meanwhile": self._completer.record_past_slow_write,
            "store checkpoints": self._dispatcher.checkpointer.answer,
            "watch locked runs": self._completer.watch_locks,
            **self._maintenance.periodic_jobs(),
            **({"check for work": self._end_burst} if self._worker.settings.burst else {}),
        }

    def _announce(self) -> None:
        url = self._worker.database.url
        fields = {
            "queues": ",".join(self._worker.catalog.channels),
            "concurrency": self._worker.settings.concurrency,
            "database": "(from a function)" if callable(url) else describe_url(url),
            "worker_id": self._worker.id,
        }
        logger.info("worker ready", extra=fields)

    @property
    def _is_connected(self) -> bool:
        """Whether work that is taken now can also be renewed and reported."""
        needed = self._leases, self._completer.connection, self._claimer.connection
        return all(each.is_connected for each in needed)

    async def _connect(self) -> None:
        """Keep open the connections without which no task is claimed."""
        if not self._is_connected:
            try:
                await asyncio.to_thread(self._leases.connect)
                await self._completer.connection.connect()
                await self._claimer.connection.connect()
            except PgflowqError as error:
                earlier = self._lack_of_connections
                since = earlier.since if earlier else time.monotonic()
                self._lack_of_connections = Stuck(since, f"open its connections: {error}")
                raise
        self._lack_of_connections = None
        self._claimer.notice_room()
        await asyncio.sleep(_CONNECTION_CHECK_SECONDS)

    def _budgets(self, with_async: bool) -> list[int]:
        if self._draining.is_set() or self._completer.backlog.is_full or not self._is_connected:
            return []
        return self._dispatcher.budgets(with_async)

    def _on_claimed(self, tasks: list[InFlightTask], asked_at: float) -> None:
        self._leases.hold([task.lease for task in tasks], asked_at)
        if self._draining.is_set():
            for task in tasks:
                task.result = task.released()
            self._completer.add(tasks)
        else:
            self._dispatcher.add(tasks)

    def _on_finished(self, tasks: list[InFlightTask]) -> None:
        self._completer.add(tasks, len(self.held))
        self._claimer.notice_results(tasks)

    def _on_recorded(self, tasks: list[InFlightTask]) -> None:
        self._leases.drop(task.lease for task in tasks)
        self._claimer.notice_room()
        self._progress.set()
        if self.count:
            self.count(tasks)

    def _stuck(self) -> Stuck | None:
        return self._lack_of_connections or self._completer.backlog.stuck

    async def _end_burst(self) -> None:
        """Stop a `--burst` worker once nothing that it can run is due or running."""
        await wait_for(self._progress, 0.1)
        if self._is_idle() and not await self._claimer.has_work():
            if self._draining.is_set() or await self._maintenance.catch_up():
                return
            if not await self._claimer.has_work():
                self._begin_draining("nothing is left to do")

    def _is_idle(self) -> bool:
        if self._worker.failures and self._worker.failures.pending:
            return False
        return not (self.held or self._completer.backlog or self._claimer.is_claiming)

    def _on_signal(self) -> None:
        if self._draining.is_set() and not self.starts_over:
            self._skips_grace = True
        self._begin_draining("signal it again to stop now")

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._skips_grace = True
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
        self._dispatcher.give_back_unstarted()
        await self._wait_until_idle(self._worker.settings.grace, lambda: self._skips_grace)
        self._dispatcher.stop("shutdown", list(self.held))
        await self._wait_until_idle(KILL_AFTER_SECONDS + _LAST_WRITE_SECONDS, lambda: False)
        if left := len(self._completer.backlog):
            logger.warning("%d results were not recorded, and their tasks will run again", left)

    async def _wait_until_idle(self, seconds: float, give_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_idle() and not give_up() and time.monotonic() < deadline:
            await wait_for(self._progress, 0.05)

    async def _close(self) -> None:
        for service in self._running:
            service.cancel()
        await self._dispatcher.pool.close(exit_seconds(self._worker.client.app))
        with suppress(PgflowqError, TimeoutError):
            await asyncio.wait_for(self._maintenance.unregister_worker(), _LAST_WRITE_SECONDS)
        self._leases.close()
        for connection in self._worker.connections:
            connection.close()
        logger.info("worker stopped")


def _allow_descriptors(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)  # A negative limit is no limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
