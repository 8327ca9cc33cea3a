"""What happens after an order is placed, and how it is undone."""

from django.core.mail import send_mail
from django.db import transaction

from pgflowq import App, Context, Fail, Input
from shop import gateway
from shop.models import Order, Product

app = App()
# A step that has begun always finishes, so `undo` sees all that has happened.
fulfil = app.flow("fulfil", interruptible=False, max_attempts=8, base_delay=0.5, max_delay=30)


@fulfil.step(retry_on=ConnectionError)
def charge(order_id: int) -> int:
    order = Order.objects.get(pk=order_id)
    return gateway.charge(order.quantity * order.product.cents, f"order {order_id}")


@fulfil.step(depends_on=[charge])
def reserve(order_id: Input[int]) -> bool:
    set_reserved(order_id, True)
    return True


@fulfil.step(depends_on=[charge, reserve])
def confirm(order_id: Input[int], charge: int) -> None:
    close(order_id, f"confirmed, payment {charge}")


@fulfil.on_failure
def undo(ctx: Context, order_id: Input[int], reserve: bool | None) -> None:
    if reserve:
        set_reserved(order_id, False)
    # Not by the step's output: a charge whose answer was lost has none, and was still made.
    refunded = gateway.refund(f"order {order_id}")
    assert ctx.error
    close(order_id, f"{'refunded' if refunded else 'not charged'}: {ctx.error.message}")


@transaction.atomic
def set_reserved(order_id: int, is_reserved: bool) -> None:
    """A step may run twice, so the order remembers whether it holds its stock."""
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.is_reserved == is_reserved:
        return
    product = Product.objects.select_for_update().get(pk=order.product_id)
    if is_reserved and product.stock < order.quantity:
        raise Fail(f"only {product.stock} in stock")
    product.stock += -order.quantity if is_reserved else order.quantity
    product.save()
    order.is_reserved = is_reserved
    order.save()


def close(order_id: int, outcome: str) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail(f"Order {order_id}", outcome, "shop@example.com", [order.email])
    order.outcome = outcome
    order.save(update_fields=["outcome"])
