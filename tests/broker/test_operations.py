"""What surrounds tasks: remote control, events, beat, `rpc://`, other pools and Flower."""

import json
import urllib.request
from contextlib import suppress

import pytest
from celery import chord, group

from pgflowq.db.cluster import free_port
from tests.support.waiting import eventually

PROMISING_CLIENT = """
from gevent import monkey
monkey.patch_all()
import gevent.event
from tests.support.celery_app import app

fulfilled = gevent.event.AsyncResult()
app.tasks["add"].delay(1, 2).then(fulfilled.set)
assert fulfilled.get(timeout=60).result == 3
"""


def test_status_and_inspect_from_the_command_line(running):
    name = running.worker.name
    assert f"{name}: OK" in running.run_celery("status", "--timeout", "60", "-d", name)
    stats = running.app.control.inspect([name], timeout=60).stats()[name]
    assert stats["broker"]["transport"] == "pgflowq"


def test_a_queue_is_added_and_cancelled_by_remote_control(running):
    control = running.app.control
    options = {"destination": [running.worker.name], "reply": True, "timeout": 60}
    result = running.echo.apply_async(["extra"], queue="extra")
    control.add_consumer("extra", **options)
    assert result.get(timeout=60) == "extra"
    control.cancel_consumer("extra", **options)
    unserved = running.echo.apply_async(["extra"], queue="extra")
    running.echo.delay("sent after it").get(timeout=60)
    assert unserved.state == "PENDING"


def test_purge_takes_delayed_tasks_too(new_site):
    site = new_site()
    site.echo.delay(1)
    site.echo.apply_async([1], countdown=3600, priority=5)
    assert [site.app.control.purge() for _ in range(2)] == [2, 0]


def test_events_reach_a_monitor(running):
    seen = []
    with running.app.connection() as connection:
        receiver = running.app.events.Receiver(connection, {"*": seen.append}, queue_ttl=60)
        receiver.queue(connection.default_channel).declare()
        task_id = running.add.delay(1, 2).id
        for _ in receiver.itercapture(timeout=60):
            if len(types := [event["type"] for event in seen if event.get("uuid") == task_id]) == 3:
                break
    assert types == ["task-received", "task-started", "task-succeeded"]


@pytest.mark.slow
def test_workers_mingle_and_gossip(new_site):
    site = new_site()
    first = site.start_worker("--mingle", "-l", "debug").wait_for_log("mingle: all alone")
    second = site.start_worker("--mingle").wait_for_log("mingle: sync with 1 nodes")
    first.wait_for_log(f"{second.name} joined the party")


def test_beat_sends_its_schedule(running):
    schedule = {"tick": {"task": "note", "args": ["tick"], "schedule": 0.1}}
    file = str(running.directory / "schedule")
    beat = running.start_celery("beat", "-s", file, beat_schedule=schedule)
    running.wait_for_starts("tick", 2)
    assert beat.stop() == 0


def test_rpc_as_the_backend(new_site, sql):
    site = new_site(result_backend="rpc://")
    site.start_worker()
    tables = sql("select count(*) from pg_class")
    polled = site.add.delay(1, 1)
    eventually(polled.ready)
    assert polled.result == 2
    assert group(site.add.s(n, n) for n in range(20))().get(timeout=60) == list(range(0, 40, 2))
    site.app.backend.result_consumer.stop()
    assert sql("select count(*) from pg_class") == tables


@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
@pytest.mark.slow
def test_pools(new_site, sql, pool):
    site = new_site(task_acks_late=True)
    worker = site.start_worker(pool=pool, concurrency=20)
    joined = chord([site.add.s(n, n) for n in range(50)], site.echo.s())()
    assert joined.get(timeout=60) == list(range(0, 100, 2))
    assert site.retry_once.delay().get(timeout=60) == 1
    assert eventually(site.app.control.inspect(limit=1).ping) == {worker.name: {"ok": "pong"}}
    assert worker.stop() == 0
    assert sql("select 1 from pgmq.q_celery") == []
    assert sql("select 1 from pgflowq.celery_queues where transient_id is not null") == []
    assert "Traceback" not in worker.log


def test_a_promise_is_kept_under_gevent_with_nobody_waiting(running):
    client = running.start_python("-c", PROMISING_CLIENT)
    assert client.popen.wait(90) == 0, client.log


@pytest.mark.slow
def test_flower_sees_workers_and_tasks(running):
    port = free_port()
    running.start_celery("flower", "--address=127.0.0.1", f"--port={port}", "--basic-auth=a:b")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", "Basic YTpi")]

    def ask(path):
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/api/{path}") as answer:
            return json.load(answer)
        return {}

    def sees_a_task():
        running.add.delay(1, 2).get(timeout=60)
        return any(task["result"] == "3" for task in ask("tasks").values())

    eventually(lambda: "stats" in ask("workers?refresh=1").get(running.worker.name, {}))
    eventually(sees_a_task)
