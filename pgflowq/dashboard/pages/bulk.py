"""Cancelling or retrying all that a filter matches: first the count, and then the progress.

A request works for a moment, and answers with a form that says where it stopped. The browser sends
that on. So the server remembers nothing, and leaving the page interrupts the action.
"""

from __future__ import annotations

import time
import uuid
from dataclasses import replace
from typing import cast

from pydantic import Json, NonNegativeInt
from pydantic_core import to_json
from starlette.responses import Response

from pgflowq.client.bulk import BulkAction, BulkProgress, Verb
from pgflowq.client.bulk_wording import what_matches, what_was_done
from pgflowq.client.retrying import RetryOptions
from pgflowq.dashboard.filter_fields import FilterFields
from pgflowq.dashboard.pages.run import RetryFields
from pgflowq.dashboard.request_context import RequestContext

SECONDS_PER_REQUEST = 1.0


class _Fields(FilterFields):
    verb: Verb
    after: uuid.UUID | None = None
    total: NonNegativeInt = 0
    so_far: Json[BulkProgress] | None = None


def show(ctx: RequestContext) -> Response:
    given = ctx.fields(_Fields).model_copy(update={"before": None, "after": None})
    action = _action(ctx, given)
    survey = action.survey()
    context = {"survey": survey, "matches": what_matches(survey), "options": action.options}
    return ctx.render("bulk.html", {"verb": given.verb, "filters": given.for_links()} | context)


def act(ctx: RequestContext) -> Response:
    given = ctx.fields(_Fields)
    action = _action(ctx, given)
    deadline = time.monotonic() + SECONDS_PER_REQUEST
    goes_on = any(time.monotonic() >= deadline for _ in action.batches())
    place = {
        "before": action.remaining.before,
        "after": action.remaining.after,
        "total": given.total,
        "so_far": to_json(action.progress).decode(),
    }
    return ctx.render(
        "bulk_progress.html",
        {
            "verb": given.verb,
            "filters": given.for_links(),
            "seen": action.progress.seen,
            "total": max(given.total, action.progress.seen),
            "lines": what_was_done(given.verb, action.progress),
            "next_fields": given.for_links() | action.options | place if goes_on else None,
        },
    )


def _action(ctx: RequestContext, given: _Fields) -> BulkAction:
    options = cast(RetryOptions, ctx.fields(RetryFields).model_dump())
    chosen = replace(given.run_filter(), after=given.after)
    return BulkAction(ctx.database, given.verb, chosen, options, given.so_far or BulkProgress())
