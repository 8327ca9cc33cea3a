"""The exceptions that a handler raises to decide whether and when it runs again."""

from datetime import datetime, timedelta

from pgflowq.definitions.durations import seconds_to_wait


class Retry(Exception):
    """Raise this in a handler to spend an attempt and try again.

    Args:
        after: A wait that replaces the backoff: seconds, a timedelta, or a datetime with a time
            zone. A negative wait, or a time that has passed, means now.

    Example:
        ```python
        if response.status_code == 503:
            raise Retry(after=30)
        ```
    """

    def __init__(self, after: float | timedelta | datetime | None = None) -> None:
        super().__init__(after)
        self.after = None if after is None else seconds_to_wait(after, "Retry(after=)")

    def __str__(self) -> str:
        return "the handler asked for another attempt"


class Snooze(Exception):
    """Raise this in a handler to run it again later, without spending an attempt.

    Args:
        seconds: The wait: seconds, a timedelta, or a datetime with a time zone. A negative wait, or
            a time that has passed, means now.

    Example:
        ```python
        if not export.is_ready():
            raise Snooze(60)
        ```
    """

    def __init__(self, seconds: float | timedelta | datetime) -> None:
        super().__init__(seconds)
        self.seconds = seconds_to_wait(seconds, "Snooze()")


class Fail(Exception):
    """Raise this in a handler to fail its task at once, however many attempts are left.

    Example:
        ```python
        raise Fail("the card was declined")
        ```
    """
