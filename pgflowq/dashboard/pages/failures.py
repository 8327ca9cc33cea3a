"""Failed runs, grouped by their errors, so that an outage is one row."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from pgflowq.client import search
from pgflowq.dashboard.filter_fields import FilterFields
from pgflowq.dashboard.pages import runs
from pgflowq.dashboard.request_context import RequestContext
from pgflowq.db.statements import statements

SQL = statements(__file__)

_MOST_GROUPS = 50


def show(ctx: RequestContext) -> Response:
    try:
        chosen = ctx.fields(FilterFields).model_copy(update={"status": "failed", "before": None})
    except HTTPException as error:
        return runs.show_mistake(ctx, "Failures by error", "/failures", error)
    statement = SQL["groups"].format(error_group=search.ERROR_GROUP)
    query = search.query(ctx.database, statement, chosen.run_filter())
    with ctx.snapshot() as read:
        groups = read(query.statement, most=_MOST_GROUPS, **query.params)
        context = runs.form_context(read, chosen.for_links())
    return ctx.render("failures.html", {"groups": groups} | context)
