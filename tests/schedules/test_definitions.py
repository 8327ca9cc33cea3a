"""Workflows as a client defines, registers and starts them, with no worker."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import pgflowq
from pgflowq import App, DefinitionError, PayloadError
from tests.support.apps import workflow_named

HOUR = timedelta(hours=1)
MARCH = datetime(2024, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cron": "* * * * *", "every": 60}, "not both"),
        ({"cron": "0 0 30 2 *"}, "can never occur"),
        ({"cron": ""}, "five fields"),
        ({"cron": "0 0 * * *", "timezone": "Mars/Olympus"}, "no time zone"),
        ({"every": "1h", "timezone": "Europe/Paris"}, "Only a cron="),
        ({"every": "often"}, "every= takes"),
        ({"every": 60, "overlap": "queue"}, "'skip' or 'allow'"),
        ({"every": 60, "catchup": "all"}, 'Did you mean "catch_up"'),
        ({"release": "newest"}, '"latest" or an id'),
        ({"include_deps": True}, "there is none"),
    ],
)
def test_a_wrong_workflow_is_refused_where_it_is_written(options, said):
    app = App()
    with pytest.raises(DefinitionError, match=f'workflow "nightly".*{said}'):
        app.workflow("nightly", app.task(name="work")(lambda: None), **options)


def test_names_and_flows_are_checked():
    app = App()
    work = app.task(name="work", every="1h")(lambda: None)
    with pytest.raises(DefinitionError, match='already has a workflow "work"'):
        app.workflow("work", work)
    with pytest.raises(DefinitionError, match="cannot name a workflow"):
        app.workflow("two words", work)
    with pytest.raises(DefinitionError, match="of this app"):
        App().workflow("foreign", work)
    with pytest.raises(DefinitionError, match='Did you mean "cron"'):
        app.task(name="other", corn="* * * * *")(lambda: None)


def test_registration_checks_the_selection_and_the_input(sample):
    with pytest.raises(DefinitionError, match=r'workflow "w".*no tag "sauce"'):
        sample(w={"flow": "etl", "tags": ["sauce"]}).list_workflows()
    with pytest.raises(PayloadError, match=r'workflow "w".*input\.day'):
        sample(w={"flow": "etl", "input": {"day": "never"}}).list_workflows()
    assert sample().list_workflows() == []


def test_the_database_refuses_two_recurrences(sample, sql):
    sample(w={"every": 60}).list_workflows()
    with pytest.raises(psycopg.errors.CheckViolation, match="one_recurrence"):
        sql("update pgflowq.workflows set cron = '* * * * *'")


def test_a_task_with_a_schedule_is_a_workflow(app):
    @app.task(cron="0 9 * * *", timezone="Asia/Tokyo", max_attempts=1)
    def digest(): ...

    (listed,) = app.list_workflows()
    assert (listed.name, listed.flow, listed.recurrence) == (
        "digest",
        "digest",
        "0 9 * * * (Asia/Tokyo)",
    )
    assert f"{listed.next_fire_at:%R %Z}" == "00:00 UTC"
    assert listed.warning == "No serving worker fires it."


def test_only_a_changed_recurrence_resets_the_next_firing(sample, rewind):
    def next_firing(**options):
        return sample(w=options).list_workflows()[0].next_fire_at

    next_firing(every="1h")
    due = rewind("3 days")["w"]
    assert next_firing(every=3600) == due
    assert next_firing(every="60m", flow="etl", overlap="allow") == due
    on_the_hour = next_firing(cron="0 * * * *")
    assert on_the_hour > due + timedelta(days=2) and on_the_hour.minute == 0
    assert next_firing(cron="0 * * * *", timezone="Asia/Kolkata").minute == 30
    assert next_firing() is None


def test_a_pause_outlasts_a_new_definition_and_is_not_caught_up(sample, rewind):
    workflow_named(sample(w={"every": "1h"}), "w").pause()
    app = sample(w={"every": "1h", "overlap": "allow"})
    (paused,) = app.list_workflows()
    assert (paused.paused, paused.next_fire_at, paused.overlap) == (True, None, "allow")
    due = rewind("10 hours")["w"]
    workflow_named(app, "w").resume()
    assert app.list_workflows()[0].next_fire_at == due + 10 * HOUR


def test_resuming_what_is_not_paused_loses_no_tick(sample, rewind):
    app = sample(w={"every": "1h"})
    app.list_workflows()
    due = rewind("10 hours")["w"]
    workflow_named(app, "w").resume()
    assert app.list_workflows()[0].next_fire_at == due


def test_runs_name_their_workflow_and_history_filters_by_it(sample):
    app = sample(one={"flow": "gated"}, two={"flow": "gated"})
    first, second = workflow_named(app, "one").run_now(), workflow_named(app, "one").run_now()
    workflow_named(app, "two").run_now()
    second.signal("gate", 7)
    assert second.get(timeout=0) == {"gate": 7}
    assert app.list_runs(workflow="one") == [second, first]
    listed = app.list_workflows()[0]
    assert (listed.last_run_id, listed.last_status) == (second.id, "completed")


def test_run_now_and_backfill_roll_back_with_the_callers_transaction(sample, url):
    app = sample(w={"cron": "0 * * * *"})
    with psycopg.connect(url) as connection, pgflowq.transaction(connection):
        workflow_named(app, "w").run_now()
        assert len(workflow_named(app, "w").backfill(MARCH, MARCH + HOUR)) == 2
        connection.rollback()
    assert app.list_runs() == []


def test_backfill_runs_each_past_tick_once(sample, sql):
    workflow = workflow_named(sample(w={"cron": "0 * * * *"}), "w")
    first = workflow.backfill(MARCH, MARCH + 2 * HOUR)
    second = workflow.backfill(MARCH + HOUR / 2, MARCH + 150 * HOUR)
    assert second[:2] == first[1:]
    ticks = dict(sql("select run_id::text, scheduled_for from pgflowq.runs"))
    assert len(ticks) == 151
    assert [ticks[run.id] for run in [first[0], *second]] == [MARCH + n * HOUR for n in range(151)]


def test_backfill_of_an_interval_keeps_to_its_grid_and_stops_at_now(sample, sql):
    app = sample(w={"every": "1h"})
    upcoming = app.list_workflows()[0].next_fire_at
    workflow_named(app, "w").backfill(upcoming - 2.5 * HOUR, upcoming + 9 * HOUR)
    ticks = sql("select scheduled_for from pgflowq.runs order by 1")
    assert ticks == [(upcoming - 2 * HOUR,), (upcoming - HOUR,)]


def test_a_wrong_backfill_starts_nothing(sample):
    app = sample(manual={}, often={"every": 1})
    for name, start, end, said in [
        ("manual", MARCH, MARCH, "has no schedule"),
        ("often", MARCH, MARCH + 1000 * HOUR, "over 10,000 ticks"),
        ("often", MARCH + HOUR, MARCH, "before it starts"),
        ("often", datetime(2024, 3, 1), MARCH, "with a time zone"),
    ]:
        with pytest.raises(DefinitionError, match=said):
            workflow_named(app, name).backfill(start, end)
    assert app.list_runs() == []


@pytest.mark.slow
def test_an_app_without_a_cron_expression_does_not_import_croniter():
    check = "import sys, pgflowq.cli.worker; sys.exit('croniter' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
