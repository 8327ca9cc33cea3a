"""What the pages say of real runs, and what their buttons do."""

import html
import json
import re
from datetime import UTC, datetime, timedelta, timezone

import psycopg
import pytest

from pgflowq.dashboard.pages import runs as runs_page
from tests.dashboard import shop
from tests.dashboard.serving import words
from tests.support.apps import workflow_named
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("worker")

BIG_NUMBERS = [2**53 + 1, 10**30]


@pytest.fixture
def waiting_order():
    run = shop.order.start({"gift": False})
    eventually(lambda: run.steps()["approval"].status == "started")
    return run


def ended(run):
    run.wait(60)
    return run


def listed(client, **filters):
    return re.findall(r'id="run-([^"]+)"', client.get("/runs", params=filters).text)


def test_a_failed_run_opens_on_its_traceback(client):
    run = ended(shop.fragile.start(0))
    page = words(client.get(f"/runs/{run.id}"))
    assert "Step divide failed. ZeroDivisionError: division by zero" in page
    assert re.search(r'Traceback [^"]+ "[^"]+shop.py", line \d+, in divide return 1 / by', page)


def test_a_traceback_has_no_frame_of_the_workers_before_the_users(module_url):
    (task,) = ended(shop.fail_with_a_cause.delay()).tasks("fail_with_a_cause")
    assert re.findall(r'last\):\n +File "([^"]+)"', task.traceback) == [shop.__file__] * 2

    refused = shop.refund.start()
    with psycopg.connect(module_url) as connection:  # Python would refuse this payload at once.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection.execute("select pgflowq.signal(%s, 'decision', '7')", [refused.id])
    assert ended(refused).steps()["repay"].traceback.startswith("pgflowq.errors.PayloadError")


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("price", "Attempt 1 ConnectionError: the price list is away"),
        ("price", "Attempts 2 of 2"),
        ("wrap", "its condition was not met. All that follows it is skipped too."),
        ("wrap", 'Only if {"run": {"gift": true}}'),
        ("add_card", "Skipped along with wrap."),
        ("approval", "Waits for a signal."),
        ("ship", "Waits for approval."),
    ],
)
def test_a_step_says_why_it_stands_as_it_does(client, waiting_order, step, expected):
    assert expected in words(client.get(f"/runs/{waiting_order.id}", params={"step": step}))


def test_a_stuck_step_says_what_holds_it(client):
    assert "No serving worker can run it" in words(client.get(f"/runs/{shop.stranded.delay().id}"))
    later = shop.echo.apply_async([1], countdown=5400)
    assert "Due in 1 h 29 min." in words(client.get(f"/runs/{later.id}"))
    client.post("/queues/pause", data={"queue": "default"})
    try:
        assert "Its queue default is paused." in words(client.get(f"/runs/{later.id}"))
    finally:
        client.post("/queues/resume", data={"queue": "default"})


def test_a_subflow_and_its_parent_lead_to_each_other(client):
    parent = ended(shop.outer.start(0))
    child = parent.tasks("fragile")[0].child_run_id
    assert f'href="/runs/{child}"' in client.get(f"/runs/{parent.id}").text
    page = client.get(f"/runs/{child}").text
    assert f'href="/runs/{parent.id}?step=fragile' in page
    assert "/retry" not in page


@pytest.mark.parametrize(
    ("flow", "warning", "status"),
    [
        (shop.returns, "Its parent, returns, will fail.", "failed"),
        (shop.forgiving, "its step refund, and go on without it.", "completed"),
    ],
)
def test_cancelling_a_subflow_says_what_becomes_of_its_parent(client, flow, warning, status):
    parent = flow.start()
    child = parent.tasks("refund")[0].child_run_id
    assert warning in client.get(f"/runs/{child}").text
    client.post(f"/runs/{child}/cancel")
    assert parent.status() == status


def test_a_completed_item_does_not_show_anothers_traceback(client):
    run = ended(shop.stocktake.start(["good", "bad"]))
    good, bad = (words(client.get(f"/runs/{run.id}", params={"task": task})) for task in (0, 1))
    assert "Item 0 completed" in good and "Traceback" not in good
    assert bad.count("Traceback") == 1


def test_an_item_does_not_inherit_the_errors_of_the_one_that_had_its_number(client, tmp_path):
    redone, asked_again = ended(shop.proofread.start(str(tmp_path / "text"))), shop.inverses.start()
    (tmp_path / "text").write_text("2")
    redone.retry(skipped=True)
    asked_again.signal("numbers", [0])
    ended(asked_again).retry(ask_again=True)
    asked_again.signal("numbers", [2])
    for run in ended(redone), ended(asked_again):
        page = words(client.get(f"/runs/{run.id}", params={"step": "invert", "task": 0}))
        assert "Item 0 completed" in page and "ZeroDivisionError" not in page


def test_a_map_is_counted_filtered_and_opened_by_item(client):
    run = shop.batch.start(["later", *range(399), "bad", *range(20)])
    eventually(lambda: run.progress().steps["handle"].done == 420)
    assert "421 items 419 completed 1 retrying 1 failed" in words(client.get(f"/runs/{run.id}"))
    for only, expected in (("retrying", ["0"]), ("failed", ["400"])):
        page = client.get(f"/runs/{run.id}", params={"only": only})
        assert re.findall(r'task=(\d+)" data-in-place', page.text) == expected
    item = words(client.get(f"/runs/{run.id}", params={"task": 400}))
    assert 'raise Fail("a bad item")' in item


