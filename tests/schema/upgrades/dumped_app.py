"""The app whose work is in the released dumps. Add to it, but keep what is here as it is.

While a dump is made, its handlers stall, snooze and fail. Afterwards they all succeed.
"""

import os
import time

from pgflowq import App, Context, Fail, Input, Retry, Snooze

DUMPING_VARIABLE = "MAKING_A_DUMP"
HOUR = 3600

app = App()
app.limit("one_at_a_time", concurrency=1)


def act(how):
    if DUMPING_VARIABLE in os.environ:
        match how:
            case "stall":
                time.sleep(HOUR)
            case "retry":
                raise Retry(after=HOUR)
            case "snooze":
                raise Snooze(HOUR)
            case "fail":
                raise Fail("planned")
    return how


@app.task(limit="one_at_a_time")
def limited(how: str):
    return act(how)


batch = app.flow("batch")


@batch.map()
def each(how: str):
    return act(how)


@batch.step(depends_on=[each], if_={"run": ["never"]})
def skipped():
    raise AssertionError


@batch.step(depends_on=[each, skipped])
def joined(each: list[str]):
    return "+".join(each)


parent = app.flow("parent")
parent.subflow(batch, over="run")

approval = app.flow("approval")
approval.wait_for("approved")
approval.wait_for("lapses", timeout=HOUR, when_exhausted="skip")

booking = app.flow("booking")


@booking.step
def book():
    raise Fail("sold out")


@booking.on_failure
def undo(how: Input[str], ctx: Context):
    return f"{act(how)} after {ctx.error.message}"


hourly = app.workflow("hourly", batch, input=["scheduled"], every=HOUR)
paused = app.workflow("paused", batch, input=["paused"], every=HOUR)
