"""The tasks API under the name that this Django has for it."""

from importlib import import_module

import django

PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
task = import_module(PACKAGE).task
