"""An unchanged Celery app, on a worker that was given two URLs and an empty database."""

import math
import time

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError, TimeoutError
from celery.result import GroupResult


@pytest.fixture(params=["running", "ours"], ids=["celery worker", "pgflowq worker"])
def site(request):
    return request.getfixturevalue(request.param)


def test_a_task_returns_its_result(site):
    assert site.add.delay(1, 2).get(timeout=60) == 3


def test_a_failure_is_raised_with_its_traceback(site):
    result = site.fail.delay("no")
    with pytest.raises(ValueError, match="no"):
        result.get(timeout=60)
    assert "in fail" in result.traceback


def test_a_task_retries(site):
    assert site.retry_once.delay().get(timeout=60) == 1


def test_a_task_sees_which_message_it_came_in(site):
    site.note.delay("named").get(timeout=60)
    (start,) = site.starts("named")
    assert (start["queue_name"], start["redelivered"]) == ("celery", False)
    assert start["message_id"] > 0


def test_results_are_extended(site):
    result = site.add.delay(1, y=2)
    result.get(timeout=60)
    assert (result.name, result.args, result.kwargs) == ("add", [1], {"y": 2})
    assert (result.worker, result.queue) == (site.worker.name, "celery")


def test_a_wait_sees_progress(site):
    seen = []

    def on_message(meta):
        seen.append((meta["status"], meta["result"]))
        site.open_gate("progress")

    site.report_progress.delay("progress").get(timeout=60, on_message=on_message)
    assert seen == [("PROGRESS", {"done": 1}), ("SUCCESS", site.worker.name)]


def test_a_wait_times_out(site):
    with pytest.raises(TimeoutError):
        site.app.AsyncResult("never sent").get(timeout=0.05)


def test_canvas(site):
    add, collect = site.add, site.collect
    assert chain(add.s(1, 1), add.s(2), add.s(3))().get(timeout=60) == 7
    assert group(add.s(n, n) for n in range(30))().get(timeout=60) == list(range(0, 60, 2))
    joined = chord([add.s(n, n) for n in range(30)], collect.s("canvas"))()
    assert joined.get(timeout=60) == list(range(0, 60, 2))
    assert len(site.starts("canvas")) == 1


def test_a_chord_keeps_the_nesting_of_its_header(site):
    add = site.add
    header = [add.s(1, 1), chain(add.s(1, 2), group(add.s(1), add.s(2)))]
    assert chord(header, site.echo.s())().get(timeout=60) == [2, [4, 5]]


def test_a_failed_member_fails_its_chord(site):
    joined = chord([site.add.s(1, 1), site.fail.s("no")], site.collect.s("unreached"))()
    with pytest.raises(ChordError, match="raised ValueError"):
        raise joined.get(timeout=60, propagate=False)
    assert site.starts("unreached") == []


def test_an_expired_member_is_revoked_and_its_chord_ends(site):
    expired = site.add.s(1, 1).set(expires=0.001, countdown=0.1)
    joined = chord([expired], site.echo.s())()
    assert isinstance(joined.get(timeout=60, propagate=False), ChordError)
    with pytest.raises(TaskRevokedError, match="expired"):
        joined.parent.get(timeout=60)


def test_a_group_is_saved_restored_and_forgotten(site):
    result = group(site.add.s(1, 1), site.add.s(2, 2))()
    result.save()
    assert GroupResult.restore(result.id, app=site.app).get(timeout=60) == [2, 4]
    result.delete()
    result.forget()
    assert GroupResult.restore(result.id, app=site.app) is None
    assert site.app.AsyncResult(result[0].id).state == "PENDING"


def test_a_short_countdown_is_not_early(site):
    sent_at = time.time()
    site.note.apply_async(["short"], countdown=0.3).get(timeout=60)
    assert site.starts("short")[0]["at"] >= sent_at + 0.3


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("text", ["a\0b", "\ud800", "\\u0000", "größe 🎉", "'; --"], ids=ascii)
def test_awkward_text_round_trips(site, serializer, text):
    options = {"serializer": serializer, "headers": {"note": text}}
    assert site.echo.apply_async([{text: text}], **options).get(timeout=60) == {text: text}
    error = site.fail.apply_async([text], **options).get(timeout=60, propagate=False)
    assert error.args == (text,)


def test_awkward_numbers_round_trip(site):
    sent = site.echo.apply_async([[math.nan, math.inf, 10**30]], headers={"n": math.nan})
    nan, *others = sent.get(timeout=60)
    assert math.isnan(nan)
    assert others == [math.inf, 10**30]
