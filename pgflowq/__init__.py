"""Background tasks and DAG workflows, with PostgreSQL as the only server.

The names are imported on first use: Celery's start-up imports this package, and must stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import pgflowq.broker.registration  # noqa: F401  (kombu alone would not load it in time.)
from pgflowq.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    DefinitionError,
    Fail,
    PayloadError,
    PgflowqError,
    QueueError,
    Retry,
    RunCancelled,
    RunFailed,
    RunNotFound,
    RunStateError,
    SchemaError,
    Snooze,
    TransactionError,
    WaitTimeout,
)

if TYPE_CHECKING:
    from pgflowq import cron as cron
    from pgflowq.api.app import App
    from pgflowq.api.flow import Flow
    from pgflowq.api.limit import Limit
    from pgflowq.api.task import Task
    from pgflowq.api.workflow import Workflow
    from pgflowq.client.run import Run
    from pgflowq.db.transaction import transaction
    from pgflowq.definitions.context import Context, Input
    from pgflowq.definitions.failure import TaskFailure

__all__ = [
    "App",
    "ConfigurationError",
    "Context",
    "DatabaseUnavailable",
    "DefinitionError",
    "Fail",
    "Flow",
    "Input",
    "Limit",
    "PayloadError",
    "PgflowqError",
    "QueueError",
    "Retry",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunNotFound",
    "RunStateError",
    "SchemaError",
    "Snooze",
    "Task",
    "TaskFailure",
    "TransactionError",
    "WaitTimeout",
    "Workflow",
    "transaction",
]

_MODULES = {
    "App": "pgflowq.api.app",
    "Context": "pgflowq.definitions.context",
    "Flow": "pgflowq.api.flow",
    "Input": "pgflowq.definitions.context",
    "Limit": "pgflowq.api.limit",
    "Run": "pgflowq.client.run",
    "Task": "pgflowq.api.task",
    "TaskFailure": "pgflowq.definitions.failure",
    "Workflow": "pgflowq.api.workflow",
    "transaction": "pgflowq.db.transaction",
}

if not TYPE_CHECKING:  # A checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "cron":
            return import_module("pgflowq.cron")
        if name not in _MODULES:
            raise AttributeError(f"module 'pgflowq' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULES[name]), name)
        return value
