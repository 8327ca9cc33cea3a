"""Modules that add to the Celery app of `tests.support.celery_app`. Only workers import them."""
