"""Queues of both faces, and the messages that were set aside from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field
from starlette.responses import Response

from pgflowq.dashboard.request_context import RequestContext
from pgflowq.operations import dead_letters as set_aside
from pgflowq.operations import queues, workers
from pgflowq.operations.doctor.work import findings_by_queue
from pgflowq.operations.wording import counted

_PAGE_SIZE = 25
_BODY_CHARACTERS = 2000

_SetAsideId = Annotated[int, Field(ge=0, lt=2**63)]


class _Queue(BaseModel):
    queue: str


class _SetAsidePage(_Queue):
    before: _SetAsideId | None = None


class _Messages(_Queue):
    """One set-aside message, or else all, up to the newest that the page showed."""

    id: _SetAsideId | None = None
    up_to: _SetAsideId | None = None


def show(visit: RequestContext) -> Response:
    return visit.render("queues.html", figures(visit))


def figures(visit: RequestContext) -> dict[str, object]:
    """Every queue, what `doctor` finds in each, and the live workers."""
    found = queues.list_queues(visit.database)
    return {
        "queues": found,
        "findings": findings_by_queue(visit.database, found),
        "workers": workers.list_workers(visit.database),
    }


def show_set_aside(visit: RequestContext) -> Response:
    page = visit.fields(_SetAsidePage)
    messages = set_aside.list_set_aside(
        visit.database,
        page.queue,
        before=page.before,
        limit=_PAGE_SIZE + 1,
        body_length=_BODY_CHARACTERS,
    )
    return visit.render(
        "set_aside.html",
        {
            "page": page,
            "face": queues.face_of(visit.database, page.queue),
            "messages": messages[:_PAGE_SIZE],
            "has_older": len(messages) > _PAGE_SIZE,
            "longest_body": _BODY_CHARACTERS,
        },
    )


def pause(visit: RequestContext) -> Response:
    name = visit.fields(_Queue).queue
    queues.pause_queue(visit.database, name)
    is_celery = queues.face_of(visit.database, name) == "celery"
    done = "pause-celery-queue" if is_celery else "pause-queue"
    return visit.redirect("/queues", done=done, target=name)


def resume(visit: RequestContext) -> Response:
    name = visit.fields(_Queue).queue
    queues.resume_queue(visit.database, name)
    return visit.redirect("/queues", done="resume-queue", target=name)


def replay(visit: RequestContext) -> Response:
    return _take(visit, set_aside.replay_set_aside, done="replay")


def discard(visit: RequestContext) -> Response:
    return _take(visit, set_aside.discard_set_aside, done="discard")


def _take(visit: RequestContext, take: Callable[..., int], done: str) -> Response:
    given = visit.fields(_Messages)
    ids = None if given.id is None else [given.id]
    count = take(visit.database, given.queue, ids, up_to=given.up_to)
    target = f"message {given.id}" if ids and count else counted(count, "message")
    return visit.redirect("/queues/set-aside", queue=given.queue, done=done, target=target)
