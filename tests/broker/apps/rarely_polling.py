"""The common app, on a `pgflowq worker` whose timer never tells Celery that a task has begun."""

from pgflowq.worker.celery import service
from tests.broker.apps.common import app

service._POLL_SECONDS = 3600

__all__ = ["app"]
