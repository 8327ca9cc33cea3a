"""Flows that both versions of the package run. As a program, it is their producer."""

import json
import sys
from pathlib import Path

import pgflowq
from pgflowq import App, Context, Fail, Input, Retry, RunCancelled, RunFailed

# The directory that this process has its pgflowq from.
CHECKOUT = str(Path(pgflowq.__file__).resolve().parents[1])

app = App()
app.limit("one_at_a_time", concurrency=1)


@app.task(queue="first", limit="one_at_a_time")
def retried(ctx: Context):
    if ctx.attempt == 1:
        raise Retry(after=0)
    return ctx.attempt


# Each queue is served by another version, so the steps of a run pass back and forth.
squares = app.flow("squares")


@squares.map(queue="second")
def square(number: int):
    return number * number


relay = app.flow("relay")


@relay.step(queue="first")
def numbers(count: Input[int]):
    return list(range(count))


@relay.step(queue="first", depends_on=[numbers])
def first_worker():
    return CHECKOUT


@relay.step(queue="second", depends_on=[first_worker])
def second_worker():
    return CHECKOUT


relay.subflow(squares, input=numbers)
relay.wait_for("approval")


@relay.step(queue="first", depends_on=[first_worker, second_worker, "squares", "approval"])
def summary(first_worker: str, second_worker: str, squares: dict, approval: str):
    return [first_worker, second_worker, sum(squares["square"]), approval]


booking = app.flow("booking")


@booking.step(queue="first")
def book():
    raise Fail("sold out")


@booking.on_failure(queue="second")
def undo(ctx: Context):
    return ctx.error.message


often = app.workflow("often", squares, input=[3], every=1, overlap="allow")


def outcome_of(run):
    try:
        return run.get(timeout=90)
    except (RunFailed, RunCancelled) as error:
        return type(error).__name__


def produce():
    runs = {
        "relay": relay.start(4),
        "retried": retried.delay(),
        "failed": booking.start(),
        "cancelled": squares.start([1], start_delay=3600),
        "resumed": squares.start([2], start_delay=1),
        "workflow": often.run_now(),
    }
    runs["relay"].signal("approval", "approved")
    runs["cancelled"].cancel()
    if runs["resumed"].cancel():
        runs["resumed"].retry()
    return {"producer": CHECKOUT} | {name: outcome_of(run) for name, run in runs.items()}


if __name__ == "__main__":
    json.dump(produce(), sys.stdout)
