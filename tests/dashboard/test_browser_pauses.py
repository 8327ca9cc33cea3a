"""Pausing and resuming limits and workflows in a browser."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from pgflowq import App
from pgflowq.dashboard import create_app
from tests.dashboard.serving import served

pytestmark = pytest.mark.slow


@pytest.fixture
def app(url):
    with closing(App(url)) as app:
        yield app


@pytest.fixture
def home(url):
    with served(create_app(url, behind_login=True)) as client:
        yield str(client.base_url)


@pytest.fixture
def page(home, new_page):
    return new_page()


@pytest.fixture
def vendor(app):
    """A limit with ten busy keys, and a quiet one."""
    vendor = app.limit("vendor", concurrency=1, per="tenant")
    call = app.task(lambda tenant: None, name="call", limit=vendor)
    call.delay_many([(f"busy{number}",) for number in range(10)] * 2 + [("quiet",)])
    return vendor


def find(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")
    page.wait_for_url(f"**search={text}")


def test_a_quiet_or_idle_key_is_found_and_paused_and_the_search_stays(page, home, vendor):
    page.goto(f"{home}/limits")
    expect(page.locator("tbody tr")).to_have_count(10)
    expect(page.locator("main")).not_to_contain_text("quiet")
    for key, waiting in ("quiet", "1"), ("idle", "0"):
        find(page, key)
        page.get_by_role("button", name=f'Pause: Key "{key}"').click()
        expect(page.locator("#notice")).to_contain_text(f'Key "{key}" of limit "vendor" is paused.')
        expect(page.get_by_role("searchbox")).to_have_value(key)
        cells = [key, "paused until it is resumed", "0", waiting, "Resume"]
        expect(page.locator("tbody td")).to_have_text(cells)
    page.goto(home)
    expect(page.locator("#concerns")).to_contain_text('Limit "vendor" has 2 paused keys.')


def test_a_paused_limit_is_on_the_overview_and_keeps_its_keys_paused(page, home, vendor):
    vendor.pause(3600, key="quiet")
    vendor.pause(3600)
    page.goto(home)
    page.get_by_role("link", name='Limit "vendor" is paused.').click()
    page.get_by_role("button", name='Resume: Key "quiet"').click()
    assert "It stays paused" in page.questions[-1]
    expect(page.locator("#notice")).to_contain_text("is still paused, because the whole limit is")
    page.get_by_role("button", name='Resume: Limit "vendor"').click()
    expect(page.locator("#notice")).to_have_text('Limit "vendor" is resumed.')


def test_pausing_a_workflow_keeps_the_search(page, home, app):
    task = app.task(lambda: None, name="report")
    for name in ("acme-daily", "acme-weekly", "globex-daily"):
        app.schedule(name, task, every="1h")
    page.goto(f"{home}/workflows")
    find(page, "acme")
    for verb, state in ("Pause", "paused"), ("Resume", "resumed"):
        page.get_by_role("button", name=f"{verb}: acme-daily").click()
        expect(page.locator("#notice")).to_have_text(f'Workflow "acme-daily" is {state}.')
        expect(page.get_by_role("searchbox")).to_have_value("acme")
        expect(page.locator("tbody a.name")).to_have_text(["acme-daily", "acme-weekly"])
