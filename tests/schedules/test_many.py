"""Ten thousand schedules. These tests count firings and rows, and time nothing."""

import pytest

from pgflowq.dashboard import create_app
from tests.dashboard.serving import served
from tests.support.apps import flow_named
from tests.support.waiting import eventually

MANY = 10_000


@pytest.fixture
def _many(sample, copy_schedule):
    app = sample()
    app.schedule("c", flow_named(app, "stamp"), every="1d", labels={"plan": "free"})
    app.close()
    copy_schedule("c", MANY - 1)


@pytest.mark.slow
@pytest.mark.usefixtures("_many")
def test_each_fires_once_when_all_are_due_together(serve, rewind, sql):
    workers = [serve().ready() for _ in range(3)]
    rewind("1 day")
    due = "select 1 from pgflowq.workflows where next_fire_at <= now() limit 1"
    eventually(lambda: not sql(due), timeout=300)
    for table in ("runs", "firings"):
        counts = sql(f"select count(*), count(distinct workflow_name) from pgflowq.{table}")
        assert counts == [(MANY, MANY)]
    assert not any("could not fire" in worker.log for worker in workers)
    # The rows that one transaction has updated share its id, so this counts the batches.
    assert sql("select count(distinct xmin::text) from pgflowq.workflows")[0][0] < MANY / 10


@pytest.mark.slow
@pytest.mark.usefixtures("_many")
def test_a_worker_reads_none_that_are_idle(burst, sql):
    def rows_read():
        # A session reports its counts when it ends, at the latest.
        sessions = "select 1 from pg_stat_activity where datname = current_database()"
        eventually(lambda: len(sql(f"{sessions} and backend_type = 'client backend'")) == 1)
        return sql(
            "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables "
            "where relid = 'pgflowq.workflows'::regclass"
        )[0][0]

    before = rows_read()
    burst(coded={"every": "1h"})
    assert 0 < rows_read() - before < 100
    assert sql("select count(*) from pgflowq.workflows where retired_at is null") == [(MANY + 1,)]


@pytest.mark.usefixtures("_many")
def test_the_dashboard_shows_a_page_of_them(url):
    with served(create_app(url, behind_login=True)) as browser:
        first = browser.get("/workflows").text
        assert first.count("<tr data-key") == 50 and "after=c00049" in first
        found = browser.get("/workflows", params={"search": "c0999", "after": "c09994"}).text
        assert found.count("<tr data-key") == 5 and ">Next<" not in found
        assert "plan=free" in browser.get("/workflows/firings", params={"workflow": "c"}).text
        assert browser.get("/").text.count("No serving worker fires it") == 10
