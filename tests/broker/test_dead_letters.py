"""Messages that cannot be read, or that kill their worker, are kept and do not stop the rest."""

import base64
import json

import pytest

from tests.support.celery_site import OURS
from tests.support.waiting import eventually

SET_ASIDE = "select message_id, reason from pgflowq.set_aside order by 1"


def envelope(body, content_type="application/json", **headers):
    encoded = base64.b64encode(body.encode()).decode()
    return {
        "body": encoded,
        "content-type": content_type,
        "content-encoding": "utf-8",
        "headers": headers,
        "properties": {"body_encoding": "base64"},
    }


def test_unreadable_messages_become_dead_letters_with_their_reason(new_site, sql):
    task = {"task": "echo", "id": "1"}
    cases = [
        ({}, '"body" is missing'),
        ([], "not a JSON object"),
        (None, "not a JSON object"),
        (envelope("") | {"body": "!!! no base64"}, "not base64"),
        (envelope("") | {"headers": []}, '"headers" is missing or not an object'),
        (envelope("", when={"__type__": "datetime", "__value__": 1}), "JSON cannot be read"),
        (envelope("{", **task), "cannot be decoded"),
        (envelope("[]", compression="application/x-gzip", **task), "cannot be decoded"),
        (envelope("[]", "application/x-python-serialize", **task), "untrusted content"),
        (envelope("[]"), "names no task"),
        (envelope("[1]", **task), "no valid task message"),
        (envelope("[[1], {}, {}]", task="echo"), "KeyError('id')"),
        (envelope("[[1], {}, {}]", eta="soon", **task), "invalid ETA"),
        (envelope("[[1], {}, {}]", task="gone", id="2"), "no task named 'gone'"),
    ]
    sql("select pgflowq.ensure_queue('celery', 'celery')")
    for message, _ in cases:
        sql("select pgmq.send('celery', %s::jsonb)", json.dumps(message))
    sql("select pgmq.send('celery', null::jsonb)")
    good = envelope('[["from SQL"], {}, {}]', task="echo", id="good")
    sql("select pgmq.send('celery', %s::jsonb)", json.dumps(good))

    site = new_site()
    worker = site.start_worker()
    assert site.app.AsyncResult("good").get(timeout=60) == "from SQL"
    eventually(lambda: sql("select 1 from pgmq.q_celery") == [])
    expected = [reason for _, reason in cases] + ["not a JSON object"]
    for (_, reason), words in zip(sql(SET_ASIDE), expected, strict=True):
        assert words in reason
    kept = sql("select body from pgflowq.set_aside order by message_id")
    assert kept == [(message,) for message, _ in cases] + [(None,)]
    assert worker.popen.poll() is None


@pytest.mark.parametrize(
    "pool",
    ["gevent", *(pytest.param(pool, marks=pytest.mark.slow) for pool in ("threads", "solo", OURS))],
)
def test_every_pool_makes_an_unknown_task_a_dead_letter(new_site, sql, pool):
    site = new_site()
    site.app.send_task("gone")
    site.start_worker(pool=pool)
    assert eventually(lambda: sql(SET_ASIDE)) == [(1, "The worker has no task named 'gone'.")]


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", OURS])
def test_a_task_that_keeps_killing_its_child_becomes_a_dead_letter(new_site, sql, pool):
    site = new_site(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        broker_transport_options={"max_lost_leases": 3},
    )
    site.kill_own_process.delay("deadly")
    healthy = site.echo.delay("healthy")
    site.start_worker(pool=pool)
    assert eventually(lambda: sql(SET_ASIDE)) == [(1, "Its worker was lost 3 times.")]
    assert len(site.starts("deadly")) == 3
    assert healthy.get(timeout=60) == "healthy"


@pytest.mark.slow
def test_a_task_that_keeps_killing_the_whole_worker_spares_its_neighbours(new_site, sql):
    site = new_site(lease=1, task_acks_late=True)
    site.kill_own_process.delay("deadly")
    neighbours = [site.echo.delay(number) for number in range(3)]
    for _ in range(5):
        assert site.start_worker(pool="solo", wait=False).popen.wait(60) < 0
    site.start_worker(pool="solo")
    assert [neighbour.get(timeout=60) for neighbour in neighbours] == [0, 1, 2]
    assert eventually(lambda: sql(SET_ASIDE)) == [(1, "Its worker was lost 5 times.")]


def test_a_consumer_holds_one_suspect_at_a_time(connect, sql):
    jobs = connect(polling_interval=0.05).SimpleQueue("jobs")
    for name in ("suspect 1", "suspect 2", "fresh"):
        jobs.put(name)
    sql("""update pgmq.q_jobs set headers = '{"leased": true, "lost": 1}' where msg_id < 3""")
    held = {message.payload: message for message in (jobs.get(timeout=60), jobs.get(timeout=60))}
    assert held.keys() == {"suspect 1", "fresh"}
    with pytest.raises(jobs.Empty):
        jobs.get(timeout=0.1)
    held["suspect 1"].ack()
    assert jobs.get(timeout=60).payload == "suspect 2"
