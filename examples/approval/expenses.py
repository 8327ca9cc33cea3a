"""An expense claim: its receipts are checked, a manager decides, and it is paid."""

from datetime import timedelta

from pydantic import BaseModel, PositiveInt

from pgflowq import App, Context, Fail, Input

app = App()


class Receipt(BaseModel):
    what: str
    cents: PositiveInt


class Claim(BaseModel):
    employee: str
    receipts: list[Receipt]


class Decision(BaseModel):
    approved: bool


class Payment(BaseModel):
    payee: str
    cents: int


@app.task
def notify(to: str, text: str) -> None:
    print(f"To {to}: {text}")


check_receipt = app.flow("check_receipt")


@check_receipt.step()
def allowed_cents(receipt: Receipt) -> int:
    if receipt.what == "fine":
        raise Fail("fines are not refunded")
    return min(receipt.cents, 5000) if receipt.what == "meal" else receipt.cents


pay = app.flow("pay")


@pay.step(interruptible=False)
def transfer(ctx: Context, payment: Payment) -> str:
    """A stand-in for the bank, which would take the key and so pay only once."""
    ctx.logger.info("transferring under the key %s", ctx.idempotency_key)
    return f"{payment.cents} cents to {payment.payee}"


expense = app.flow("expense")


@expense.step()
def receipts(claim: Claim) -> list[Receipt]:
    return claim.receipts


checks = expense.subflow(check_receipt, over=receipts, name="checks")


@expense.step(depends_on=[checks])
def ask_manager(ctx: Context, claim: Input[Claim], checks: list[dict[str, int]]) -> Payment:
    cents = sum(check["allowed_cents"] for check in checks)
    text = f"{claim.employee} claims {cents} cents. Decide on run {ctx.run_id}."
    notify.apply_async(["manager", text], idempotency_key=ctx.idempotency_key)
    return Payment(payee=claim.employee, cents=cents)


decision = expense.wait_for(
    "decision", depends_on=[ask_manager], timeout=timedelta(days=3), when_exhausted="skip"
)
paid = expense.subflow(
    pay, input=ask_manager, depends_on=[decision], if_={"decision": {"approved": True}}
)


@expense.step(depends_on=[decision, paid])
def outcome(decision: Decision | None, pay: dict[str, str] | None) -> str:
    if pay:
        return f"paid {pay['transfer']}"
    return "refused" if decision else "nobody decided in time"


@expense.on_failure
def tell_employee(ctx: Context, claim: Input[Claim]) -> None:
    text = f"Your claim has stopped: {ctx.error}"
    notify.apply_async([claim.employee, text], idempotency_key=ctx.idempotency_key)
