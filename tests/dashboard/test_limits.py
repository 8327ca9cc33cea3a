"""The page of limits, and what a run's page says of labels, keys and batches."""

import html
import re
from contextlib import closing

import pytest

from pgflowq import App
from pgflowq.dashboard import create_app
from tests.dashboard.serving import served, words

ODD_KEYS = ['"><script>alert(1)</script>', "two\nlines", ""]


@pytest.fixture(scope="module")
def app(module_url):
    with closing(App(module_url)) as app:
        yield app


@pytest.fixture(scope="module")
def call(app):
    limit = app.limit("tenants", concurrency=1, per="tenant")
    return app.task(lambda tenant: None, name="call", limit=limit, labels=["tenant"])


def buttons(page, path):
    """The fields of each form that posts to a path."""
    return [
        {
            name: html.unescape(value)
            for name, value in re.findall(r'name="(\w+)" value="(.*?)"', form)
        }
        for form in re.findall(f'action="{path}".*?</form>', page.text, re.DOTALL)
    ]


def test_each_key_is_paused_and_resumed_alone_whatever_its_text(client, call):
    runs = [call.delay(key) for key in sorted(ODD_KEYS)]
    page = client.get("/limits")
    assert "tenants open Pause Concurrency 1 For each tenant In use 0 Waiting 3" in words(page)
    assert "<script>alert" not in page.text
    _, *of_keys = buttons(page, "/limits/pause")
    for run, fields in zip(runs, of_keys, strict=True):
        page = client.post("/limits/pause", data=fields)
        assert 'of limit "tenants" is paused.' in words(page)
        assert [each for each in runs if "paused" in each.why_waiting()] == [run]
        assert fields in buttons(page, "/limits/resume")
        client.post("/limits/resume", data=fields).raise_for_status()
    assert not any("paused" in run.why_waiting() for run in runs)
    for run in runs:
        run.cancel()


def test_a_run_shows_its_labels_and_the_limit_that_it_waits_for(client, call):
    run = call.delay("<b>")
    paused = client.post("/limits/pause", data={"limit": "tenants"})
    assert "tenants paused until it is resumed" in words(paused)
    shown = words(client.get(f"/runs/{run.id}"))
    assert "Labels tenant=<b>" in shown
    assert 'the limit "tenants" for the key "<b>", which is paused until it is resumed' in shown
    client.post("/limits/resume", data={"limit": "tenants"}).raise_for_status()
    assert 'id="held-back"' not in client.get(f"/runs/{run.id}").text
    run.cancel()


def test_a_mistaken_pause_is_refused(client, call):
    call.delay("a").cancel()
    for fields in ({"limit": "nobody"}, {"key": "a"}, {"key": "null"}, {"key": r'"\u0000"'}):
        assert client.post("/limits/pause", data={"limit": "tenants"} | fields).status_code == 400


def test_read_only_shows_limits_without_buttons(module_url, call):
    run = call.delay("acme")
    with served(create_app(module_url, behind_login=True, read_only=True)) as client:
        page = client.get("/limits")
    assert "acme open 0 1" in words(page)
    assert 'method="post"' not in page.text
    run.cancel()


def test_a_pending_run_links_to_the_run_ahead(client, app):
    post = app.task(lambda account: None, name="post", ordered_by="account")
    first, second = post.delay_many([(7,), (7,)])
    page = client.get(f"/runs/{second.id}")
    assert f'behind run <a href="/runs/{first.id}">' in page.text
    assert "Waits for the run to begin." in words(page)


def test_a_batched_map_counts_batches_and_lists_its_limits(client, app):
    for name in ("gpu", "model"):
        app.limit(name, concurrency=100)
    flow = app.flow("embed")
    flow.map(name="vectors", batch=10, limit={"gpu": 1, "model": "tokens"})(lambda items: items)
    shown = words(client.get(f"/runs/{flow.start([{'tokens': 1}] * 25).id}"))
    assert "Limits gpu, model (cost: tokens) Batch size 10 3 batches" in shown
    assert "0 of 3 batches" in shown
