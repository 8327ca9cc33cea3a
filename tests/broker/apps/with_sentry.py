"""Sentry's Celery integration, with a transport that sends only when it is flushed."""

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from tests.broker.apps.common import app, record

__all__ = ["app"]


class Buffering(Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += filter(None, [envelope.get_event()])

    def flush(self, *_, **__):
        while self.events:
            event = self.events.pop()
            error = event["exception"]["values"][-1]
            record("sentry", error=error["value"], mechanism=error["mechanism"]["type"])


sentry_sdk.init(
    transport=Buffering(), integrations=[CeleryIntegration()], default_integrations=False
)
