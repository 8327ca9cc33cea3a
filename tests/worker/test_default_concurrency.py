"""How many children a worker starts when it is not told."""

import os

import pytest

from tests.support.celery_site import pgflowq_url

pytestmark = pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2,
    reason="it takes Linux and two cores to keep a process off one",
)


@pytest.fixture
def one_core():
    """Keeps this process, and those that it starts, to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


def test_a_worker_has_a_child_for_each_core_that_it_may_use(worker, one_core):
    assert "concurrency=1 " in worker().ready().log


@pytest.mark.slow
@pytest.mark.parametrize(("configured", "children"), [(None, 1), (3, 3)])
def test_so_has_one_with_a_celery_app_that_sets_no_concurrency(
    start_worker, url, tmp_path, one_core, configured, children
):
    (tmp_path / "proj.py").write_text(
        "from celery import Celery\n"
        "import pgflowq\n"
        f"app = Celery(broker={pgflowq_url(url)!r})\n"
        f"app.conf.worker_concurrency = {configured}\n"
    )
    assert f"concurrency={children} " in start_worker("proj:app", cwd=tmp_path).ready().log
