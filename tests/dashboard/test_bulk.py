"""Failures by their errors, actions on all that a filter matches, and the overview's counts."""

import html
import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from pgflowq import App
from pgflowq.dashboard import create_app
from pgflowq.dashboard.pages import bulk
from tests.dashboard.serving import served, words
from tests.schema.engine.driver import Driver, report, spec
from tests.schema.engine.test_run_index import catch_up, start_at


@pytest.fixture
def app(url):
    app = App(url)
    yield app
    app.close()


@pytest.fixture
def client(url):
    with served(create_app(url, behind_login=True)) as client:
        yield client


@pytest.fixture
def fail(app, sql):
    """Makes a failed run for each error."""
    send, engine = app.task(lambda: None, name="send", queue="q"), Driver(sql)

    def fail(errors, **labels):
        send.delay_many([()] * len(errors), labels=labels)
        claims = zip(engine.claim(len(errors)), errors, strict=True)
        engine.settle(*(report(claim, "fatal") | {"error": error} for claim, error in claims))

    return fail


def test_an_outage_is_one_row_which_leads_to_its_runs(client, fail):
    outage = [
        "S3Error: order 17 of ann@example.com failed after 1.5 s",
        "S3Error: order 0198f2c4-7a1b-7000-8000-00000000abcd of b@c.org failed after 2 s\r\nmore",
        "S3Error: order ord_9x of bob@example.com failed after 30 s",
    ]
    fail([*outage, "KeyError: '<b>100%'"], city="New York")
    page = client.get("/failures")
    assert re.search("S3Error: order … of … failed after … s Such as .* 3 send", words(page))
    assert "KeyError: '<b>…%' Such as KeyError: '<b>100%' 1 send" in words(page)
    link = html.unescape(re.search(r'href="(/runs\?[^"]*S3Error[^"]*)"', page.text)[1])
    assert client.get(link).text.count('id="run-') == 3
    found = client.get("/runs", params={"labels": 'city="New York"', "error": "100%"})
    assert found.text.count('id="run-') == 1
    assert "name=value" in words(client.get("/runs", params={"labels": "city"}))


@pytest.mark.slow
def test_a_group_is_retried_over_several_requests(app, client, fail, new_page, monkeypatch):
    monkeypatch.setattr(bulk, "SECONDS_PER_REQUEST", 0)
    fail([f"Timeout: order {number}" for number in range(40)] + ["KeyError: 'a'"])
    page = new_page()
    page.goto(f"{client.base_url}/failures")
    page.get_by_role("link", name="Retry…").first.click()
    expect(page.locator("#matches")).to_have_text("The filter matches 40 runs: 40 failed.")
    fail(["Timeout: order 40"])  # It was not in the count.
    page.get_by_role("button", name="Retry 40 runs").click()
    expect(page.locator("main")).to_contain_text("Done Retried 40 runs.")
    assert app.count_runs(status="failed") == 2


def test_an_action_needs_a_filter(app, client, fail):
    fail(["boom"])
    for fields in {}, {"labels": " "}, {"flow": "send", "so_far": "[1"}:
        assert client.post("/bulk/retry/next", data=fields).status_code == 400
    assert app.count_runs(status="failed") == 1


def test_a_run_offers_what_it_skipped_and_says_why_it_expired(app, client, sql):
    flow, engine = app.flow("lenient", queue="q"), Driver(sql)
    flow.step(name="optional", when_exhausted="skip")(lambda: None)
    run = flow.start()
    engine.settle(report(engine.claim()[0], "fatal"))
    assert "Retry what was skipped Use the deployed options" in words(client.get(f"/runs/{run.id}"))
    client.post(f"/runs/{run.id}/retry", data={"skipped": "true", "latest": "true"})
    assert run.status() == "started"

    late = flow.start(expires=datetime(2020, 1, 1, tzinfo=UTC))
    sql("select pgflowq.expire_runs()")
    assert "The run was cancelled: it expired at 2020" in words(client.get(f"/runs/{late.id}"))


def test_the_overview_counts_each_stored_run_once(client, sql):
    version = Driver(sql).register({"name": "one", "steps": [spec("a")]})

    def assert_shows(count):
        catch_up(sql)
        while sql("select pgflowq.advance_run_index()")[0][0]:
            pass
        for span in "1h", "7d":
            page = words(client.get("/", params={"span": span}))
            assert f"Runs {count} in the last" in page and f"Failed one {count} " in page

    old = start_at(sql, version, 600, count=3)
    start_at(sql, version, 0)
    assert_shows(4)
    assert sql("select minutes, runs from pgflowq.run_counts order by 1") == [(1, 3), (30, 3)]
    start_at(sql, version, 900, count=2)  # From a client whose clock is behind.
    assert_shows(6)
    sql("select pgflowq.cancel_run(%s)", old)
    sql("select pgflowq.prune_runs(now() + interval '1s', null)")
    assert_shows(5)
