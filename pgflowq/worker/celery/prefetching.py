"""Sets how many messages Celery takes, by how long its tasks have been taking."""

from __future__ import annotations

import math
from typing import Any

from pgflowq.worker.celery.jobs import Job
from pgflowq.worker.prefetch import ALONE, Stopwatch


class PrefetchControl:
    """It starts at one task for each child. A claim cannot choose by name, so all share a timer."""

    def __init__(self, consumer: Any) -> None:
        conf = consumer.app.conf
        self.stopwatch = Stopwatch()
        self.depth = ALONE
        self._consumer = consumer
        self._children = consumer.pool.num_processes
        self._multiplier = conf.worker_prefetch_multiplier or math.inf
        self._may_prefetch = self._multiplier > 1 and not conf.get("worker_disable_prefetch")
        self._qos: Any = None
        self._count = self._children
        self._acknowledged: set[Job] = set()
        """The running jobs that the channel has stopped counting."""

    def note_began(self, job: Job) -> None:
        if job.request.acknowledged:
            self._acknowledged.add(job)
            self._reserve()

    def note_finished(self, job: Job) -> None:
        if job in self._acknowledged:
            self._acknowledged.remove(job)
            self._reserve()

    def adjust(self) -> None:
        """Change the count by a difference, since Celery adds to it for each task with an ETA."""
        consumer = self._consumer
        if consumer.qos is not self._qos:  # Celery has connected anew.
            self._qos, self._count = consumer.qos, self._children
            self._reserve()
        self.depth = self.stopwatch.depth() if self._may_prefetch else ALONE
        # As with Celery's own prefetch, a few tasks can wait for their rate and block no other.
        rate_limited = sum(len(bucket.contents) for bucket in consumer.buckets_in_use)
        extra = min(rate_limited, (self._multiplier - 1) * self._children)
        count = int(self._children * self.depth + extra)
        if count > self._count:
            self._qos.increment_eventually(count - self._count)
        elif count < self._count:
            self._qos.decrement_eventually(self._count - count)
        self._count = count

    def _reserve(self) -> None:
        if task_consumer := self._consumer.task_consumer:
            task_consumer.channel.reserve(len(self._acknowledged))
