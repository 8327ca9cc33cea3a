import psycopg
import pytest

from tests.payloads.app import app
from tests.support.workers import Worker

APP = "tests.payloads.app:app"


@pytest.fixture(scope="session")
def served_url(cluster, create_database, migrated_template):
    """A database with the default limits, and one worker that the tests share."""
    url = cluster.url(create_database(migrated_template))
    with Worker(APP, url, "-c", 1) as worker:
        worker.ready()
        yield url


@pytest.fixture
def served(served_url):
    """Points the app at the shared worker's database, and gives a connection to that."""
    app.configure(database_url=served_url)
    with psycopg.connect(served_url, autocommit=True) as connection:
        yield connection
    app.close()


@pytest.fixture
def set_limits(url, sql):
    """Changes the limits of the test's own database, and has the app read them afresh."""

    def change(**limits):
        for name, value in limits.items():
            sql(f"update pgflowq.settings set {name} = %s", value)
        app.configure(database_url=url)

    yield change
    app.close()
