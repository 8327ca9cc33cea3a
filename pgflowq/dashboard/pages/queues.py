"""Queues of both faces, and the messages that were set aside from them."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field
from starlette.responses import Response

from pgflowq.dashboard.visit import Visit
from pgflowq.operations import queues, set_aside, workers
from pgflowq.operations.doctor.work import findings_by_queue

_PAGE_SIZE = 25
_BODY_CHARACTERS = 2000

_SetAsideId = Annotated[int, Field(ge=0, lt=2**63)]


class _Queue(BaseModel):
    queue: str


class _SetAsidePage(_Queue):
    before: _SetAsideId | None = None


class _Replay(_Queue):
    id: _SetAsideId | None = None


def show(visit: Visit) -> Response:
    return visit.render("queues.html", figures(visit))


def figures(visit: Visit) -> dict[str, object]:
    """Every queue, what `doctor` finds in each, and the live workers."""
    found = queues.list_queues(visit.database)
    return {
        "queues": found,
        "findings": findings_by_queue(visit.database, found),
        "workers": workers.list_workers(visit.database),
        "served": workers.served_queues(visit.database),
    }


def show_set_aside(visit: Visit) -> Response:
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


def pause(visit: Visit) -> Response:
    queues.pause_queue(visit.database, visit.fields(_Queue).queue)
    return visit.redirect("/queues", done="pause-queue")


def resume(visit: Visit) -> Response:
    queues.resume_queue(visit.database, visit.fields(_Queue).queue)
    return visit.redirect("/queues", done="resume-queue")


def replay(visit: Visit) -> Response:
    given = visit.fields(_Replay)
    set_aside.replay_set_aside(
        visit.database, given.queue, None if given.id is None else [given.id]
    )
    return visit.redirect("/queues/set-aside", queue=given.queue, done="replay")
