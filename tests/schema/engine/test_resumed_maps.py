"""Taking up a map that is partly done costs no more than its width."""

import json

import psycopg
import pytest

from tests.schema.engine.driver import Driver, report, spec
from tests.schema.engine.test_retry_costs import EXPLAIN_EVERYTHING, rows_handled


@pytest.mark.usefixtures("read_committed")
def test_a_retry_is_linear_in_its_items_when_the_statistics_know_the_map(sql, url):
    engine = Driver(sql)
    version = engine.register({"name": "wide", "steps": [spec("items", kind="map")]})
    # To the planner, a narrow map is then what one of 200,000 items is with the usual memory.
    sql("alter function pgflowq.retry_runs set work_mem = '64kB'")

    def cost(width):
        run_id = engine.start(version, [0] * width)
        engine.settle(*map(report, engine.claim(width // 2)))
        sql("select pgflowq.cancel_run(%s)", run_id)
        sql("analyze")
        plans = []
        with psycopg.connect(url) as operator:
            operator.execute(EXPLAIN_EVERYTHING)
            operator.add_notice_handler(
                lambda notice: notice.severity == "NOTICE" and plans.append(notice.message_primary)
            )
            operator.execute("select pgflowq.retry_run(%s)", [run_id])
        sql("select pgflowq.cancel_run(%s)", run_id)
        sql("select pgflowq_engine.delete_runs(%s::uuid[], 'infinity', false, 100)", [run_id])
        return sum(rows_handled(json.loads(plan[plan.index("{") :])["Plan"]) for plan in plans)

    assert cost(4000) < 4.2 * cost(1000)
