"""Every exception that pgflowq raises."""

from importlib import import_module
from typing import Any

from pgflowq.suggestions import choices as choices


class PgflowqError(Exception):
    """The base class of every error that pgflowq raises.

    An error from PostgreSQL that has no class below, such as a full disk, is a `PgflowqError` and
    also an instance of psycopg's class for it.
    """


class ConfigurationError(PgflowqError):
    """A URL, a setting or a grant is missing or wrong."""


class DatabaseUnavailable(PgflowqError, ConnectionError):
    """PostgreSQL could not be reached, or the connection was lost. Also a `ConnectionError`."""


class SchemaError(PgflowqError):
    """The database's pgflowq or PGMQ schema is older or newer than this code can use."""


class QueueError(PgflowqError):
    """A queue cannot be used under that name, as when it is Celery's or is not pgflowq's at all."""


class TransactionError(PgflowqError):
    """The connection that was given for a start cannot be used for it, or failed during it."""


class DefinitionError(PgflowqError):
    """A flow, step, task, workflow or option is defined or named wrongly."""


class PayloadError(PgflowqError):
    """An input, output or signal does not fit its annotation, JSON or a limit on its size."""


class RunNotFound(PgflowqError):
    """No run has that id: it never started, was rolled back or was pruned."""


class RunStateError(PgflowqError):
    """The run's state does not allow the action, such as a retry of a run that is still going."""


class RunCancelled(PgflowqError):
    """`Run.get` found that the run was cancelled."""


class RunFailed(PgflowqError):
    """`Run.get` found that the run failed.

    Attributes:
        step: The name of the step that failed.
        message: The message of its error.
        traceback: The error's traceback in the worker, if it has one.
    """

    def __init__(self, step: str, message: str, traceback: str | None = None) -> None:
        super().__init__(step, message, traceback)
        self.step = step
        self.message = message
        self.traceback = traceback
        if traceback:
            self.add_note(f"In the worker:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f'step "{self.step}" failed: {self.message}'


class WaitTimeout(PgflowqError, TimeoutError):
    """The run did not end within the wait's timeout, and goes on. Also a `TimeoutError`."""


def __getattr__(name: str) -> Any:
    """Keep the released imports of these three names from this module working."""
    if name in ("Fail", "Retry", "Snooze"):
        return getattr(import_module("pgflowq"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
