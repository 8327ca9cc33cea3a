"""The dashboard in a headless Chromium, mounted under a prefix."""

from contextlib import closing

import celery
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from pgflowq import App
from tests.dashboard import shop
from tests.dashboard.serving import served
from tests.support.celery_site import pgflowq_url

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("worker")]

TOO_WIDE = """() => [...document.querySelectorAll("html, .card, .scroll")]
  .filter((each) => each.scrollWidth > each.clientWidth)
  .map((each) => each.outerHTML.slice(0, 200))"""

MARKUP = """</pre></title>"'><img src=x onerror="document.title='ran'"><script>alert(1)</script>"""


def node(page, step):
    return page.locator(f'[data-step="{step}"]')


def test_a_run_is_followed_live_and_signalled(page, home, client):
    client.post("/queues/pause", data={"queue": "order"}).raise_for_status()
    run = shop.order.start({})
    page.goto(f"{home}/runs/{run.id}")
    page.evaluate("window.isSameDocument = true")
    expect(node(page, "price")).to_have_class("node queued")
    node(page, "approval").click()
    payload = page.get_by_label("Payload")
    payload.fill("not JSON")

    client.post("/queues/resume", data={"queue": "order"})
    expect(node(page, "approval")).to_have_class("node waiting")
    expect(node(page, "wrap")).to_contain_text("condition_unmet")
    expect(payload).to_be_focused()
    page.get_by_role("button", name="Send signal").click()
    expect(page.locator("#notice")).to_contain_text("not JSON")
    expect(payload).to_have_value("not JSON")

    payload.fill(f"[{2**53 + 1}, {10**30}]")
    page.get_by_role("button", name="Send signal").click()
    expect(page.locator("#run-status")).to_have_text("completed")
    expect(page.locator("#whole-run")).to_contain_text(f"{2**53 + 1}, {10**30}")
    assert page.evaluate("window.isSameDocument")


def test_a_workflow_is_run_and_a_run_cancelled_and_retried(page, home):
    page.goto(f"{home}/workflows")
    page.get_by_role("button", name="Run now").click()
    expect(page.locator("#run-status")).to_have_text("completed")

    run = shop.stranded.delay()
    page.goto(f"{home}/runs/{run.id}")
    page.get_by_role("button", name="Cancel run").click()
    expect(node(page, "stranded")).to_have_class("node cancelled")
    page.get_by_role("button", name="Retry").click()
    expect(node(page, "stranded")).to_have_class("node queued")
    assert run.status() == "started"


def test_users_text_stays_text(page, home):
    run = shop.complain.apply_async([MARKUP], idempotency_key=MARKUP)
    run.wait(60)
    for path in (f"/runs/{run.id}", "/runs", "/", f"/runs?flow={MARKUP}", f"/runs?id={MARKUP}"):
        page.goto(home + path)
        expect(page.locator("main")).to_contain_text("<script>alert(1)</script>")
        assert page.locator("main img, main script").count() == 0


def test_a_large_payload_is_previewed(page, home):
    run = shop.echo.delay([f"{number**7:x}" for number in range(5000)])
    page.goto(f"{home}/runs/{run.id}")
    expect(page.locator("[data-include] pre")).to_have_count(3)


def test_another_site_cannot_use_the_session(page, home):
    run = shop.stranded.delay()
    form = f'<form method="post" action="{home}/runs/{run.id}/cancel"><button>Go</button></form>'
    # Another port of the same host gets the cookie sent along, so only the guard stands between.
    with served(Starlette(routes=[Mount("/", HTMLResponse(form))])) as other:
        page.goto(str(other.base_url))
        page.get_by_role("button").click()
        expect(page.locator("h1")).to_have_text("Forbidden")
    assert run.status() == "started"


def test_a_200_step_graph_is_found_in_and_fitted(page, home):
    page.goto(f"{home}/runs/{shop.long.start().id}")
    expect(page.locator(".node")).to_have_count(200)
    expect(node(page, "step_199")).not_to_be_in_viewport()
    page.locator(".timeline").get_by_text("step_199").click()
    expect(page.locator("#why")).to_have_text("Waits for step_187, step_192.")
    page.evaluate("scrollTo(0, 0)")
    expect(node(page, "step_199")).to_be_in_viewport()
    page.get_by_role("button", name="Fit").click()
    for step in ("step_0", "step_199"):
        expect(node(page, step)).to_be_in_viewport()


@pytest.mark.parametrize("width", [3000, 100_000])
def test_a_wide_map_makes_a_small_page(page, home, width):
    run = shop.wide.start(list(range(width)))
    page.goto(f"{home}/runs/{run.id}")
    expect(node(page, "each")).to_contain_text(f"0 of {width:,}")
    page.get_by_label("Item number").fill(str(width - 1))
    page.keyboard.press("Enter")
    expect(page.locator(".task h2")).to_have_text(f"Item {width - 1}")
    assert page.locator(".cells a").count() == 200
    assert page.locator("tbody tr").count() == 10


def test_every_page_fits_a_phone_and_the_list_of_runs_has_ids_and_errors(page, home, module_url):
    long_name = "a_name_that_is_far_too_long_for_a_narrow_column"
    run, failed = shop.batch.start(["bad", "x" * 500]), shop.complain.delay("out of stock")
    run.wait(60), failed.wait(60)
    with closing(App(module_url)) as other:
        limit = other.limit("tenants", concurrency=1, per="tenant")
        other.task(lambda tenant: None, name="call", limit=limit).delay(long_name)
    with celery.Celery(broker=pgflowq_url(module_url), set_as_current=False) as producer:
        producer.send_task(f"shop.{long_name}", ["x" * 500], queue="mail")

    page.set_viewport_size({"width": 360, "height": 700})
    lists = ("/celery?stage=waiting", "/queues", "/limits", "/workers", "/workflows", "/failures")
    for path in ("/", f"/runs/{run.id}?task=0", *lists, "/runs"):
        page.goto(home + path)
        assert path not in lists or page.locator("tbody tr").count(), path
        assert page.evaluate(TOO_WIDE) == [], path
    row = page.locator(f"#run-{failed.id}")
    expect(row.get_by_text(failed.id[-8:])).to_be_visible()
    expect(row.get_by_text("out of stock")).to_be_visible()
