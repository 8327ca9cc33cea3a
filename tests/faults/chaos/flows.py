"""The flows of the chaos run.

Each input has a serial number that no other start has, unless several starts may share a run.
"""

import asyncio
import time

from pgflowq import App, Context, Fail, Input, Snooze
from tests.faults.chaos import ledger

VENDOR_CONCURRENCY = 3
HOST_CONCURRENCY = 2
DEBOUNCE_SECONDS = 0.15

app = App()
app.limit("vendor", concurrency=VENDOR_CONCURRENCY)
app.limit("host", concurrency=HOST_CONCURRENCY, per="host")


def flow(name, **options):
    # A killed child costs its task an attempt, so there are plenty.
    return app.flow(name, max_attempts=12, base_delay=0.05, backoff="fixed", **options)


def execution(ctx, *given):
    return ledger.execution(ctx.idempotency_key, *given)


def values(outputs):
    return [output and output["value"] for output in outputs]


@app.task(max_attempts=12)
def double(serial: int, ctx: Context):
    with execution(ctx) as stamped:
        return stamped(serial * 2)


@app.task(max_attempts=12)
async def linger(serial: int, seconds: float, ctx: Context):
    """Outlasts its lease, so a frozen worker wakes up while another is at the same task."""
    with execution(ctx) as stamped:
        await asyncio.sleep(seconds)
        return stamped(serial)


fan_out = flow("fan_out")


@fan_out.step
def numbers(order: dict, ctx: Context):
    with execution(ctx) as stamped:
        return [stamped(number) for number in range(order["width"])]


@fan_out.map(over=numbers)
def squares(number: dict, ctx: Context):
    with execution(ctx, number) as stamped:
        return stamped(number["value"] ** 2)


@fan_out.step(depends_on=[squares])
def gather(squares: list, ctx: Context):
    with execution(ctx, squares) as stamped:
        return stamped(values(squares))


branches = flow("branches")


@branches.step
def trunk(order: dict, ctx: Context):
    with execution(ctx) as stamped:
        return stamped(order["serial"])


@branches.step(depends_on=[trunk], if_={"run": {"premium": True}})
def premium(trunk: dict, ctx: Context):
    with execution(ctx, trunk) as stamped:
        return stamped(trunk["value"] + 1)


@branches.step(depends_on=[trunk], queue="elsewhere")
async def flaky(trunk: dict, order: Input[dict], ctx: Context):
    with execution(ctx, trunk) as stamped:
        await asyncio.sleep(0.01)
        if ctx.attempt <= order["failures"]:
            raise ConnectionError("not yet")
        return stamped(trunk["value"] + 2)


@branches.step(depends_on=[trunk], max_attempts=2, when_exhausted="skip-cascade")
def hopeless(trunk: dict, ctx: Context):
    with execution(ctx, trunk):
        raise ConnectionError("never")


@branches.step(depends_on=[hopeless])
def unreachable(ctx: Context):
    with execution(ctx) as stamped:
        return stamped("reached")


@branches.step(depends_on=[premium, flaky])
def merge(flaky: dict, ctx: Context, premium: dict | None = None):
    with execution(ctx, premium, flaky) as stamped:
        return stamped(values([premium, flaky]))


purchase = flow("purchase")


@purchase.step(interruptible=False)
def charge(order: dict, ctx: Context):
    with execution(ctx) as stamped:
        time.sleep(0.1)
        return stamped(order["serial"])


@purchase.step(depends_on=[charge])
def ship(charge: dict, order: Input[dict], ctx: Context):
    with execution(ctx, charge) as stamped:
        if order["sold_out"]:
            raise Fail("sold out")
        return stamped(charge["value"])


@purchase.on_failure
def refund(ctx: Context, charge: dict | None = None):
    with execution(ctx, charge) as stamped:
        return stamped(charge and charge["value"])


repairable = flow("repairable")
repairable.step(numbers)


def repair_file(serial):
    return ledger.directory() / f"{serial}.repaired"


@repairable.map(over=numbers)
def fragile(number: dict, order: Input[dict], ctx: Context):
    with execution(ctx, number) as stamped:
        if number["value"] == order["broken"] and not repair_file(order["serial"]).exists():
            raise Fail("broken")
        return stamped(-number["value"])


scraping = flow("scraping")
scraping.step(numbers)


@scraping.map(over=numbers, limit="vendor", when_item_exhausted="skip")
async def fetch(number: dict, order: Input[dict], ctx: Context):
    with execution(ctx, number) as stamped:
        if time.time() < order["opens_at"]:
            raise Snooze(0.2)
        await asyncio.sleep(0.02)
        if number["value"] == order["missing"]:
            raise Fail("missing")
        return stamped(number["value"])


review = flow("review")


@review.step
def read(page: dict, ctx: Context):
    with execution(ctx, page) as stamped:
        return stamped(page["value"] + 1)


@review.step(depends_on=[read])
def judge(read: dict, ctx: Context):
    with execution(ctx, read) as stamped:
        return stamped(read["value"] * 10)


approval = flow("approval")
approval.step(numbers)
approval.subflow(review, name="reviews", over=numbers)
approval.wait_for("verdict", depends_on=["reviews"])
approval.subflow(review, name="appeal", depends_on=["verdict"])


@approval.step(depends_on=["reviews", "appeal"])
def publish(reviews: list, appeal: dict, ctx: Context):
    with execution(ctx, reviews, appeal) as stamped:
        return stamped(values(each["judge"] for each in [*reviews, appeal]))


posting = flow("posting", ordered_by="account")


@posting.step
async def debit(entry: dict, ctx: Context):
    with execution(ctx) as stamped:
        await asyncio.sleep(entry["seconds"])
        if time.time() < entry["opens_at"]:
            raise Snooze(0.1)
        if ctx.attempt <= entry["failures"]:
            raise ConnectionError("not yet")
        return stamped(entry["serial"])


@posting.step(depends_on=[debit], queue="elsewhere")
def credit(debit: dict, ctx: Context):
    with execution(ctx, debit) as stamped:
        return stamped(debit["value"])


@app.task(max_attempts=12, ordered_by="account", fair_by="account")
async def post(serial: int, account: int, seconds: float, ctx: Context):
    """A run of one task is stored, begun and ended by other code than a run of several."""
    with execution(ctx) as stamped:
        await asyncio.sleep(seconds)
        return stamped(serial)


@app.task(max_attempts=12, limit="host", fair_by="tenant")
async def deliver(serial: int, tenant: int, host: str, ctx: Context):
    with execution(ctx) as stamped:
        await asyncio.sleep(0.05)
        return stamped(serial)


@app.task(max_attempts=12, unique_by="report")
async def rebuild(report: int, ctx: Context):
    with execution(ctx) as stamped:
        await asyncio.sleep(0.2)
        return stamped(report)


@app.task(max_attempts=12, debounce=DEBOUNCE_SECONDS, debounce_by="page")
def reindex(page: int, revision: int, ctx: Context):
    with execution(ctx) as stamped:
        return stamped(revision)


batches = flow("batches")
batches.step(numbers)


@batches.map(over=numbers, batch=7)
def cubes(batch: list[dict], ctx: Context):
    with execution(ctx, batch) as stamped:
        return [stamped(value**3) for value in values(batch)]
