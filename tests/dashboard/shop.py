"""The flows that the dashboard's tests look at."""

import secrets
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from pgflowq import App, Context, Fail, Input, Retry

app = App()
SERVED = "default,order,batch,fragile"


@app.task
def echo(value):
    return value


@app.task
def complain(words):
    raise Fail(words)


@app.task(max_attempts=1)
async def fail_with_a_cause():
    try:
        int("many")
    except ValueError as error:
        raise LookupError("no such amount") from error


@app.task(queue="unserved")
def stranded():
    pass


order = app.flow("order", base_delay=0, max_attempts=2)


@order.step()
def price(given: dict, ctx: Context):
    if ctx.attempt == 1:
        raise ConnectionError("the price list is away")
    return 12


@order.step(depends_on=[price], if_={"run": {"gift": True}}, when_unmet="skip-cascade")
def wrap():
    pass


@order.step(depends_on=[wrap])
def add_card():
    pass


approval = order.wait_for("approval", depends_on=[price])


@order.step(depends_on=[approval])
def ship(approval):
    return approval


batch = app.flow("batch")


@batch.map(when_item_exhausted="skip")
def handle(item):
    if item == "bad":
        raise Fail("a bad item")
    if item == "later":
        raise Retry(after=3600)
    return item


fragile = app.flow("fragile", max_attempts=1)


@fragile.step()
def divide(by: Input[int]):
    return 1 / by


@fragile.on_failure
def clean_up():
    pass


outer = app.flow("outer")
outer.subflow(fragile)

wide = app.flow("wide", queue="unserved")
wide.map(name="each")(lambda item: item)

long = app.flow("long", queue="unserved")
for number in range(200):
    earlier = [f"step_{other}" for other in (number - 7, number - 12) if other >= 0]
    long.step(name=f"step_{number}", depends_on=earlier)(lambda: None)


class Decision(BaseModel):
    approved: bool
    amount: Decimal = Decimal(0)


refund = app.flow("refund", queue="default", max_attempts=1)
refund.wait_for("decision")


@refund.step(depends_on=["decision"])
def repay(decision: Decision):
    return str(decision.amount)


returns = app.flow("returns")
returns.subflow(refund)

season = app.flow("season")
season.subflow(returns, over="run")

haggle = app.flow("haggle", queue="default", max_attempts=1)
haggle.wait_for("offer")
haggle.step(name="read", depends_on=["offer"])(lambda offer: offer["price"])

lenient = app.flow("lenient")
lenient.subflow(fragile, when_exhausted="skip")

forgiving = app.flow("forgiving")
forgiving.subflow(refund, when_exhausted="skip")

survey = app.flow("survey", queue="default")


@survey.map()
def ask(ctx: Context, person):
    return ctx.wait_for("answer")


report = app.flow("report", queue="default", max_attempts=1)
report.step(name="extra", when_exhausted="skip")(lambda path: Path(path).read_text())


@report.step(depends_on=["extra"])
def render(extra="left out"):
    return [extra, secrets.token_hex(20_000)]


proofread = app.flow("proofread", queue="default", max_attempts=1)
proofread.step(name="text", when_exhausted="skip")(lambda path: Path(path).read_text())
proofread.step(name="numbers", depends_on=["text"])(lambda text="0": [int(text)])
proofread.map(name="invert", over="numbers")(lambda number: 1 / number)

inverses = app.flow("inverses", queue="default", max_attempts=1)
inverses.wait_for("numbers")
inverses.map(name="invert", over="numbers")(lambda number: 1 / number)

stocktake = app.flow("stocktake", queue="default")
stocktake.step(name="shelves")(lambda given: given)


@stocktake.map(over="shelves")
def count(item):
    if item == "bad":
        raise Fail("the shelf is missing, " + "and so is the label that would say where " * 3)
    return item


app.workflow("new_year", echo, input={"value": "hello"}, cron="0 0 1 1 *")
