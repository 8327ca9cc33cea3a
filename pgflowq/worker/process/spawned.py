"""The program of a child under `--start-method spawn`, which imports the app for itself."""

import json
import os

from pgflowq.api.internals import client_of
from pgflowq.api.loading import load_app
from pgflowq.definitions.context import WorkerSettings
from pgflowq.worker import logs
from pgflowq.worker.process.child import Descriptors, run_child
from pgflowq.worker.process.fork_server import ARGUMENTS_VARIABLE


def main(arguments: str) -> None:
    reference, database_url, fields, log_options, descriptors = json.loads(arguments)
    if log_options:
        logs.configure(*log_options)
    settings = WorkerSettings(**fields | {"queues": tuple(fields["queues"])})
    client = client_of(load_app(reference))
    if database_url:
        client.configure(database_url)
    client.app.environment = settings.environment
    run_child(client, settings, Descriptors(*descriptors))


if __name__ == "__main__":
    main(os.environ.pop(ARGUMENTS_VARIABLE))
