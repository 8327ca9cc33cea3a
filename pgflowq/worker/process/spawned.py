"""The program of a child under `--start-method spawn`, which imports the app for itself."""

import json
import os

from pgflowq.api.internals import client_of
from pgflowq.api.loading import load_app
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker import logs
from pgflowq.worker.process.child import Descriptors, run_child
from pgflowq.worker.process.fork_server import ORDERS_VARIABLE


def main(orders: str) -> None:
    reference, database_url, settings, log_options, descriptors = json.loads(orders)
    if log_options:
        logs.configure(*log_options)
    worker = WorkerSettings(**settings | {"queues": tuple(settings["queues"])})
    client = client_of(load_app(reference))
    if database_url:
        client.configure(database_url)
    client.app.environment = worker.environment
    run_child(client, worker, Descriptors(*descriptors))


if __name__ == "__main__":
    main(os.environ.pop(ORDERS_VARIABLE))
