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
    from pgflowq.db.transaction import transaction
    from pgflowq.flows.app import App
    from pgflowq.flows.context import Context, Input
    from pgflowq.flows.flow import Flow
    from pgflowq.flows.run import Run
    from pgflowq.flows.task import Task
    from pgflowq.flows.workflows.workflow import Workflow

__all__ = [
    "App",
    "ConfigurationError",
    "Context",
    "DatabaseUnavailable",
    "DefinitionError",
    "Fail",
    "Flow",
    "Input",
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
    "TransactionError",
    "WaitTimeout",
    "Workflow",
    "transaction",
]

_MODULES = {
    "App": "pgflowq.flows.app",
    "Context": "pgflowq.flows.context",
    "Flow": "pgflowq.flows.flow",
    "Input": "pgflowq.flows.context",
    "Run": "pgflowq.flows.run",
    "Task": "pgflowq.flows.task",
    "Workflow": "pgflowq.flows.workflows.workflow",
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
