"""Ordered work whose handlers note what they do in a file, and wait for other files to appear."""

import time
from pathlib import Path

from pgflowq import App, Context, Fail, Input

app = App()


def note(folder, word):
    with Path(folder, "notes").open("a") as notes:
        notes.write(f"{word}\n")


def wait_for(folder, name):
    while not Path(folder, name).exists():
        time.sleep(0.01)


@app.task
def echo(value: int) -> int:
    return value


@app.task(ordered_by="folder")
def post(folder: str, number: int) -> None:
    note(folder, f"begin{number}")
    try:
        if number == 1:
            wait_for(folder, "never")
    finally:
        if number == 1:
            note(folder, "stopping")
            wait_for(folder, "go")
        note(folder, f"end{number}")


transfer = app.flow("transfer", ordered_by="folder")


@transfer.step()
def debit(order: dict) -> None:
    note(order["folder"], f"debit{order['number']}")
    if order["number"] == 1:
        raise Fail("refused")


@transfer.on_failure
def refund(ctx: Context, order: Input[dict]) -> None:
    ctx.run("tell", echo, {"value": 1})
    note(order["folder"], "refunding")
    wait_for(order["folder"], "go")
    note(order["folder"], "refunded")
