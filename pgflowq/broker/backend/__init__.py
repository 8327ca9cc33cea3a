"""The Celery result backend for `pgflowq://` URLs."""

from pgflowq.broker.backend.backend import Backend

__all__ = ["Backend"]
