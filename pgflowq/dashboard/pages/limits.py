"""The page of limits and their keys."""

from __future__ import annotations

from pydantic import BaseModel, Json
from starlette.responses import Response

from pgflowq.client.pauses import pause_limit, resume_limit
from pgflowq.dashboard.request_context import RequestContext
from pgflowq.operations import limits


class _Target(BaseModel):
    limit: str
    key: Json[str] | None = None
    """As JSON, since a form would drop an empty key, and would change a key's line breaks."""


def show(ctx: RequestContext) -> Response:
    context = {
        "limits": limits.list_limits(ctx.database),
        "most_messages": limits.MOST_MESSAGES,
        "is_endless": limits.is_endless,
        "subject": limits.subject,
    }
    return ctx.render("limits.html", context)


def pause(ctx: RequestContext) -> Response:
    name, key = _target(ctx)
    pause_limit(ctx.database, name, None, key)
    return ctx.redirect("/limits", done="pause-limit", target=limits.subject(name, key))


def resume(ctx: RequestContext) -> Response:
    name, key = _target(ctx)
    resume_limit(ctx.database, name, key)
    return ctx.redirect("/limits", done="resume-limit", target=limits.subject(name, key))


def _target(ctx: RequestContext) -> tuple[str, str | None]:
    given = ctx.fields(_Target)
    return given.limit, limits.stored_key(ctx.database, given.limit, given.key)
