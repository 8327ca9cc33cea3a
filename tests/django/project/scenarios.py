"""What a project does with its tasks. Each runs in a process of its own, as `scenarios.py NAME`."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from datetime import timedelta
from importlib import import_module

import django
import psycopg
from django.db import connection, transaction
from django.utils import timezone

os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
django.setup()

from unittest import TestCase  # noqa: E402

from config.api import PACKAGE, task  # noqa: E402
from shop import tasks  # noqa: E402

import pgflowq  # noqa: E402
from pgflowq.django import app  # noqa: E402
from pgflowq.django.framework import InvalidTask  # noqa: E402

raises = TestCase().assertRaisesRegex
exceptions = import_module(f"{PACKAGE}.exceptions")
backend = import_module(PACKAGE).default_task_backend
outsider = psycopg.connect(os.environ["SHOP_DATABASE"], autocommit=True)

BEGUN = ["enqueued READY", "started RUNNING"]
# The status that the receiver is given, and the one that it reads from the database.
SUCCEEDED, FAILED = "finished SUCCESSFUL SUCCESSFUL", "finished FAILED FAILED"


def start_worker(*options):
    """It gets no settings module, no app and no URL, and so has only manage.py to go by."""
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    command = [sys.executable, "-m", "pgflowq", "worker", "--burst", "-c1", *options]
    return subprocess.Popen(command, env=env)


def work(*options):
    assert start_worker(*options).wait() == 0


def fresh(result):
    result.refresh()
    return result


def classes(result):
    return [error.exception_class for error in fresh(result).errors]


def signals_of(result):
    read = "select said from signals where id = %s order by number"
    return [said.removeprefix("Backend task_") for (said,) in outsider.execute(read, [result.id])]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def transactions():
    with raises(exceptions.TaskResultDoesNotExist, "No task has the id"):
        backend.get_result(str(uuid.uuid4()))
    with raises(KeyError, ""), transaction.atomic():
        lost = tasks.echo.enqueue("lost")
        assert fresh(lost).status == "READY"
        raise KeyError
    with raises(exceptions.TaskResultDoesNotExist, lost.id):
        lost.refresh()
    stored = "select input #>> '{args,0}' from pgflowq.runs order by run_id"
    with transaction.atomic():
        tasks.echo.enqueue("kept")
        with raises(TypeError, "Unsupported type"):
            tasks.echo.enqueue(timezone.now())
        with raises(pgflowq.PayloadError, "NUL"):
            tasks.echo.enqueue("\0")
        assert outsider.execute(stored).fetchall() == []
    tasks.echo.enqueue("at once")
    asyncio.run(tasks.echo.aenqueue("awaited"))
    assert outsider.execute(stored).fetchall() == [("kept",), ("at once",), ("awaited",)]

    with raises(exceptions.TaskResultMismatch, "shop.tasks.echo"):
        tasks.flaky.get_result(tasks.echo.enqueue().id)
    with raises(exceptions.TaskResultDoesNotExist, "no result's id"):
        backend.get_result("7")
    with raises(InvalidTask, "No worker can import"):
        task(transactions).enqueue()
    with raises(InvalidTask, "cannot name a task"):
        task(NAMELESS)


NAMELESS = lambda: None  # noqa: E731


def results():
    outsider.execute("create table signals (number serial, id text, said text)")
    outsider.execute("select pg_advisory_lock(7)")
    echoed = tasks.echo.enqueue((1, b"x"), {2: None}, connection="c", backend="b")
    assert (echoed.args, echoed.attempts, echoed.started_at) == ([[1, "x"], {"2": None}], 0, None)
    retried = tasks.flaky.using(backend="patient", priority=-3).enqueue()
    failed, misused = tasks.flaky.enqueue(), tasks.blocked.enqueue("surplus")
    awaited, raised = tasks.awaited.enqueue(), tasks.awaited.enqueue(fails=True)
    ways = "fails", "group", "json", "returns", "has NUL", "rambles"
    broken = [tasks.broken.enqueue(how) for how in ways]
    large = tasks.echo.enqueue(1e22, 10**22)
    hung = tasks.broken.using(backend="hasty").enqueue("hangs")
    cancelled = tasks.echo.enqueue()
    app.get_run(cancelled.id).cancel()
    blocked = tasks.blocked.enqueue()
    worker = start_worker()
    while fresh(blocked).status == "READY" and worker.poll() is None:
        time.sleep(0.02)
    assert (blocked.status, blocked.attempts, blocked.finished_at) == ("RUNNING", 1, None)
    ((worker_id,),) = outsider.execute("select worker_id::text from pgflowq.workers")
    outsider.execute("select pg_advisory_unlock(7)")
    assert worker.wait() == 0
    broken.append(tasks.broken.enqueue("dies"))  # Alone, or it could interrupt another's receiver.
    work()

    assert repr(fresh(large).args) == repr(large.return_value[0]) == f"[1e+22, {10**22}]"
    assert fresh(echoed).return_value == [echoed.args, {"connection": "c", "backend": "b"}]
    assert echoed.enqueued_at < echoed.started_at == echoed.last_attempted_at < echoed.finished_at
    assert (echoed.worker_ids, echoed.errors) == ([worker_id], [])
    assert fresh(retried).return_value == [retried.id, "RUNNING", 2, 1, -3]
    assert (retried.worker_ids, classes(retried)) == ([worker_id] * 2, [tasks.Declined])
    assert retried.started_at < retried.last_attempted_at
    assert backend.get_result(retried.id).backend == "patient"
    assert (classes(failed), failed.status, failed.attempts) == ([tasks.Declined], "FAILED", 1)
    assert "in flaky" in failed.errors[0].traceback
    found = asyncio.run(tasks.awaited.aget_result(awaited.id))
    assert found.return_value == [awaited.id, "RUNNING", 1, 0, 0]
    others = [misused, raised, *broken, hung, cancelled]
    assert [kind for result in others for kind in classes(result)] == [
        *[TypeError, tasks.Declined, pgflowq.Fail, ExceptionGroup, json.JSONDecodeError],
        *[TypeError, pgflowq.PayloadError, tasks.Declined],
        *[pgflowq.RunFailed, TimeoutError, pgflowq.RunCancelled],
    ], [result.errors for result in others]
    assert {result.status for result in others} == {"FAILED"}

    assert signals_of(echoed) == signals_of(awaited) == [*BEGUN, SUCCEEDED]
    assert signals_of(retried) == [*BEGUN, "started RUNNING", SUCCEEDED]
    for result in failed, raised, *broken:
        assert signals_of(result) == [*BEGUN, FAILED]
    assert signals_of(hung)[-1] == FAILED


def interruptions():
    outsider.execute("create table signals (number serial, id text, said text)")
    cancelled, once = (tasks.broken.enqueue("hangs") for _ in range(2))
    repeatable = tasks.broken.using(backend="patient").enqueue("hangs")
    worker = start_worker("-c3", "--grace=0.1")
    wait_until(lambda: all(signals_of(each) == BEGUN for each in (cancelled, once, repeatable)))
    app.get_run(cancelled.id).cancel()
    wait_until(lambda: signals_of(cancelled) == [*BEGUN, FAILED])
    worker.terminate()
    assert worker.wait() == 0

    assert (classes(once), signals_of(once)) == ([pgflowq.RunFailed], [*BEGUN, FAILED])
    assert "--grace" in app.get_run(once.id).steps()["shop.tasks.broken"].error
    assert (fresh(repeatable).status, repeatable.attempts) == ("READY", 0)
    assert signals_of(repeatable) == BEGUN


def pooled():
    with transaction.atomic():
        with raises(exceptions.TaskResultDoesNotExist, "No task has the id"):
            backend.get_result(str(uuid.uuid4()))
        assert fresh(tasks.echo.enqueue()).status == "READY"
    tasks.flaky.enqueue()  # pgflowq's own connection registers this one.


def routing():
    work("-Q", "emails")  # No task has been sent there yet.
    emails = tasks.echo.using(queue_name="emails")
    low, high, middle = (emails.using(priority=each).enqueue() for each in (-100, 100, 0))
    tomorrow = timezone.now() + timedelta(days=1)
    later = emails.using(run_after=tomorrow).enqueue()
    overdue = emails.using(run_after=timezone.now() - timedelta(minutes=1)).enqueue()
    elsewhere = tasks.echo.enqueue()
    work("-Q", "emails")
    assert fresh(high).finished_at <= fresh(middle).finished_at <= fresh(low).finished_at
    assert high.started_at < low.started_at
    assert [fresh(r).status for r in (overdue, later, elsewhere)] == ["SUCCESSFUL", *["READY"] * 2]
    stored = backend.get_result(later.id).task
    assert (stored.queue_name, stored.run_after) == ("emails", tomorrow)
    due = "select not_before - now() from pgflowq.runs where run_id = %s"
    assert round(outsider.execute(due, [later.id]).fetchone()[0] / timedelta(hours=1)) == 24


def discovery():
    from elsewhere import listed, unlisted, viewed
    from shop.billing import jobs

    found = [each.enqueue() for each in (listed.listed, viewed.viewed, jobs._nested)]
    foreign = tasks.foreign.using(backend="default").enqueue()
    unknown = unlisted.unlisted.enqueue()
    native = jobs.native.delay(1)
    forged = pgflowq.App(os.environ["SHOP_DATABASE"]).task(name="os.getpid")(lambda: 0).delay()
    work("--start-method", "spawn")
    assert [fresh(result).return_value for result in found] == ["listed", "viewed", "nested"]
    assert fresh(foreign).return_value != os.getpid()
    assert native.get(timeout=0) == 2
    assert (fresh(unknown).status, forged.status()) == ("READY", "started")
    with raises(exceptions.TaskResultDoesNotExist, '"os.getpid", which is no Django task'):
        backend.get_result(forged.id)
    read = f"import {PACKAGE} as t; assert t.default_task_backend.get_result('{found[2].id}').task"
    subprocess.run([sys.executable, "manage.py", "shell", "-c", read], check=True)


globals()[sys.argv[1]]()
connection.close()
