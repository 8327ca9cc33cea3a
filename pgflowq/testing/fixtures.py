"""pytest's fixtures. They import nothing and start nothing until a test asks for one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pgflowq.testing.databases import Server


@pytest.fixture(scope="session")
def _pgflowq_server() -> Iterator[Server]:
    from pgflowq.testing.databases import running_server

    with running_server() as server:
        yield server


@pytest.fixture
def pgflowq_database(_pgflowq_server: Server) -> Iterator[str]:
    """A pytest fixture that gives the test a new database with pgflowq's schema.

    During the test, every `App` uses this database in place of its own, and
    `PGFLOWQ_DATABASE_URL` names it for subprocesses. It is dropped when the test ends.

    The server is a private one, which is started once for the session from the machine's
    PostgreSQL programs. To use another, set `PGFLOWQ_TEST_SERVER_URL` to a URL whose role may
    create databases.

    Yields:
        The database's URL.

    Example:
        ```python
        def test_signing_up_sends_a_welcome(pgflowq_database):
            sign_up("ada@example.com")
            assert_enqueued(send_welcome)
        ```
    """
    from pgflowq.testing.databases import apps_using

    with _pgflowq_server.throwaway_database() as url, apps_using(url):
        yield url
