"""Celery tasks that both versions of the package carry. As a program, it is their producer."""

import json
import os
import sys
from pathlib import Path

from celery import Celery, chord

import pgflowq

# The directory that this process has its pgflowq from.
CHECKOUT = str(Path(pgflowq.__file__).resolve().parents[1])
URL = os.environ["PGFLOWQ_DATABASE_URL"].replace("postgresql://", "pgflowq://", 1)

app = Celery(broker=URL, backend=URL)


@app.task(name="checkout")
def checkout():
    return CHECKOUT


@app.task(name="collect")
def collect(values):
    return values


@app.task(name="retried", bind=True)
def retried(self):
    if not self.request.retries:
        raise self.retry(countdown=0.1)
    return self.request.retries


@app.task(name="fail")
def fail():
    raise ValueError("planned")


def produce():
    results = {}
    for queue in "released", "current":
        parts = [checkout.s().set(queue="released"), checkout.s().set(queue="current")]
        results[queue] = [
            chord(parts, collect.s().set(queue=queue)).delay(),
            retried.apply_async(queue=queue, priority=5),
            fail.apply_async(queue=queue),
        ]
    outcomes = {
        queue: [result.get(timeout=90, propagate=False) for result in sent]
        for queue, sent in results.items()
    }
    answers = app.control.ping(timeout=90, limit=2)
    return outcomes | {"producer": CHECKOUT, "pinged": sorted(min(each) for each in answers)}


if __name__ == "__main__":
    json.dump(produce(), sys.stdout, default=repr)
