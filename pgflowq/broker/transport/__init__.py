"""The kombu transport for `pgflowq://` URLs."""

from pgflowq.broker.transport.transport import Transport

__all__ = ["Transport"]
