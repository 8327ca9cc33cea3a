"""A backend for Django's tasks API, and an `App` on Django's database."""

from pgflowq.django.backend import Backend
from pgflowq.django.project import app

__all__ = ["Backend", "app"]
