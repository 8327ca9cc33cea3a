"""Errors keep their meaning inside an `ExceptionGroup`, as from a task group."""

import asyncio

import pytest

from tests.checkpoints import scripts
from tests.checkpoints.scripts import start

APP = "tests.checkpoints.scripts"


@pytest.fixture(scope="module", autouse=True)
def worker(serve):
    with serve("-c", 1, "-Q", "default") as worker:
        yield worker.ready()


@pytest.mark.parametrize(
    ("errors", "status", "attempts", "error"),
    [
        (["snooze", "retry", "fail"], "failed", 1, "declined"),
        (["snooze", "snooze"], "completed", 1, None),
        (["bug", "retry"], "completed", 2, None),
        (["blip", "blip"], "completed", 2, None),
        (["snooze", "blip"], "completed", 2, None),
        (["bug", "snooze"], "failed", 1, "ExceptionGroup: outer (2 sub-exceptions): KeyError"),
    ],
)
def test_the_gravest_error_of_a_nested_group_decides(journal, errors, status, attempts, error):
    run = scripts.raises_a_group.delay(journal.name, errors)
    assert run.wait(60) == status
    (task,) = run.tasks("raises_a_group")
    assert (task.attempts, task.error) == (attempts, error)


async def has_a_broken_child(ctx, journal):
    async with asyncio.TaskGroup() as group:
        for name in ("fine", "broken"):
            input = {"journal": journal.name, "name": name}
            group.create_task(ctx.arun(name, scripts.fragile, input))


async def gets_no_signal(ctx, journal):
    async with asyncio.TaskGroup() as group:
        group.create_task(ctx.await_for("never"))
        group.create_task(ctx.await_for("late", timeout=0))


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (has_a_broken_child, 'RunFailed: step "fragile" failed: it broke'),
        (gets_no_signal, 'WaitTimeout: The signal "late" did not come in time.'),
    ],
)
def test_a_wait_that_fails_in_a_task_group_fails_the_task_at_once(journal, script, error):
    run = start(script, journal)
    assert run.wait(60) == "failed"
    (task,) = run.tasks("overlapping")
    assert (task.attempts, task.error) == (1, error)
