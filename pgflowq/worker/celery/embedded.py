"""Celery's own worker, without the parts that the supervisor has: signals, a banner and a pool."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from celery import signals
from celery.apps.worker import Worker
from celery.exceptions import ImproperlyConfigured
from celery.utils.nodenames import default_nodename, host_format
from celery.worker import control, state

from pgflowq.broker.transport.celery_worker import PgflowqConsumer
from pgflowq.broker.transport.start_gate import give_back
from pgflowq.errors import ConfigurationError
from pgflowq.worker.celery import support
from pgflowq.worker.celery.prefork import SharedPool
from pgflowq.worker.celery.runner import CeleryRunner


class EmbeddedConsumer(PgflowqConsumer):
    def guard(self, request: Any) -> None:
        """The pool needs no gate: it can take back any task that has not started."""

    def give_back_unstarted(self, is_unwanted: Callable[[Any], bool]) -> None:
        self.pool.withdraw(lambda job: is_unwanted(job.request))

    def reset_rate_limits(self) -> None:
        """Celery would forget the tasks in the buckets that it replaces, with their messages."""
        self.give_back_rate_limited()
        super().reset_rate_limits()
        self.buckets_in_use = [bucket for bucket in self.task_buckets.values() if bucket]

    def _schedule_bucket_request(self, bucket: Any) -> None:
        """A task that waits for its rate must not keep an idle worker from taking others."""
        super()._schedule_bucket_request(bucket)
        self.pool.prefetch.adjust()

    def call_soon_ack(self, settle: Callable[..., object], *args: Any) -> None:
        """An ack only joins the next batch, so it need not wait for a turn of the event loop."""
        settle(*args)

    def stop_taking_tasks(self) -> None:
        """Give back the tasks that wait for an ETA or a rate. Remote control goes on working."""
        if self.task_consumer:
            self.task_consumer.cancel()
        self.give_back_rate_limited()
        for waiting in list(self.timer.queue):
            if waiting.entry.fun in (self.apply_eta_task, self._limit_post_eta):
                self.timer.cancel(waiting.entry)
                give_back(waiting.entry.args[0])


class EmbeddedWorker(Worker):
    """Making one imports the app's modules and sends the start-up signals. It opens no connection.

    Its `start` runs until `state.should_stop` is set, and belongs on a thread of its own.
    """

    on_ready: Callable[[], None]
    on_shutdown_command: Callable[[], None]

    def __init__(
        self,
        app: Any,
        queues: Sequence[str],
        concurrency: int | None,
        hostname: str | None,
        log_level: str,
        task_events: bool,
        max_tasks_per_child: int | None,
    ) -> None:
        try:
            super().__init__(
                app=app,
                hostname=host_format(default_nodename(hostname)),
                queues=list(queues),
                concurrency=concurrency,
                loglevel=logging.getLevelName(log_level.upper()),
                task_events=task_events or None,
                max_tasks_per_child=max_tasks_per_child,
                pool_cls=SharedPool,
                consumer_cls=EmbeddedConsumer,
                prefetch_multiplier=1,
                # Revokes are in the database, so there is nothing to learn from other workers.
                without_mingle=True,
                without_gossip=True,
            )
        except ImproperlyConfigured as error:
            raise ConfigurationError(" ".join(str(error).split())) from None
        signals.celeryd_after_setup.send(sender=self.hostname, instance=self, conf=app.conf)
        support.check_app(app)
        # Every child is a copy of this process as it is now, so once serves for all.
        signals.worker_before_create_process.send(sender=self.pool)
        self.runner = CeleryRunner(app, self.hostname)

    def redirect_output(self) -> None:
        """Send what is printed to the log, if Celery would. Make any log handler before this."""
        if not self._custom_logging and self.redirect_stdouts:
            self.app.log.redirect_stdouts(self.redirect_stdouts_level)

    def on_start(self) -> None:
        """What Celery does here has been done before the fork, or is the supervisor's."""

    def on_consumer_ready(self, consumer: Any) -> None:
        super().on_consumer_ready(consumer)
        self.on_ready()


def _shut_down(panel_state: Any, **_: Any) -> None:
    panel_state.consumer.controller.on_shutdown_command()


def _withdrawing(name: str) -> None:
    """Celery looks for a revoke only as it hands a task to its pool, where ours may then wait."""
    command = control.Panel.data[name]

    def revoke(panel_state: Any, **arguments: Any) -> Any:
        reply = command(panel_state, **arguments)
        panel_state.consumer.pool.withdraw(
            lambda job: job.request.id in state.revoked or bool(job.request.stamped_headers)
        )
        return reply

    control.Panel.data[name] = revoke


def _catching_up(name: str) -> None:
    """Celery learns on a timer which tasks have begun, and so would call a busy worker idle."""
    command = control.Panel.data[name]

    def inspect(panel_state: Any, **arguments: Any) -> Any:
        panel_state.consumer.pool.supervisor.catch_up()
        return command(panel_state, **arguments)

    control.Panel.data[name] = inspect


control.Panel.data["shutdown"] = _shut_down
_withdrawing("revoke")
_withdrawing("revoke_by_stamped_headers")
_catching_up("active")
_catching_up("reserved")
_catching_up("query_task")
