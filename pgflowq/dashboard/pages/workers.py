"""Flows' and Celery's workers: those that live, then the latest that stopped or were lost."""

from __future__ import annotations

from starlette.responses import Response

from pgflowq.dashboard.request_context import RequestContext
from pgflowq.operations.workers import list_workers

_MOST_ENDED = 20


def show(ctx: RequestContext) -> Response:
    workers = list_workers(ctx.database, include_ended=True)
    live = [worker for worker in workers if worker.is_live]
    ended = [worker for worker in workers if not worker.is_live]
    return ctx.render("workers.html", {"workers": live + ended[:_MOST_ENDED]})
