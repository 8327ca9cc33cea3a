"""Runs a Celery app's tasks in this worker's children. No other part of the worker imports Celery.

Celery's own worker runs on a thread of the supervisor, so that its code still does what it does:
retries, ETAs, rate limits, revokes, remote control, events and signals. Only its pool is replaced.

    Celery's thread                  the supervisor's event loop        a child
    embedded.py, prefork.py   ◀──▶   service.py, the dispatcher  ◀──▶   runner.py

What this assumes of Celery is tested in tests/broker/test_assumptions.py.
"""
