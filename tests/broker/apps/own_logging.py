import logging

from celery import signals

from tests.broker.apps.features import app

__all__ = ["app"]


@signals.setup_logging.connect
def _set_up(**_):
    logging.basicConfig(format="OWN %(message)s", level="INFO")
