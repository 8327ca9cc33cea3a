"""Checks a duration that a user gives, and turns it into seconds."""

from datetime import UTC, datetime, timedelta

from pgflowq.errors import DefinitionError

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
