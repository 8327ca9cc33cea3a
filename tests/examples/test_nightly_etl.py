import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from tests.support.workers import ROOT


@pytest.mark.slow
def test_the_nightly_etl_loads_each_night_that_it_missed(start_worker, sql, tmp_path):
    directory = shutil.copytree(ROOT / "examples" / "nightly_etl", tmp_path / "etl")

    def work():
        assert start_worker("etl", "-c", 1, "--burst", cwd=directory).wait() == 0

    work()
    ((night,),) = sql(
        """
        update pgflowq.workflows
        set next_fire_at = (current_date - 3 + time '02:30') at time zone timezone
        where workflow_name = 'nightly'
        returning current_date - 3
        """
    )
    days = [str(night + timedelta(days=offset)) for offset in (-1, 0)]
    (directory / "orders.csv").write_text(
        f"day,shop,cents\n{days[0]},north,5\n{days[0]},north,6\n{days[1]},south,7\n"
    )
    work()
    with closing(sqlite3.connect(directory / "warehouse.db")) as warehouse:
        loaded = warehouse.execute("select * from sales order by day").fetchall()
    assert loaded == [(days[0], "north", 11), (days[1], "south", 7)]
