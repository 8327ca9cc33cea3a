"""The list of runs. It pages by id, so the millionth run is as near as the first.

To add a column, select it in the `page` statement of runs.sql and show it in templates/runs.html.
That statement can name any column of pgflowq.runs, through the view in client/read_model.sql.
"""

from __future__ import annotations

import re
import typing
import uuid
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel
from starlette.responses import Response

from pgflowq.client.read_model import with_views
from pgflowq.client.states import RunStatus
from pgflowq.dashboard.request_context import RequestContext
from pgflowq.dashboard.run_ids import first_id_at
from pgflowq.db.statements import statements
from pgflowq.errors import RunNotFound

SQL = statements(__file__)

_PAGE_SIZE = 50
# The end of an id, as the pages print it.
_SHORT_ID = re.compile(r"(?:…|\.\.\.)?([0-9a-f]{8,12})")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError as error:
        raise ValueError(error) from None


class _Filter(BaseModel):
    flow: str | None = None
    status: RunStatus | None = None
    workflow: str | None = None
    since: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    until: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    failed_since: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    before: uuid.UUID | None = None
    id: str | None = None


def show(ctx: RequestContext) -> Response:
    chosen = ctx.fields(_Filter)
    ids = _ids_meant_by(ctx, chosen.id) if chosen.id else None
    if ids and len(ids) == 1:
        return ctx.redirect(f"/runs/{ids[0]}")
    ends = [chosen.before, chosen.until and first_id_at(chosen.until)]
    with ctx.snapshot() as read:
        (names,) = read(SQL["names"])
        runs = read(
            with_views(SQL["page"]),
            **chosen.model_dump(include={"flow", "status", "workflow", "failed_since"}),
            ids=ids,
            low=chosen.since and first_id_at(chosen.since),
            high=min(filter(None, ends), default=None),
            limit=_PAGE_SIZE + 1,
        )
    return ctx.render(
        "runs.html",
        {
            "runs": runs[:_PAGE_SIZE],
            "has_older": len(runs) > _PAGE_SIZE,
            "chosen": chosen,
            "filters": chosen.model_dump(mode="json", exclude={"before"}, exclude_none=True),
            "names": names,
            "statuses": typing.get_args(RunStatus),
        },
    )


def _ids_meant_by(ctx: RequestContext, typed: str) -> list[str]:
    """The run with this id, or the runs whose ids end so. Raises RunNotFound."""
    if not (short := _SHORT_ID.fullmatch(typed.strip().lower())):
        return [ctx.client.get_run(typed).id]
    with ctx.snapshot() as read:
        found = read(SQL["ids_ending_with"], ending=short[1], limit=_PAGE_SIZE)
    if not found:
        raise RunNotFound(f"No run has an id that ends in {short[1]}. It may have been pruned.")
    return [str(run.run_id) for run in found]
