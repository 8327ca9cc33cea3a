import json
import os
import time
from importlib import import_module

from config.api import PACKAGE, task
from django.db import connection

import pgflowq

signals = import_module(f"{PACKAGE}.signals")


class Declined(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(backend="immediate")
def foreign():
    return os.getpid()


def _seen(context):
    result = context.task_result
    return [result.id, result.status, context.attempt, len(result.errors), result.task.priority]


@task(takes_context=True)
def flaky(context):
    if context.attempt == 1:
        raise Declined("first line\nValueError: second line")
    return _seen(context)


@task(takes_context=True)
async def awaited(context, fails=False):
    if fails:
        raise Declined
    return _seen(context)


@task
def blocked():
    connection.cursor().execute("select pg_advisory_xact_lock(7)")


@task
def broken(how):
    if how == "dies":
        os._exit(1)
    if how == "hangs":
        time.sleep(600)
    if how == "returns":
        return object()
    if how == "has NUL":
        return "\0"
    if how == "rambles":
        raise Declined("x" * 50_000) from KeyError("y" * 50_000)
    raise {
        "fails": pgflowq.Fail("Card: refused"),
        "group": ExceptionGroup("both", [Declined()]),
        "json": json.JSONDecodeError("bad", "", 0),
    }[how]


def record(signal, sender, task_result, **_):
    name = next(name for name, value in vars(signals).items() if value is signal)
    row = [task_result.id, f"{sender.__name__} {name} {task_result.status}"]
    if name == "task_finished":
        row[1] += f" {task_result.task.get_result(task_result.id).status}"
    connection.cursor().execute("insert into signals (id, said) values (%s, %s)", row)


def raise_error(**_):
    raise RuntimeError("a receiver's mistake")


if os.environ.get("SHOP_SIGNALS"):
    for each in (signals.task_enqueued, signals.task_started, signals.task_finished):
        each.connect(record)
    signals.task_finished.connect(raise_error)
