import json
import os
from pathlib import Path

from tests.support.celery_app import app


def record(label, **facts):
    """Leave a line for `CelerySite.starts` to read."""
    with (Path(app.conf.test_directory) / f"{label}.starts").open("a") as file:
        file.write(json.dumps(facts | {"pid": os.getpid()}) + "\n")


def task(**options):
    def register(function):
        return app.task(function, name=function.__name__, bind=True, lazy=False, **options)

    return register


def wait_for_gate(self, label):
    return app.tasks["wait_for_gate"].run.__func__(self, label)


def stored_state(task_id):
    return app.backend.get_task_meta(task_id, cache=False)["status"]