def test_big_numbers_stay_exact(client, waiting_order):
    run = ended(shop.batch.start(BIG_NUMBERS))
    exact = json.dumps(BIG_NUMBERS)
    page = words(client.get(f"/runs/{run.id}", params={"task": 1}))
    assert f"input Download {exact}" in page
    assert f"Output Download {exact}" in page
    assert f"item's output Download {10**30}" in page
    assert client.get(f"/runs/{run.id}/download?side=output").json() == {"handle": BIG_NUMBERS}

    client.post(f"/runs/{waiting_order.id}/signal", data={"step": "approval", "payload": exact})
    assert waiting_order.get(60) == {"ship": BIG_NUMBERS}


def test_a_large_payload_is_previewed_apart_and_downloaded_whole(client):
    value = [f"{number**7:x}" for number in range(20_000)]
    run = ended(shop.echo.delay(value))
    page = client.get(f"/runs/{run.id}").text
    assert len(page) < 20_000
    previews = re.findall(r'data-include="([^"]+)"', page)
    assert len(previews) == 3
    for link in map(html.unescape, previews):
        preview = client.get(link)
        assert value[9] in preview.text
        assert len(preview.text) < 40_000
        assert json.dumps(value) in client.get(link.replace("preview", "download")).text


def test_cancel_and_retry(client):
    run = shop.stranded.delay()
    assert "The run is cancelled." in words(client.post(f"/runs/{run.id}/cancel"))
    assert "had already ended" in words(client.post(f"/runs/{run.id}/cancel"))
    assert run.status() == "cancelled"
    client.post(f"/runs/{run.id}/retry")
    assert run.status() == "started"
    assert client.post(f"/runs/{run.id}/retry").status_code == 409


def test_a_retry_past_a_failure_handler_must_be_forced(client):
    run = ended(shop.fragile.start(0))
    eventually(lambda: run.steps()["clean_up"].status == "completed")
    assert "Retry anyway" in words(client.get(f"/runs/{run.id}"))
    assert client.post(f"/runs/{run.id}/retry").status_code == 409
    assert client.post(f"/runs/{run.id}/retry", data={"force": "true"}).status_code == 200


@pytest.mark.parametrize("payload", ["yes", "NaN", '"\\u0000"', "[" * 100_000])
def test_a_bad_signal_is_explained_and_sends_nothing(client, waiting_order, payload):
    fields = {"step": "approval", "payload": payload}
    response = client.post(f"/runs/{waiting_order.id}/signal", data=fields)
    assert response.status_code == 400
    assert "payload" in response.text
    assert waiting_order.steps()["approval"].status == "started"


def test_runs_are_filtered_and_paged(app, client, monkeypatch):
    before = ended(shop.complain.delay("early"))
    between = datetime.now(timezone(timedelta(hours=5))).isoformat()
    newest_first = [ended(shop.complain.delay(words)).id for words in "abc"][::-1]
    scheduled = ended(workflow_named(app, "new_year").run_now())

    assert listed(client, flow="complain", since=between, status="") == newest_first
    assert listed(client, status="failed", until=between)[0] == before.id
    assert listed(client, status="completed", since=between) == [scheduled.id]
    assert listed(client, workflow="new_year") == [scheduled.id]
    assert listed(client, since=f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M}") == []

    monkeypatch.setattr(runs_page, "_PAGE_SIZE", 2)
    first = client.get("/runs", params={"flow": "complain", "since": between}).text
    older = client.get(html.unescape(re.search(r'href="([^"]+)">Older', first)[1])).text
    assert re.findall(r'id="run-([^"]+)"', first + older) == newest_first
    assert ">Older<" not in older


def test_a_pasted_id_leads_to_its_run(client):
    run = shop.stranded.delay()
    assert client.get("/runs", params={"id": f" {run.id.upper()} "}).url.path == f"/runs/{run.id}"


@pytest.mark.parametrize(
    ("path", "status", "expected"),
    [
        ("/runs/12", 404, "Run ids are UUIDs"),
        (f"/runs/{'0' * 32}", 404, "No run has the id"),
        ("/runs/RUN?step=strandd", 404, 'Did you mean "stranded"?'),
        ("/runs/RUN?task=99999999999", 400, '"task"'),
        ("/runs/RUN/download?side=output", 404, "no such input or output"),
        ("/runs?status=done", 400, "'completed'"),
        ("/runs?since=yesterday", 400, '"since"'),
        ("/runs?since=0001-01-01T00:00%2B05:00", 400, '"since"'),
        ("/runs?since=0001-01-01&until=9999-12-31&flow=none", 200, "No run matches"),
        ("/runs?flow=%00", 400, "NUL"),
        ("/?span=1y", 400, "'24h'"),
        ("/queues/dead-letters?queue=defualt", 400, 'Did you mean "default"?'),
        ("/workflows/firings?workflow=new", 400, "new_year"),
    ],
)
def test_an_odd_address_is_explained(client, path, status, expected):
    response = client.get(path.replace("RUN", shop.stranded.delay().id))
    assert response.status_code == status
    assert expected in words(response)
