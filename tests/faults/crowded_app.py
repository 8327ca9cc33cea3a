"""Flows whose results PostgreSQL is made to hold back or refuse."""

from pgflowq import App, Input
from tests.faults import flows_app

app = App()


@app.task
def echo(value):
    return value


approved = app.flow("approved")
approved.wait_for("verdict")


@approved.step
def first(gate: Input[str]):
    return flows_app.wait_for_gate(gate)


@approved.step(depends_on=[first])
def second(first: str):
    return first


wide = app.flow("wide")


@wide.step
def numbers():
    return list(range(300_000))


@wide.map(over=numbers, start_delay=3600)
def each(number: int):
    return number
