"""These are defined in pgflowq.errors."""

from pgflowq.errors import Fail, Retry, Snooze

__all__ = ["Fail", "Retry", "Snooze"]
