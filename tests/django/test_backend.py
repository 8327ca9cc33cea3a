"""Django's tasks API, in the project beside this file. Its settings need a process of their own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.servers import pgbouncer

PROJECT = Path(__file__).parent / "project"


def run(url, *arguments, exits=0, **env):
    """Run Python in the project, and return what it has printed."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=PROJECT,
        env={**os.environ, "DJANGO_SETTINGS_MODULE": "", "SHOP_DATABASE": url, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            with suppress(ProcessLookupError):  # A scenario that fails may leave its worker.
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == exits, output
    assert "s3cret" not in output
    return output


def manage(url, *arguments, **options):
    return run(url, "manage.py", *arguments, DJANGO_SETTINGS_MODULE="config.settings", **options)


def test_an_enqueue_joins_the_open_transaction_of_an_empty_database(empty_url):
    run(empty_url, "scenarios.py", "transactions")


def test_results_and_signals_say_how_each_task_ended(url):
    log = run(url, "scenarios.py", "results", SHOP_SIGNALS="1")
    assert "shop.tasks.flaky" in log
    assert "shop.tasks.flaky.shop" not in log


def test_a_cancel_and_a_deploy_end_a_task_that_has_one_attempt(url):
    run(url, "scenarios.py", "interruptions", SHOP_SIGNALS="1")


@pytest.mark.parametrize("naive", ["", pytest.param("1", marks=pytest.mark.slow)])
def test_each_call_has_its_own_queue_priority_and_time(url, naive):
    run(url, "scenarios.py", "routing", SHOP_NAIVE=naive)


def test_a_worker_finds_the_projects_tasks_and_no_others(url):
    run(url, "scenarios.py", "discovery")


def test_optional_parts_of_apps_stop_no_worker_but_broken_tasks_do(url, tmp_path):
    for name, source in {
        "site-packages/health/tasks.py": "import absent",
        "site-packages/health/contrib/tasks.py": "raise SystemExit('imported')",
        "vendored/contrib/tasks.py": "import absent",
        "mistaken/tasks.py": "import absent",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).with_name("__init__.py").touch()
        (tmp_path / name).write_text(source)
    worker = "-m", "pgflowq", "worker", "--burst", "-c1"
    path = os.pathsep.join([str(tmp_path), str(tmp_path / "site-packages")])
    log = run(url, *worker, PYTHONPATH=path, SHOP_APPS="health vendored")
    assert "cannot import health.tasks" in log and "cannot import vendored.contrib.tasks" in log
    assert "absent" in run(url, *worker, exits=2, PYTHONPATH=path, SHOP_APPS="mistaken")


def test_an_assumed_role_enqueues_with_the_last_connection_of_a_pooler(url, cluster, sql):
    sql("create role assumed; select pgflowq.grant_access('assumed', 'producer')")
    with pgbouncer(cluster, 1) as port:
        pooled = url.replace(f":{cluster.port}/", f":{port}/")
        run(pooled, "scenarios.py", "pooled", SHOP_ROLE="assumed")
    assert sql("select count(*) from pgflowq.runs") == [(2,)]


def test_commands_find_djangos_database(url):
    run_id = run(url, "-m", "pgflowq", "start", "shop.tasks.echo", '{"args": [1]}').split()[0]
    (listed,) = json.loads(run(url, "-m", "pgflowq", "runs", "--json"))
    assert run_id in listed.values()
    assert 'no queue "email"' in run(url, "-m", "pgflowq", "worker", "-Q", "email", exits=2)


@pytest.mark.slow
def test_a_project_with_other_backends_or_broken_settings_keeps_its_url(url):
    dummies = json.dumps({alias: {"BACKEND": "x"} for alias in ("default", "patient", "hasty")})
    command = "-m", "pgflowq", "runs", "--json"
    absent = url.replace("/test_", "/absent_")
    assert json.loads(run(absent, *command, SHOP_TASKS=dummies, PGFLOWQ_DATABASE_URL=url)) == []
    output = run(absent, *command, SHOP_TASKS="{", PGFLOWQ_DATABASE_URL=url)
    assert "Django's settings cannot be imported" in output
    assert "settings.py:" in output


def test_the_system_check_names_each_mistake(url):
    mistakes = {
        'Did you mean "max_attempts"': {"max_attempt": 2},
        "timeout= must be more than zero": {"timeout": 0},
        '"lite" is sqlite': {"database": "lite"},
        '"other", which is not in DATABASES': {"database": "other"},
        'names in "imports"': {"imports": [1]},
    }
    entries = {
        f"wrong{number}": {"BACKEND": "pgflowq.django.Backend", "OPTIONS": options}
        for number, options in enumerate(mistakes.values())
    }
    output = manage(url, "check", exits=1, SHOP_TASKS=json.dumps(entries))
    assert [message for message in mistakes if message not in output] == []
    assert output.count("pgflowq.E001") == len(mistakes)
    refusal = run(url, "-m", "pgflowq", "worker", exits=2, SHOP_TASKS=json.dumps(entries))
    assert refusal.startswith('Error: TASKS["wrong0"] has no option "max_attempt"')


@pytest.mark.slow
def test_djangos_test_runner_uses_its_own_database_and_can_drop_it(url, sql):
    assert "Ran 1 test" in manage(url, "test", "shop", "--noinput")
    assert sql("select flow_name from pgflowq.flow_versions") == []
