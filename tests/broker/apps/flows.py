"""Flows on the Celery app's database."""

from pgflowq import App
from tests.broker.apps.common import app as celery_app
from tests.broker.apps.common import record

app = App(celery_app.conf.broker_url.replace("pgflowq://", "postgresql://", 1))


@app.task(queue="near")
def near(label: str) -> None:
    record(label, kind="flow")


@app.task(queue="far")
def far(label: str) -> None:
    record(label, kind="flow")
