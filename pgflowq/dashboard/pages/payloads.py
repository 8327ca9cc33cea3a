"""Inputs, outputs and stored values. They travel as text, cut short unless downloaded."""

from __future__ import annotations

import uuid
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pgflowq.dashboard.request_context import Read, RequestContext
from pgflowq.db.statements import statements

SQL = statements(__file__)

TaskIndex = Annotated[int, Field(ge=0, lt=2**31)]

_PREVIEW_CHARACTERS = 4000
# Even the start of a value costs as much as all of it. So a page, which is read again every few
# seconds, leaves out those that are stored larger than this, and fetches their previews once.
LARGEST_INLINE_BYTES = 16_000


class Place(BaseModel):
    """Where a payload is kept: on a run, a step, a task or a checkpoint, or in the stream."""

    run_id: uuid.UUID
    step: str | None = None
    task: TaskIndex | None = None
    checkpoint: str | None = None
    item: TaskIndex | None = None
    """The id of an item of the run's stream."""
    side: Literal["input", "output"]


class Preview(NamedTuple):
    place: Place
    text: str | None
    """None if the payload is too large to be read along with its page."""
    is_cut: bool


def inline(read: Read, place: Place) -> Preview | None:
    return _preview(read, place, LARGEST_INLINE_BYTES)


def preview(ctx: RequestContext) -> Response:
    with ctx.snapshot() as read:
        found = _preview(read, ctx.fields(Place), None)
    if not found:
        raise _missing()
    return ctx.render("preview.html", {"preview": found})


def download(ctx: RequestContext) -> Response:
    place = ctx.fields(Place)
    with ctx.snapshot() as read:
        rows = read(_statement(place), **place.model_dump(), largest=None, characters=2**31 - 1)
    if not rows:
        raise _missing()
    disposition = f'attachment; filename="{place.run_id}-{place.side}.json"'
    return Response(rows[0].text, 200, {"content-disposition": disposition}, "application/json")


def _preview(read: Read, place: Place, largest: int | None) -> Preview | None:
    limits = {"largest": largest, "characters": _PREVIEW_CHARACTERS + 1}
    for (text,) in read(_statement(place), **place.model_dump(), **limits):
        is_cut = text is None or len(text) > _PREVIEW_CHARACTERS
        return Preview(place, text and text[:_PREVIEW_CHARACTERS], is_cut)
    return None


def _statement(place: Place) -> str:
    return SQL["payload" if place.checkpoint is None and place.item is None else "handler_value"]


def _missing() -> HTTPException:
    return HTTPException(404, "There is no such input or output. Its run may have been pruned.")
