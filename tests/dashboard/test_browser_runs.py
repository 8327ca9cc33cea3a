"""The overview and the pages of runs, in a browser, when something has gone wrong."""

import pytest
from playwright.sync_api import expect

from pgflowq import RunStateError
from tests.dashboard import shop

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("worker")]

PHONE = {"width": 360, "height": 700}


@pytest.fixture
def url(module_url):
    return module_url


def node(page, step):
    return page.locator(f'[data-step="{step}"]')


def send_signal(page, payload):
    page.get_by_label("Payload").fill(payload)
    page.get_by_role("button", name="Send signal").click()


def ended(run):
    run.wait(60)
    return run


def child_of(run, step):
    return shop.app.get_run(run.tasks(step)[0].child_run_id)


def move_into_the_past(run, sql):
    """Make a run three days old, id and all, and return it under its new id."""
    ((old_id,),) = sql(
        "select (left(id::text, 14) || %s)::uuid "
        "from pgflowq_engine.first_run_id_at(now() - interval '3 days') id",
        run.id[14:],
    )
    for table in ("runs", "run_steps", "run_tasks"):
        sql(
            f"""update pgflowq.{table} set run_id = %s, started_at = started_at - interval '3 days',
            finished_at = finished_at - interval '3 days' where run_id = %s""",
            *(old_id, run.id),
        )
    return shop.app.get_run(old_id)


def test_a_misspelt_or_empty_signal_is_refused_and_a_number_keeps_its_digits(page, home):
    run = shop.refund.start()
    page.goto(f"{home}/runs/{run.id}")
    send_signal(page, '{"aproved": true}')
    expect(page.locator("#notice")).to_contain_text("payload.approved: Field required")
    send_signal(page, "")
    expect(page.locator("#notice")).to_contain_text("payload: Input should be an object")
    send_signal(page, '{"approved": true, "amount": 12345678901234567.89}')
    expect(page.locator("#step-decision .payload")).to_contain_text("12345678901234567.89")
    assert run.get(60) == {"repay": "12345678901234567.89"}


def test_a_retry_asks_again_for_a_signal_that_was_refused(page, home, sql):
    run = shop.refund.start()
    sql("select pgflowq.signal(%s, 'decision')", run.id)
    page.goto(f"{home}/runs/{ended(run).id}")
    expect(page.locator("#advice")).to_contain_text("signal decision was the cause")
    page.get_by_role("button", name="Retry").click()
    send_signal(page, '{"approved": true}')
    assert run.get(60) == {"repay": "0"}


def test_the_operator_asks_again_where_the_cause_is_not_known(page, home):
    run = shop.haggle.start()
    run.signal("offer", {"prize": 5})
    page.goto(f"{home}/runs/{ended(run).id}")
    page.get_by_role("button", name="Ask again").click()
    send_signal(page, '{"price": 5}')
    assert run.get(60) == {"read": 5}


def test_a_failed_subflow_leads_to_its_parent_which_is_retried_past_its_handler(page, home):
    run = ended(shop.outer.start(0))
    page.goto(f"{home}/runs/{child_of(run, 'fragile').id}")
    page.locator("#advice").get_by_role("link", name="outer").click()
    page.get_by_role("button", name="Retry anyway").click()
    expect(page.locator(".run-heading")).to_contain_text("Retried")


def test_a_skipped_subflow_says_which_retry_takes_it_up(page, home):
    child = child_of(ended(shop.lenient.start(0)), "fragile")
    page.goto(f"{home}/runs/{child.id}")
    expect(page.locator("#advice")).to_contain_text("with what it skipped")
    with pytest.raises(RunStateError, match="with skipped=True"):
        child.retry()


def test_a_parent_leads_to_the_signal_that_its_subflow_waits_for(page, home):
    run = shop.season.start([1])
    page.goto(f"{home}/runs/{run.id}")
    expect(node(page, "returns")).to_contain_text("waits for a signal")
    page.locator("#why").get_by_role("link", name="decision in refund").click()
    send_signal(page, '{"approved": true}')
    assert run.wait(60) == "completed"


