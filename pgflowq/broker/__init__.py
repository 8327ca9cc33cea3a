"""Queues on PGMQ, and Celery's way to them.

- `queues` and `leases` serve both kinds of queue, those of flows and those of Celery.
- `transport/` is the kombu transport, and `backend/` is the Celery result backend.
- `celery/` is what those two have in common: Celery's settings, and its use of a database.
- `registration` teaches kombu the `pgflowq://` scheme.
"""
