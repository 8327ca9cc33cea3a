"""Tasks that have expired do not stand in the way of those that have not."""

from tests.schema.engine.driver import Driver, spec


def test_a_claim_gets_past_expired_tasks_after_it_has_visited_another_lane(sql):
    engine = Driver(sql)
    version = engine.register({"name": "one", "steps": [spec("a")]})
    urgent = engine.start(version, priority=1)
    engine.start(version, count=5, expires_in=0)
    fresh = engine.start(version, expires_in=3600)
    assert [task.run_id for task in engine.claim(2)] == [urgent, fresh]
