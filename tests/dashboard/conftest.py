from contextlib import ExitStack

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from pgflowq.dashboard import create_app
from tests.dashboard import shop
from tests.dashboard.browsing import TOKEN, chromium, open_page, sign_in, without_script_errors
from tests.dashboard.serving import served
from tests.support.workers import Worker


@pytest.fixture(scope="module")
def app(module_url):
    shop.app.configure(database_url=module_url)
    yield shop.app
    shop.app.close()


@pytest.fixture(scope="module")
def worker(app, module_url):
    with Worker("tests.dashboard.shop:app", module_url, "-c", 1, "-Q", shop.SERVED) as worker:
        yield worker.ready()


@pytest.fixture(scope="module")
def client(app, module_url):
    with served(create_app(module_url, behind_login=True)) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def home(module_url):
    """The address of a dashboard that is mounted under a prefix and asks for a token."""
    with served(Starlette(routes=[Mount("/jobs", create_app(module_url, token=TOKEN))])) as client:
        yield f"{client.base_url}/jobs"


@pytest.fixture(scope="module")
def signed_in_page(home, browser):
    page = open_page(browser)
    page.goto(f"{home}/workers")
    sign_in(page)
    return page


@pytest.fixture
def page(signed_in_page):
    """The page that a module's tests share, signed in at `home`."""
    signed_in_page.set_viewport_size({"width": 1280, "height": 800})
    signed_in_page.questions.clear()
    with without_script_errors(signed_in_page) as page:
        yield page


@pytest.fixture
def new_page(browser):
    """Opens pages that are not signed in, and that last for one test."""
    with ExitStack() as stack:

        def new(**options):
            page = open_page(browser, **options)
            stack.callback(page.context.close)
            return stack.enter_context(without_script_errors(page))

        yield new
