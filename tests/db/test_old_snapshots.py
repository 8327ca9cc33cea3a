"""Under a strict isolation level, steering a run works, or fails so that it can be tried again."""

from contextlib import contextmanager

import psycopg
import pytest

from pgflowq import Context, TransactionError
from tests.keys.hand import Hand


@pytest.fixture
def hand(sql):
    return Hand(sql)


@pytest.fixture(params=["repeatable read", "serializable"])
def snapshot(request, url):
    @contextmanager
    def begin():
        with psycopg.connect(url) as connection:
            connection.execute(f"set transaction isolation level {request.param}")
            connection.execute("select 1")
            yield connection

    return begin


@pytest.fixture
def steer_after(snapshot):
    """The action fails under a snapshot from before the change, and works under the next."""

    def steer(change, action):
        with pytest.raises(TransactionError, match="could not serialize"), snapshot() as connection:
            change()
            action(connection)
        with snapshot() as connection:
            return action(connection)

    return steer


@pytest.fixture
def order(app):
    flow = app.flow("order", queue="default")
    flow.step(name="pack")(lambda: None)
    flow.wait_for("paid", depends_on=["pack"])
    flow.wait_for("shipped", depends_on=["paid"])
    return flow


def signal(run, name):
    return lambda connection: run.signal(name, connection=connection)


def test_a_signal_misses_no_wait(order, hand, steer_after):
    run = order.start()
    assert steer_after(hand.drain, signal(run, "paid"))
    assert run.steps()["paid"].status == "completed"


def test_a_wait_misses_no_signal(order, hand, steer_after):
    run = order.start()
    hand.drain()
    assert steer_after(lambda: run.signal("shipped"), signal(run, "paid"))
    assert run.status() == "completed"


def test_a_signal_misses_no_wait_of_a_handler(app, hand, steer_after):
    flow = app.flow("review", queue="default")
    flow.step(name="draft")(lambda: None)

    @flow.step(depends_on=["draft"])
    def ask(ctx: Context): ...

    run = flow.start()
    hand.end(hand.take())
    hand.end(
        hand.take(), "released"
    )  # Its task has a row from here on, and its run's is left alone.
    wait = [{"name": "approved", "kind": "signal"}]
    assert steer_after(lambda: hand.end(hand.take(), "waiting", wait), signal(run, "approved"))
    hand.drain()
    assert run.status() == "completed"


def test_a_cancel_misses_no_step(app, hand, steer_after):
    flow = app.flow("chain", queue="default")
    flow.step(name="first")(lambda: None)
    flow.step(name="second", depends_on=["first"])(lambda: None)
    run = flow.start()
    assert steer_after(lambda: hand.end(hand.take()), lambda each: run.cancel(connection=each))
    assert (run.status(), hand.leftovers()) == ("cancelled", (0, 0))


def test_a_retry_misses_no_end_of_a_spared_step(app, hand, steer_after):
    flow = app.flow("pair", queue="default", interruptible=False)
    flow.step(name="first")(lambda: None)
    flow.step(name="second", depends_on=["first"])(lambda: None)
    run = flow.start()
    running = hand.take()
    run.cancel()
    steer_after(lambda: hand.end(running), lambda each: run.retry(connection=each))
    hand.drain()
    assert run.status() == "completed"
