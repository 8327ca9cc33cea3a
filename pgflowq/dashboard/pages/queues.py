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


def show(ctx: RequestContext) -> Response:
    return ctx.render("queues.html", figures(ctx))


def figures(ctx: RequestContext) -> dict[str, object]:
    """Every queue, what `doctor` finds in each, and the live workers."""
    found = queues.list_queues(ctx.database)
    return {
        "queues": found,
        "findings": findings_by_queue(ctx.database, found),
        "workers": workers.list_workers(ctx.database),
    }


def show_set_aside(ctx: RequestContext) -> Response:
    page = ctx.fields(_SetAsidePage)
    messages = set_aside.list_set_aside(
        ctx.database,
        page.queue,
        before=page.before,
        limit=_PAGE_SIZE + 1,
        body_length=_BODY_CHARACTERS,
    )
    return ctx.render(
        "set_aside.html",
        {
            "page": page,
            "face": queues.face_of(ctx.database, page.queue),
            "messages": messages[:_PAGE_SIZE],
            "has_older": len(messages) > _PAGE_SIZE,
            "longest_body": _BODY_CHARACTERS,
        },
    )


def pause(ctx: RequestContext) -> Response:
    name = ctx.fields(_Queue).queue
    queues.pause_queue(ctx.database, name)
    is_celery = queues.face_of(ctx.database, name) == "celery"
    done = "pause-celery-queue" if is_celery else "pause-queue"
    return ctx.redirect("/queues", done=done, target=name)


def resume(ctx: RequestContext) -> Response:
    name = ctx.fields(_Queue).queue
    queues.resume_queue(ctx.database, name)
    return ctx.redirect("/queues", done="resume-queue", target=name)


def replay(ctx: RequestContext) -> Response:
    return _take(ctx, set_aside.replay_set_aside, done="replay")


def discard(ctx: RequestContext) -> Response:
    return _take(ctx, set_aside.discard_set_aside, done="discard")


def _take(ctx: RequestContext, take: Callable[..., int], done: str) -> Response:
    given = ctx.fields(_Messages)
    ids = None if given.id is None else [given.id]
    count = take(ctx.database, given.queue, ids, up_to=given.up_to)
    target = f"message {given.id}" if ids and count else counted(count, "message")
    return ctx.redirect("/queues/set-aside", queue=given.queue, done=done, target=target)
