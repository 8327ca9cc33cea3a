from contextlib import ExitStack

import kombu
import pytest

from pgflowq.broker.celery.settings import warn_once
from tests.support.celery_site import CelerySite, pgflowq_url


@pytest.fixture(autouse=True)
def _no_earlier_warnings():
    warn_once.cache_clear()


@pytest.fixture
def new_site(url, tmp_path):
    """Makes Celery sites on the test's own database."""
    with ExitStack() as sites:
        yield lambda **settings: sites.enter_context(CelerySite(url, tmp_path, **settings))


@pytest.fixture(scope="session")
def running_url(cluster, create_database):
    return cluster.url(create_database())


@pytest.fixture(scope="session")
def running(running_url, tmp_path_factory):
    """A site that tests share, with one worker, which was started on an empty database."""
    settings = {"result_extended": True, "accept_content": ["json", "pickle"]}
    with CelerySite(running_url, tmp_path_factory.mktemp("celery"), **settings) as site:
        site.worker = site.start_worker("--task-events", concurrency=2)
        yield site


@pytest.fixture(scope="session")
def ours(cluster, create_database, tmp_path_factory):
    """The like of `running`, with `pgflowq worker` and the tasks of `apps.features`."""
    settings = {"result_extended": True, "accept_content": ["json", "pickle", "msgpack"]}
    url = cluster.url(create_database())
    with CelerySite(url, tmp_path_factory.mktemp("celery"), **settings) as site:
        site.worker = site.start_our_worker("-E", app="tests.broker.apps.features", concurrency=2)
        yield site


@pytest.fixture
def connect(url):
    """Opens plain kombu connections with the given transport options."""
    with ExitStack() as connections:
        yield lambda **options: connections.enter_context(
            kombu.Connection(pgflowq_url(url), transport_options=options)
        )
