"""The database goes back in time, as by a restore or a lossy failover, under live processes."""

import asyncio
import signal
from contextlib import closing

import psycopg
import pytest

from pgflowq import App
from tests.support.apps import flow_named, graph_of

app = App()


@app.task
def greet() -> str:
    return "hello"


other = App()
other.task(name="part")(lambda: "goodbye")


LOSE_EVERY_VERSION = """
    truncate pgflowq.flow_versions, pgflowq.steps, pgflowq.runs, pgflowq.run_steps,
        pgflowq.run_tasks, pgmq.q_default restart identity cascade
"""
STARTED = """
    select flow_versions.flow_name from pgflowq.runs join pgflowq.flow_versions using (version_id)
    where run_id = %s
"""


@pytest.fixture
def go_back(url, sql):
    """Loses every version, and in the same instant gives their ids to another app's if asked."""

    def go_back(is_reused):
        with psycopg.connect(url) as connection:
            connection.execute(LOSE_EVERY_VERSION)
            if is_reused:
                graphs = psycopg.types.json.Jsonb([graph_of(flow_named(other, "part"))])
                registered = connection.execute("select pgflowq.register_flows(%s)", [graphs])
                assert registered.fetchall() == [([1],)]

    for each in (app, other):
        each.configure(database_url=url)
    with closing(app), closing(other):
        yield go_back


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_client_registers_again(go_back, is_reused, url, sql):
    def in_transaction():
        with psycopg.connect(url) as connection:
            return greet.apply_async(connection=connection)

    async def in_async_transaction():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            return await greet.flow.astart({}, connection=connection)

    def many():
        return greet.flow.start_many({} for _ in range(2001))[-1]

    greet.delay()
    for start in (greet.delay, in_transaction, lambda: asyncio.run(in_async_transaction()), many):
        go_back(is_reused)
        assert sql(STARTED, start().id) == [("greet",)]


def test_a_worker_starts_over_and_runs_no_task_of_the_ids_new_owner(go_back, start_worker):
    worker = start_worker(f"{__name__}:app", "-c", 1)
    assert greet.delay().get(timeout=60) == "hello"
    go_back(is_reused=True)
    not_ours = flow_named(other, "part").start({})
    assert greet.delay().get(timeout=60) == "hello"
    assert [task.status for task in not_ours.tasks("part")] == ["queued"]
    assert worker.log.count("lost flow versions") == 1
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
