"""Workflows, what became of their ticks, and the releases that they can be pinned to."""

from __future__ import annotations

from pydantic import BaseModel
from starlette.responses import Response

from pgflowq.dashboard.request_context import RequestContext
from pgflowq.releases.releases import list_releases
from pgflowq.schedules import stored


class _Workflow(BaseModel):
    workflow: str


def show(ctx: RequestContext) -> Response:
    return ctx.render("workflows.html", {"workflows": stored.list_workflows(ctx.database)})


def show_one(ctx: RequestContext) -> Response:
    name = ctx.fields(_Workflow).workflow
    workflow, firings = stored.get_workflow(ctx.database, name), stored.firings(ctx.database, name)
    return ctx.render("workflow.html", {"workflow": workflow, "firings": firings})


def show_releases(ctx: RequestContext) -> Response:
    return ctx.render("releases.html", {"releases": list_releases(ctx.database)})


def run_now(ctx: RequestContext) -> Response:
    run_id = stored.run_now(ctx.database, ctx.fields(_Workflow).workflow)
    return ctx.redirect(f"/runs/{run_id}", done="run-now")


def pause(ctx: RequestContext) -> Response:
    name = ctx.fields(_Workflow).workflow
    stored.pause(ctx.database, name)
    return ctx.redirect("/workflows", done="pause-workflow", target=name)


def resume(ctx: RequestContext) -> Response:
    name = ctx.fields(_Workflow).workflow
    stored.resume(ctx.database, name)
    return ctx.redirect("/workflows", done="resume-workflow", target=name)
