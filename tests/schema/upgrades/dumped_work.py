"""Leaves work in every state in a database, as a crash of all its workers would."""

import psycopg
from celery import chain, chord

from tests.schema.upgrades import dumped_app as flows
from tests.support.celery_site import CelerySite
from tests.support.waiting import eventually
from tests.support.workers import Worker

APP = "tests.schema.upgrades.dumped_app:app"
CELERY_SETTINGS = {"task_acks_late": True, "worker_prefetch_multiplier": 1}


def leave_runs(url):
    flows.app.configure(database_url=url)
    half_done = ["done", "retry", "snooze", "stall"]
    with (
        Worker(APP, url, "-c", 5, env={flows.DUMPING_VARIABLE: "1"}).ready(),
        psycopg.connect(url, autocommit=True) as connection,
    ):
        runs = {
            "completed": flows.batch.start(["done"], idempotency_key="once"),
            "failed": flows.batch.start(["fail"]),
            "cancelled": flows.batch.start(["done"], start_delay=flows.HOUR),
            "delayed": flows.batch.start(["done"], start_delay=flows.HOUR),
            "half done": flows.batch.start(half_done),
            "in subflows": flows.parent.start([["done"], half_done]),
            "holding a limit": flows.limited.delay("stall"),
            "waiting": flows.approval.start(),
            "signalled": flows.approval.start(),
            "failure handled": flows.booking.start("done"),
            "handling a failure": flows.booking.start("stall"),
        }
        runs["cancelled"].cancel()
        runs["signalled"].signal("approved", "early")
        flows.paused.pause()
        # Four handlers stall. Besides them, only tasks that are due much later are left.
        active = """
            select count(*) filter (where status = 'started' and child_run_id is null),
                count(*) filter (where status = 'queued' and queued_at < now())
            from pgflowq.step_tasks
        """
        eventually(lambda: connection.execute(active).fetchall() == [(4, 0)])
    runs["queued"] = flows.batch.start(["done"], priority=9)
    runs["behind a limit"] = flows.limited.delay("done")
    runs["of a workflow"] = flows.hourly.run_now()
    flows.app.close()
    return {name: run.id for name, run in runs.items()}


def leave_celery_tasks(url, directory):
    with CelerySite(url, directory, **CELERY_SETTINGS) as site:
        worker = site.start_worker(concurrency=2)
        first, stalled = site.echo.s("first"), site.wait_for_gate.s("stalled")
        tasks = {
            "succeeded": site.add.delay(1, 2),
            "failed": site.fail.delay("planned"),
            "half a chord": chord([first, stalled])(site.collect.s("chord")),
        }
        site.wait_for_starts("stalled")
        for result in tasks["succeeded"], tasks["failed"], tasks["half a chord"].parent[0]:
            result.get(timeout=60, propagate=False)
        worker.kill()
        tasks["queued"] = chain(site.add.s(1, 2), site.add.s(4)).delay()
        tasks["delayed"] = site.add.apply_async((2, 3), countdown=5)
        tasks["revoked"] = site.note.delay("revoked")
        tasks["revoked"].revoke()
        return {name: result.id for name, result in tasks.items()}
