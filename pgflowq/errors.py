"""Every exception that pgflowq raises, and those that a handler raises to steer it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta


class PgflowqError(Exception):
    """The root of all pgflowq errors."""


class ConfigurationError(PgflowqError):
    """A URL, a setting or a grant is missing or wrong."""


class DatabaseUnavailable(PgflowqError, ConnectionError):
    """PostgreSQL could not be reached, or the connection to it was lost."""


class SchemaError(PgflowqError):
    """The database holds a pgflowq or PGMQ schema that this code cannot use."""


class QueueError(PgflowqError):
    """A queue cannot be used under that name."""


class TransactionError(PgflowqError):
    """The caller's connection cannot carry the work, or failed while carrying it."""


class DefinitionError(PgflowqError):
    """A flow, step, task or workflow is defined or named wrongly."""


class PayloadError(PgflowqError):
    """A value does not fit its annotation, JSON or a limit."""


class RunNotFound(PgflowqError):
    """No run has that id: it never started, was rolled back or was pruned."""


class RunStateError(PgflowqError):
    """The run's state does not allow the action."""


class RunCancelled(PgflowqError):
    """The awaited run was cancelled."""


class RunFailed(PgflowqError):
    """The awaited run failed at `step`."""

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
    """The run did not end in time. It goes on."""


class Retry(Exception):
    """Raised by a handler to spend an attempt and try again.

    `after` replaces the backoff. It is seconds, a timedelta, or a datetime with a time zone.
    A negative wait, or a time that has passed, means now.
    """

    def __init__(self, after: float | timedelta | datetime | None = None) -> None:
        super().__init__(after)
        self.after = None if after is None else seconds_to_wait(after, "Retry(after=)")

    def __str__(self) -> str:
        return "the handler asked for another attempt"


class Snooze(Exception):
    """Raised by a handler to run again later without spending an attempt.

    It takes seconds, a timedelta, or a datetime with a time zone. A negative wait, or a time that
    has passed, means now.
    """

    def __init__(self, seconds: float | timedelta | datetime) -> None:
        super().__init__(seconds)
        self.seconds = seconds_to_wait(seconds, "Snooze()")


class Fail(Exception):
    """Raised by a handler to spend all its attempts."""


_LONGEST_DURATION = timedelta(days=36_500).total_seconds()


def seconds(duration: float | timedelta, what: str) -> float:
    """Return a duration as seconds, or refuse it as the option `what`."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= _LONGEST_DURATION:
        raise DefinitionError(
            f"{what} takes seconds or a timedelta, from zero to a hundred years, not {duration!r}."
        )
    return float(value)


def seconds_to_wait(wait: float | timedelta | datetime, what: str) -> float:
    """Like `seconds`, for a wait that a program may compute: one that is already over is zero."""
    if isinstance(wait, datetime):
        if wait.utcoffset() is None:
            raise DefinitionError(
                f"{what} takes a datetime only with a time zone, not {wait!r}. "
                "Make it from datetime.now(UTC), or call its astimezone()."
            )
        wait = wait - datetime.now(UTC)
    value = wait.total_seconds() if isinstance(wait, timedelta) else wait
    return 0.0 if isinstance(value, int | float) and value < 0 else seconds(wait, what)


def choices(wrong: str, known: Iterable[str]) -> str:
    """Say what could have been meant instead of the name `wrong`."""
    names = sorted(known)
    closest = difflib.get_close_matches(wrong, names, n=1)
    guess = f'Did you mean "{closest[0]}"? ' if closest else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."