def test_an_old_run_that_fails_again_is_in_the_overview_and_keeps_its_place(page, home, sql):
    run = move_into_the_past(ended(shop.stocktake.start(["bad"])), sql)
    newer = ended(shop.complain.delay("in between"))
    run.retry()
    ended(run)

    page.goto(home + "/")
    latest = page.locator("[id^=failed-]")
    expect(latest.first).to_have_id(f"failed-{run.id}")
    expect(latest.nth(1)).to_have_id(f"failed-{newer.id}")
    page.locator(".figure", has_text="1 started earlier").click()
    oldest = page.locator("tbody tr").last
    expect(oldest).to_have_id(f"run-{run.id}")
    expect(oldest).to_contain_text("3 d ago")
    expect(oldest).to_contain_text("retried")

    oldest.get_by_role("link", name="stocktake").click()
    expect(page.locator("#whole-run")).to_contain_text("The 3 d for which the run stood still")
    bars = page.locator(".timeline rect:not(.work)")
    expect(bars).to_have_count(3)
    kept, earlier, again = (float(bar.get_attribute("x")[:-1]) for bar in bars.all())
    assert 0 <= kept < earlier < again < 100


def test_a_map_says_which_item_failed_the_run(page, home):
    run = ended(shop.stocktake.start([*range(23), "bad"]))
    page.goto(f"{home}/runs/{run.id}")
    expect(page.locator("#failure")).to_contain_text("Step count failed at item 23.")
    expect(page.locator(".task h2")).to_have_text("Item 23")
    page.get_by_role("link", name="First").click()
    expect(page.locator("#item-0")).to_be_visible()


def test_a_completed_run_shows_the_items_that_it_went_on_without(page, home):
    run = ended(shop.batch.start([*range(12), "bad", 13, "bad"]))
    page.goto(f"{home}/runs")
    expect(page.locator(f"#run-{run.id}")).to_contain_text("items failed")
    page.goto(f"{home}/runs/{run.id}")
    expect(node(page, "handle")).to_contain_text("2 of 15 failed")
    page.locator("#left-out-handle").get_by_role("link", name="2 failed").click()
    expect(page.locator("#items tbody a")).to_have_text(["12", "14"])


def test_the_short_id_that_a_page_prints_leads_to_its_run(page, home):
    run = shop.stranded.delay()
    page.goto(f"{home}/runs")
    printed = page.locator(f"#run-{run.id} a.mono").inner_text()
    for typed in (printed, printed[1:].upper()):
        page.goto(f"{home}/runs")
        page.get_by_label("Run id").fill(typed)
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{home}/runs/{run.id}")
    page.goto(f"{home}/runs?id=00000000")
    expect(page.locator("main")).to_contain_text("No run has an id that ends in 00000000")


def test_runs_whose_ids_end_alike_are_listed(page, home, sql):
    run = ended(shop.echo.delay(1))
    twin = ended(shop.echo.delay(2))
    twin_id = twin.id[:-8] + run.id[-8:]
    sql("update pgflowq.runs set run_id = %s where run_id = %s", twin_id, twin.id)
    page.goto(f"{home}/runs?id={run.id[-8:]}")
    expect(page.locator("tbody tr")).to_have_count(2)


def test_one_item_is_answered_and_then_all_the_others(page, home):
    run = shop.survey.start(["ann", "bob", "cy"])
    page.goto(f"{home}/runs/{run.id}?task=1")
    expect(page.locator("#items")).to_contain_text("3 waiting")
    page.get_by_label("Payload").fill('"no"')
    page.get_by_role("button", name="Send to item 1").click()
    expect(page.locator("#items")).to_contain_text("1 completed")
    page.locator("#item-0 a").click()
    page.get_by_label("Payload").fill('"yes"')
    page.get_by_role("button", name="Send to all").click()
    assert run.get(60) == {"ask": ["yes", "no", "yes"]}
    assert "everything in the run that waits" in page.questions[0]


def test_a_large_output_is_fetched_again_after_a_retry(page, home, tmp_path):
    extra = tmp_path / "extra"
    run = ended(shop.report.start(str(extra)))
    page.goto(f"{home}/runs/{run.id}?step=render")
    output = page.locator("#whole-run [data-include]")
    expect(output).to_contain_text("left out")
    extra.write_text("found at last")
    page.context.set_offline(True)  # The page must not see the run at work, with no output.
    run.retry(skipped=True)
    run.wait(60)
    page.context.set_offline(False)
    expect(output).to_contain_text("found at last")


def test_a_traceback_wraps_on_a_phone(page, home):
    run = ended(shop.stocktake.start(["bad"]))
    page.set_viewport_size(PHONE)
    page.goto(f"{home}/runs/{run.id}")
    traceback = page.locator(".traceback")
    expect(traceback).to_contain_text("the shelf is missing")
    assert traceback.evaluate("text => text.scrollWidth <= text.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
