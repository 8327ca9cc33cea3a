"""The list of runs. It pages by id, so the millionth run is as near as the first.

To add a column, select it in the `page` statement of runs.sql and show it in templates/runs.html.
That statement can name any column of pgflowq.runs, through the view in client/search.sql.
"""

from __future__ import annotations

import re
import typing
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from pgflowq.client import search
from pgflowq.client.states import RunStatus
from pgflowq.dashboard.filter_fields import FilterFields
from pgflowq.dashboard.request_context import Read, RequestContext
from pgflowq.db.statements import statements
from pgflowq.errors import RunNotFound

SQL = statements(__file__)

_PAGE_SIZE = 50
# The end of an id, as the pages print it.
_SHORT_ID = re.compile(r"(?:…|\.\.\.)?([0-9a-f]{8,12})")


class _Filter(FilterFields):
    id: str | None = None


def show(ctx: RequestContext) -> Response:
    try:
        chosen = ctx.fields(_Filter)
    except HTTPException as error:
        return show_mistake(ctx, "Runs", "/runs", error)
    ids = _ids_meant_by(ctx, chosen.id) if chosen.id else None
    if ids and len(ids) == 1:
        return ctx.redirect(f"/runs/{ids[0]}")
    wanted = replace(chosen.run_filter(), ids=ids)
    query = search.query(ctx.database, SQL["page"], wanted, _PAGE_SIZE + 1)
    with ctx.snapshot() as read:
        context = {"chosen": chosen} | form_context(read, chosen.for_links())
        runs = read(query.statement, **query.params)
    page = {"runs": runs[:_PAGE_SIZE], "has_older": len(runs) > _PAGE_SIZE}
    return ctx.render("runs.html", context | page)


def show_mistake(ctx: RequestContext, title: str, path: str, error: HTTPException) -> Response:
    """The filter's form as it was typed, with what is wrong in it."""
    with ctx.snapshot() as read:
        context = form_context(read, dict(ctx.request.query_params))
    context |= {"title": title, "path": path, "problem": error.detail}
    return ctx.render("mistyped_filter.html", context, error.status_code)


def form_context(read: Read, filters: dict[str, Any]) -> dict[str, Any]:
    """What templates/run_filter.html needs."""
    statuses = typing.get_args(RunStatus)
    return {"filters": filters, "names": read(SQL["names"])[0], "statuses": statuses}


def _ids_meant_by(ctx: RequestContext, typed: str) -> list[str]:
    """The run with this id, or the runs whose ids end so. Raises RunNotFound."""
    if not (short := _SHORT_ID.fullmatch(typed.strip().lower())):
        return [ctx.client.get_run(typed).id]
    with ctx.snapshot() as read:
        found = read(SQL["ids_ending_with"], ending=short[1], limit=_PAGE_SIZE)
    if not found:
        raise RunNotFound(f"No run has an id that ends in {short[1]}. It may have been pruned.")
    return [str(run.run_id) for run in found]
