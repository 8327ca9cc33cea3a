"""The panel of a run's page that shows one step, and one of its tasks."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import BaseModel

from pgflowq.client.read_model import with_views
from pgflowq.client.states import TaskStatus
from pgflowq.dashboard.pages import checkpoints, payloads
from pgflowq.dashboard.pages.payloads import Place, TaskIndex
from pgflowq.dashboard.request_context import Read
from pgflowq.db.statements import statements
from pgflowq.operations.checkpoints import Task

SQL = statements(__file__)

_MOST_CELLS = 200
_ITEMS_TO_A_PAGE = 10


class Focus(BaseModel):
    """The step to show and, of a map, the open item, and the part of each list."""

    step: str | None = None
    task: TaskIndex | None = None
    start: TaskIndex | None = None
    only: Literal[TaskStatus, "retrying", "waiting"] | None = None
    before_checkpoint: checkpoints.Serial | None = None
    before_item: checkpoints.Serial | None = None


def detail(read: Read, run: Any, step: Any, focus: Focus) -> dict[str, Any]:
    key = {"run_id": run.run_id, "step_id": step.step_id}
    (state,) = read(with_views(SQL["step"]), **key)
    if focus.task is None and focus.start is None and focus.only is None:
        # A map opens on the item that most needs a look.
        item = step.first_failed_item if step.fatal_item is None else step.fatal_item
        if item is None:
            item = step.first_waiting_item
        focus = focus.model_copy(update={"task": item})
    index = focus.task if step.kind == "map" else 0

    def payload(side: Any, task: int | None = None) -> payloads.Preview | None:
        place = Place(run_id=run.run_id, step=step.step_name, task=task, side=side)
        return payloads.inline(read, place)

    shown = {"state": state, "output": payload("output"), "task": None, "map": None}
    shown["checkpoints"] = None
    if index is not None and (tasks := read(SQL["task"], **key, task=index)):
        shown |= {"task": tasks[0], "attempts": read(SQL["attempts"], **key, task=index)}
        task = Task(step.step_name, step.step_id, step.kind == "map", index)
        shown["checkpoints"] = checkpoints.of_task(read, run.run_id, task, focus.before_checkpoint)
        if step.kind == "map":
            shown |= {"item": payload("input", index), "item_output": payload("output", index)}
    if step.total_tasks:
        shown["map"] = _items(read, key, step.total_tasks, focus)
    return shown


def _with_phases(statement: str) -> str:
    return f"with item_phases as (\n{SQL['item_phases'].rstrip(';')}\n)\n{statement}"


def _items(read: Read, key: dict[str, Any], total: int, focus: Focus) -> dict[str, Any]:
    cell_size = math.ceil(total / _MOST_CELLS)
    start = focus.start
    if start is None:
        start = (focus.task or 0) // _ITEMS_TO_A_PAGE * _ITEMS_TO_A_PAGE
    rows = read(
        _with_phases(SQL["items"]),
        **key,
        start=start,
        only=focus.only,
        largest=payloads.LARGEST_INLINE_BYTES,
        limit=_ITEMS_TO_A_PAGE + 1,
    )
    return {
        "start": start,
        "cells": read(_with_phases(SQL["cells"]), **key, cell_size=cell_size),
        "rows": rows[:_ITEMS_TO_A_PAGE],
        "next": rows[-1].task_index if len(rows) > _ITEMS_TO_A_PAGE else None,
    }
