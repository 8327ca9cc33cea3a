"""Races between the supervisor's event loop and Celery's thread."""

from tests.support.waiting import eventually


def test_a_task_that_ends_before_celery_hears_that_it_began_frees_its_place(new_site):
    site = new_site()
    worker = site.start_our_worker(app="tests.broker.apps.stalling")
    site.ask(worker, "take_more", count=2)
    site.wait_for_gate.delay("first")
    site.wait_for_starts("first")
    # A soft time limit is raised only once the task's beginning is on its way to Celery.
    second = site.send("tidy_up", "second", soft_time_limit=0.05)
    site.note.delay("third")
    eventually(lambda: len(site.ask(worker, "reserved")) == 2)

    site.app.control.broadcast("take_fewer_and_stall", {"count": 2})
    site.wait_for_starts("stall")
    site.open_gate("first")
    site.wait_for_starts("third")
    site.open_gate("stall")
    assert second.get(timeout=60) == "tidied"
    assert site.ask(worker, "ping")  # By now, the smaller prefetch count holds.

    site.note.delay("afterwards")
    site.wait_for_starts("afterwards")
