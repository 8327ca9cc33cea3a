"""The checkpoints, waits and stream of `pgflowq.testing.context`, which has no database."""

import asyncio
from datetime import date
from unittest.mock import AsyncMock

import pytest

from pgflowq import App, DefinitionError, PayloadError, RunFailed, RunStateError, WaitTimeout
from pgflowq.testing import context

DAY = date(2030, 1, 2)


def test_a_checkpoint_is_read_back_from_json_and_its_name_is_checked():
    def typed() -> date:
        return DAY

    ctx = context()
    with pytest.raises(ZeroDivisionError):
        ctx.checkpoint("typed", lambda: 1 / 0)
    assert ctx.checkpoint("typed", typed) == DAY
    assert ctx.checkpoint("plain", lambda day: (day,), day=DAY) == ["2030-01-02"]
    with pytest.raises(PayloadError, match='checkpoint "odd"'):
        ctx.checkpoint("odd", object)
    with pytest.raises(DefinitionError, match="used twice"):
        ctx.sleep("plain", 1)
    with pytest.raises(DefinitionError, match="acheckpoint"):
        ctx.checkpoint("async", asyncio.sleep, 0)


def test_waits_end_at_once_and_items_are_collected():
    items = []
    ctx = context(mocks={"approval": DAY, "async": None}, stream=items)
    ctx.sleep("night", 86_400)
    ctx.emit([ctx.wait_for("approval"), DAY])

    async def handler():
        await ctx.aemit(await ctx.acheckpoint("slept", asyncio.sleep, 0, (1,)))
        await ctx.aemit(await ctx.await_for("async"))

    asyncio.run(handler())
    assert items == [["2030-01-02", "2030-01-02"], [1], None]
    with pytest.raises(WaitTimeout, match='"soon" did not come'):
        ctx.wait_for("soon", timeout=86_400)
    with pytest.raises(RunStateError, match=r'context\(mocks=\{"whenever"'):
        ctx.wait_for("whenever")


def test_child_runs_get_their_mocks():
    app = App()
    flow = app.flow("report")
    flow.step(name="count")(lambda: 0)

    @app.task
    def due(day: int) -> date:
        raise AssertionError

    mocks = {
        due: lambda day: f"2030-01-0{day}",
        "down": KeyError,
        flow: AsyncMock(side_effect=dict),
    }
    ctx = context(mocks=mocks)
    assert ctx.run_many("many", due, ({"day": 2} for _ in range(2))) == [DAY, DAY]
    assert ctx.run("flow", flow, {"count": 3}) == {"count": 3}
    with pytest.raises(RunFailed, match="KeyError"):
        ctx.run("down", due, {"day": 1})
    with pytest.raises(PayloadError, match="day"):
        ctx.run("unfit", due, {"day": "soon"})
    assert context().run_many("none", due, []) == []
    with pytest.raises(RunStateError, match='"child" runs "due"'):
        context().run("child", due, {"day": 1})
