"""Workflows, what became of their slots, and the releases that they can be pinned to."""

from __future__ import annotations

from pydantic import BaseModel
from starlette.responses import Response

from pgflowq.dashboard.request_context import RequestContext
from pgflowq.releases.releases import list_releases
from pgflowq.schedules import saved


class _Workflow(BaseModel):
    workflow: str


def show(visit: RequestContext) -> Response:
    return visit.render("workflows.html", {"workflows": saved.list_workflows(visit.database)})


def show_one(visit: RequestContext) -> Response:
    name = visit.fields(_Workflow).workflow
    context = {
        "workflow": saved.get_workflow(visit.database, name),
        "firings": saved.firings(visit.database, name),
    }
    return visit.render("workflow.html", context)


def show_releases(visit: RequestContext) -> Response:
    return visit.render("releases.html", {"releases": list_releases(visit.database)})


def run_now(visit: RequestContext) -> Response:
    run_id = saved.run_now(visit.database, visit.fields(_Workflow).workflow)
    return visit.redirect(f"/runs/{run_id}", done="run-now")


def pause(visit: RequestContext) -> Response:
    name = visit.fields(_Workflow).workflow
    saved.pause(visit.database, name)
    return visit.redirect("/workflows", done="pause-workflow", target=name)


def resume(visit: RequestContext) -> Response:
    name = visit.fields(_Workflow).workflow
    saved.resume(visit.database, name)
    return visit.redirect("/workflows", done="resume-workflow", target=name)
