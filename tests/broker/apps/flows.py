"""Flows on the Celery app's database, and a task of each kind that sends itself again."""

import time

from pgflowq import App
from tests.broker.apps.common import app as celery_app
from tests.broker.apps.common import record, task

app = App(celery_app.conf.broker_url.replace("pgflowq://", "postgresql://", 1))


def _work(label, kind, seconds):
    record(f"{label}.{kind}")
    time.sleep(seconds)


@task()
def endless(self, label, seconds):
    _work(label, "celery", seconds)
    self.delay(label, seconds)


@app.task(queue="near")
def near(label: str, seconds: float) -> None:
    _work(label, "flow", seconds)
    near.delay(label, seconds)


@app.task(queue="far")
def far(label: str) -> None:
    record(label)
