"""What a running handler asks of the database, and the statements that answer many at once.

A child has no connection, so its requests go to the supervisor's `Checkpointer`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from pydantic_core import to_json

from pgflowq.db.database import Rows
from pgflowq.db.statements import Prepared

_READ = Prepared("select * from pgflowq.read_checkpoints(%s::json)")
_WRITE = Prepared("select * from pgflowq.write_for_handlers(%s, %s::json, %s)")
_MEMBERS = (
    b'{"request":%d,"run_id":"%b","step_id":%d,"task_index":%d,"message_id":%d,"lease_token":%d,'
    b'"token":%d,"attempt":%d,"name":%b,"serial":%d,"value":%b}'
)


class Request(NamedTuple):
    """`read` asks for a task's checkpoints. `write` stores one, or without a `name`, an item.

    `version` asks for the id of the flow `name`, in the environment `value`.
    """

    action: Literal["read", "write", "version"]
    queue_name: str
    run_id: str
    step_id: int
    task_index: int
    message_id: int
    lease_token: int
    token: int
    attempt: int
    name: str | None = None
    serial: int = 0
    value: bytes = b"null"


Answer = tuple[str, Any]
"""An outcome and its value. It is `ok`, `error`, or one of those of pgflowq.write_for_handlers."""


class Link(Protocol):
    """Gets a request answered, however long that takes."""

    def ask(self, request: Request) -> Answer: ...
    async def aask(self, request: Request) -> Answer: ...


def statement_for(requests: Sequence[Request], is_resent: bool) -> tuple[str, list[Any]]:
    """The statement and its parameters, for reads or for writes that are all of one queue."""
    members = (
        _MEMBERS % (number, each.run_id.encode(), *each[3:9], to_json(each.name), *each[10:])
        for number, each in enumerate(requests)
    )
    batch = (b"[%b]" % b",".join(members)).decode()
    if requests[0].action == "read":
        return _READ, [batch]
    return _WRITE, [requests[0].queue_name, batch, is_resent]


def answers_in(rows: Rows, requests: Sequence[Request]) -> list[Answer]:
    """The answer to each request, from the rows that their statement has returned."""
    if requests[0].action == "read":
        stored: list[list[Any]] = [[] for _ in requests]
        for row in rows:
            stored[row[0]].append(row[1:])
        return [("ok", each) for each in stored]
    answers: list[Answer] = [("ok", None)] * len(requests)
    for number, outcome, value in rows:
        answers[number] = outcome, value
    return answers
