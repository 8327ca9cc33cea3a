"""Queues that come and go: they cost no DDL, last while they are used and leave nothing."""

import signal

import pytest
from kombu import Exchange, Queue

from tests.support.waiting import eventually

CLIENT = """
import sys
from tests.support.celery_app import app

for _ in range(int(sys.argv[1])):
    assert app.control.inspect(limit=1, timeout=60).ping()
if sys.argv[2] == "hang":
    app.control.inspect(timeout=60, callback=lambda reply: print("replied")).ping()
"""


def footprint(sql):
    """Every relation's name, and the rows of the tables that transient queues use."""
    counts = """
        select (select count(*) from pgflowq.celery_queues),
            (select count(*) from pgflowq.celery_bindings),
            (select sum(queue_length) from pgmq.metrics_all())
    """
    return sql("select relname from pg_class order by 1"), sql(counts)


@pytest.mark.slow
def test_inspect_calls_leave_nothing_behind_even_if_their_clients_are_killed(new_site, sql):
    site = new_site(control_queue_expires=2)
    site.start_worker("--without-gossip", pool="solo")
    before = footprint(sql)
    finishing = site.start_python("-c", CLIENT, "100", "end")
    killed = [site.start_python("-c", CLIENT, "49", "hang") for _ in range(2)]
    for client in killed:
        client.wait_for_log("replied").signal_all(signal.SIGKILL)
    assert footprint(sql) != before
    assert finishing.popen.wait(120) == 0
    eventually(lambda: footprint(sql) == before)


def test_an_exclusive_queue_ends_with_its_connection(connect, sql):
    connection = connect()
    connection.SimpleQueue("scratch", queue_opts={"exclusive": True}).put("unread")
    connection.close()
    sql("select pgflowq.celery_sweep(10)")
    assert footprint(sql)[1] == [(0, 0, 0)]


def test_a_shared_queue_lasts_until_its_last_consumer_leaves(connect, sql):
    first, second = connect(), connect()
    for connection in (first, second):
        connection.Consumer([Queue("shared", auto_delete=True)]).consume()
    first.close()
    assert sql("select queue_name from pgflowq.celery_queues") == [("shared",)]
    second.close()
    assert sql("select queue_name from pgflowq.celery_queues") == []


def test_a_queue_that_expired_under_its_consumer_comes_back_with_its_bindings(connect, sql):
    connection = connect()
    news = connection.SimpleQueue(Queue("news", Exchange("all", "fanout"), expires=0.3))
    with pytest.raises(news.Empty):
        news.get(timeout=0.01)
    sql("delete from pgflowq.celery_queues")
    eventually(lambda: sql("select 1 from pgflowq.celery_bindings"))
    news.put("back")
    assert news.get(timeout=60).payload == "back"


def test_the_lease_of_a_transient_message_runs_out_like_any_other(connect, sql):
    first, second = (
        connect(polling_interval=0.05).SimpleQueue(Queue("brief", routing_key="brief", expires=60))
        for _ in range(2)
    )
    first.put("work")
    first.get_nowait()
    ((table,),) = sql("select pgflowq_engine.queue_table('pgflowq.transient')")
    sql(f"update {table} set vt = now()")
    assert second.get(timeout=60).delivery_info["redelivered"]


def test_a_reply_to_a_queue_that_is_gone_creates_nothing(connect, sql):
    producer = connect().Producer()
    before = footprint(sql)
    producer.publish("late", routing_key="gone", correlation_id="1")
    assert footprint(sql) == before
