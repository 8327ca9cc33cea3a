import os
from pathlib import Path

from pgflowq import App, Fail

LOGIN_VARIABLE = "TEST_LOGIN_FILE"


def current_login():
    return Path(os.environ[LOGIN_VARIABLE]).read_text()


def make_app(url=None):
    app = App(url)
    app.limit("bank", concurrency=5)

    @app.task(limit="bank")
    def charge(cents: int):
        if cents < 0:
            raise Fail("negative")
        return cents

    @app.task
    def charge_later(cents: int):
        return charge.delay(cents).id

    basket = app.flow("basket")
    basket.map(name="prices")(lambda item: len(item))
    basket.step(name="total", depends_on=["prices"])(lambda prices: sum(prices))
    app.flow("approval").wait_for("approved")
    app.workflow("often", basket, input=["tea"], every=1)
    return app


app = make_app(current_login if LOGIN_VARIABLE in os.environ else None)
