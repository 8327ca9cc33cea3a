"""A task may be named by a dotted Python path."""

import pytest

from pgflowq import App, Context, DefinitionError, testing


@pytest.mark.parametrize("name", ["a.", ".a", "a..b", "a.1", "a.b-c", "a.<b>", "a." + "b" * 127])
def test_a_name_with_dots_must_be_a_path(name):
    with pytest.raises(DefinitionError, match="dotted Python path"):
        App().task(name=name)(lambda: None)


def test_mocks_tell_a_dotted_task_from_its_signal(app):
    @app.task(name="shop.größe.__price")
    def price() -> int:
        return 1

    @app.task(name="shop.tasks.order")
    def order(ctx: Context) -> list:
        return [ctx.run("price", price, {}), ctx.wait_for("paid")]

    mocks = {"shop.größe.__price": 2, "shop.tasks.order.paid": True}
    assert testing.run(order, mocks=mocks).get() == [2, True]
