"""`global_keyprefix` keeps apps in one database apart."""

import pytest
from click.testing import CliRunner
from kombu import Exchange, Queue

from pgflowq.cli import main
from tests.support.waiting import eventually

PREFIXES = ["prod:", "staging:", ""]


def take_all(connection, name="jobs"):
    source = Queue(name)(connection.default_channel)
    return [message.payload for message in iter(lambda: source.get(no_ack=True), None)]


def add_prefix(url, queue, prefix):
    arguments = ["queues", "add-prefix", queue, prefix, "--database-url", url]
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def as_from_schema_5(sql, queue):
    sql(f"update pgmq.q_{queue} set message = message - 'keyprefix'")


@pytest.mark.parametrize("kind", [None, "direct", "topic", "fanout"])
def test_each_prefix_has_its_own_queues_and_exchanges(connect, kind):
    connections = [connect(global_keyprefix=prefix) for prefix in PREFIXES]
    jobs = Queue("jobs", kind and Exchange("work", kind), "jobs")
    for connection in connections:
        assert jobs(connection.default_channel).declare() == "jobs"
    for prefix, connection in zip(PREFIXES, connections, strict=True):
        connection.Producer().publish([prefix], exchange=kind and "work", routing_key="jobs")
    assert [take_all(each) for each in connections] == [[[prefix]] for prefix in PREFIXES]


def test_a_purge_keeps_to_its_prefix(connect):
    prod, staging = (connect(global_keyprefix=prefix) for prefix in PREFIXES[:2])
    for connection in (prod, staging):
        connection.Producer().publish(1, routing_key="jobs")
    assert staging.default_channel.queue_purge("jobs") == 1
    assert (take_all(prod), take_all(staging)) == ([1], [])


def test_a_command_moves_the_messages_that_were_sent_without_the_prefix(connect, url, sql):
    plain = connect().Producer()
    for body, priority in [("second", 5), ("first", 0), ("abandoned", 9), ("held", 0), ("late", 0)]:
        plain.publish(body, routing_key="jobs", priority=priority)
    as_from_schema_5(sql, "jobs")
    sql("update pgmq.q_jobs set claimed_at = now() where msg_id in (3, 4)")
    sql("update pgmq.q_jobs set vt = now() + interval '1 hour' where msg_id in (4, 5)")
    plain.publish("of an app without a prefix", routing_key="jobs")

    assert 'Moved 5 messages to "prod:jobs"' in add_prefix(url, "jobs", "prod:")
    assert "Moved 0 messages" in add_prefix(url, "jobs", "prod:")
    assert "not empty" in add_prefix(url, "jobs", "")

    jobs = connect(global_keyprefix="prod:", polling_interval=0.05).SimpleQueue("jobs")
    assert {jobs.get(timeout=60).payload for _ in range(3)} == {"first", "second", "abandoned"}
    ((table,),) = sql("select pgflowq_engine.queue_table('prod:jobs')")
    assert sql(f"select count(*) from {table} where vt > now() + '50 min'") == [(2,)]
    assert take_all(connect()) == ["of an app without a prefix"]


def test_a_stored_revoke_keeps_to_its_prefix(new_site, connect, url, sql):
    plain = new_site()
    sites = [new_site(broker_transport_options={"global_keyprefix": p}) for p in PREFIXES[:2]]
    for task_id in ("revoked before the upgrade", "revoked after it", "not revoked"):
        plain.echo.apply_async([1], task_id=task_id)
    plain.app.control.revoke("revoked before the upgrade")
    as_from_schema_5(sql, "celery")
    add_prefix(url, "celery", "prod:")
    for site in sites:
        site.echo.apply_async([1], task_id="same id")
    sites[0].app.control.revoke(["same id", "revoked after it"])

    def revoked(prefix):
        source = Queue("celery")(connect(global_keyprefix=prefix).default_channel)
        return {message.headers["id"] for message in iter(source.get, None) if message.is_revoked}

    assert revoked("prod:") == {"revoked before the upgrade", "revoked after it", "same id"}
    assert revoked("staging:") == set()


@pytest.mark.slow
def test_a_worker_runs_and_answers_only_for_its_own_prefix(new_site, sql):
    prod, staging = (
        new_site(broker_transport_options={"global_keyprefix": prefix}, result_backend="rpc://")
        for prefix in PREFIXES[:2]
    )
    waiting = prod.echo.delay("prod")
    worker = staging.start_worker()
    assert staging.retry_once.delay().get(timeout=60) == 1
    assert staging.app.control.ping(limit=1, timeout=60) == [{worker.name: {"ok": "pong"}}]
    assert prod.app.control.ping(timeout=0.5) == []
    assert waiting.state == "PENDING"
    prod.start_worker()
    assert eventually(waiting.ready) and waiting.get() == "prod"
