import asyncio
import dataclasses
import enum
import os
import subprocess
import sys
import time
from datetime import date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from pydantic import BaseModel, Field

from pgflowq import App, Context
from tests.payloads.capped import cap
from tests.payloads.values import EXCESSIVE

app = App()
app.on_process_start(cap)

UNSTORABLE = {"NUL": "a\0b", "lone surrogate": "a\ud800b", "nan": float("nan")}


class Plan(enum.Enum):
    FREE = "free"


@dataclasses.dataclass
class Line:
    price: Decimal
    due: date


class Order(BaseModel):
    order_id: UUID = Field(alias="orderId")
    placed_at: datetime
    opens_at: time_of_day
    keeps_for: timedelta
    plan: Plan
    lines: list[Line]
    by_number: dict[int, tuple[float, float]]
    tags: set[str]
    receipt: Path
    note: bytes


class Abort(BaseException):
    pass


class Unprintable(Exception):
    def __str__(self):
        raise Abort


anything = app.flow("anything")


@anything.step
def same(value):
    return value


@app.task
def same_order(order: Order) -> Order:
    assert type(order.lines[0]) is Line
    return order


relay = app.flow("relay")


@relay.step
def receive(values):
    return values


@relay.map(over=receive)
def each(value):
    return value


@relay.step(depends_on=[each])
def gather(each):
    return each


@app.task
def count_up(stop: int):
    yield from range(stop)


@app.task(max_attempts=3)
def return_excess(name: str):
    return EXCESSIVE[name][0]()


@app.task
def return_unstorable(name: str):
    return {"rows": [1, UNSTORABLE[name]]}


@app.task(max_attempts=1)
def raise_text(name: str, times: int = 1):
    raise ValueError(f"<{str(UNSTORABLE[name]) * times}>")


inflate = app.flow("inflate")


@inflate.map(when_exhausted="skip")
def text_of(length: int):
    return "x" * length


leaves = app.flow("leaves")
for leaf in ("left", "right"):
    leaves.step(name=leaf)(lambda length: "x" * length)


def _misbehave(how):
    match how:
        case "sys.exit":
            sys.exit(3)
        case "os._exit":
            os._exit(3)
        case "BaseException":
            raise Abort("now")
        case "KeyboardInterrupt":
            raise KeyboardInterrupt
        case "CancelledError":
            raise asyncio.CancelledError
        case "Unprintable":
            raise Unprintable
        case "RecursionError":
            _misbehave(how)


@app.task(max_attempts=2, base_delay=0)
def misbehave(how: str):
    _misbehave(how)


@app.task(max_attempts=2, base_delay=0)
async def misbehave_async(how: str):
    _misbehave(how)


@app.task
def flood():
    for stream in sys.stdout, sys.stderr:
        for _ in range(200):
            stream.write("y" * 50_000 + "\n")
    return "done"


@app.task
def leave_processes():
    """Leave a program and a forked twin running, the latter with all of this process's sockets."""
    if (twin := os.fork()) == 0:
        time.sleep(600)
    return [twin, subprocess.Popen(["sleep", "600"], close_fds=False).pid]


@app.task
def attempt_number(ctx: Context):
    return ctx.attempt
