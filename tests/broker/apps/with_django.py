"""A Django project, whose settings are this module's capitals."""

import os

os.environ["DJANGO_SETTINGS_MODULE"] = __name__
SECRET_KEY = "test"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["TEST_SQLITE"]}}

from django.db import connection  # noqa: E402

from tests.broker.apps.common import app, task  # noqa: E402

__all__ = ["app"]


@task()
def connect(self):
    """Returns whether a connection was left open."""
    was_open = connection.connection is not None
    connection.ensure_connection()
    return was_open
