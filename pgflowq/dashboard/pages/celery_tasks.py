"""The list of Celery's tasks, and the page of one."""

from __future__ import annotations

from typing import Annotated, get_args

from pydantic import AwareDatetime, BaseModel, Field
from starlette.responses import Response

from pgflowq.dashboard.request_context import RequestContext
from pgflowq.operations import celery_tasks
from pgflowq.operations.celery_tasks import Position, Stage
from pgflowq.operations.queues import TRANSIENT_STORE

_PAGE_SIZE = 50
_SHOWN_CHARACTERS = 20_000

_MessageId = Annotated[int, Field(ge=0, lt=2**63)]


class _List(BaseModel):
    stage: Stage = "running"
    queue: str | None = None
    name: str | None = None
    at: AwareDatetime | None = None
    key: str | None = None
    message_id: _MessageId | None = None


class _Task(BaseModel):
    """A task's id. A link from the list also says where it was seen, which spares a search."""

    id: str
    queue: str | None = None
    message_id: _MessageId | None = None
    key: str | None = None
    everywhere: bool = False


class _Revoke(_Task):
    id: Annotated[str, Field(max_length=500)]
    prefix: Annotated[str, Field(max_length=100)] = ""
    terminate: bool = False


def show(ctx: RequestContext) -> Response:
    chosen = ctx.fields(_List)
    after = Position(chosen.at, chosen.key, chosen.message_id)
    with ctx.snapshot() as read:
        queues = read("select queue_name from pgflowq.queues where face = 'celery' order by 1")
        page = celery_tasks.list_tasks(
            read, chosen.stage, chosen.queue, chosen.name, after, _PAGE_SIZE
        )
    context = {
        "chosen": chosen,
        "page": page,
        "is_first_page": after == Position(),
        "stages": get_args(Stage),
        "queues": [name for (name,) in queues if name != TRANSIENT_STORE],
        "reach": celery_tasks.REACH,
    }
    return ctx.render("celery_tasks.html", context)


def show_one(ctx: RequestContext) -> Response:
    chosen = ctx.fields(_Task)
    task_id = chosen.id.strip()
    with ctx.snapshot() as read:
        stored = celery_tasks.find_result(read, task_id, chosen.key)
        live, is_certain = next(iter(celery_tasks.running_tasks(read, task_id)), None), True
        # A success is final, though a heartbeat may be older than it.
        if stored and stored.state == "SUCCESS":
            live = None
        elif not live:
            live, is_certain = celery_tasks.find_message(
                read, task_id, chosen.queue, chosen.message_id, chosen.everywhere
            )
    context = {
        "task_id": task_id,
        "chosen": chosen,
        "live": live,
        "stored": stored,
        "is_certain": is_certain,
        "longest": _SHOWN_CHARACTERS,
    }
    return ctx.render("celery_task.html", context)


def revoke(ctx: RequestContext) -> Response:
    given = ctx.fields(_Revoke)
    celery_tasks.revoke_task(ctx.database, given.id, given.prefix, given.terminate)
    done = "terminate" if given.terminate else "revoke"
    place = {"queue": given.queue, "message_id": given.message_id}
    return ctx.redirect("/celery/task", id=given.id, done=done, **place)
