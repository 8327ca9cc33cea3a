"""Keeps the children from sharing the pooled connections that importing the app has opened.

Two processes that use one connection read each other's answers. The libraries keep no list of
their pools, so these are looked for among all objects, once, before the first fork.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

_pools_to_reopen: list[Any] = []


def empty_pools() -> None:
    """Close the connections of SQLAlchemy's, psycopg's and psycopg2's pools."""
    gc.unfreeze()  # Objects that the app has frozen would not be listed.
    for session in _instances("sqlalchemy.orm", "Session"):
        _release_connections(session)
    for engine in _instances("sqlalchemy.engine", "Engine"):
        if not _is_in_memory(engine.url):
            # An async connection can be closed only on its own event loop, which has ended.
            engine.dispose(close=not engine.dialect.is_async)
    for pool in _instances("psycopg2.pool", "AbstractConnectionPool"):
        while pool._pool:  # `closeall` would close the pool for good.
            pool._pool.pop().close()
    for pool in _instances("psycopg_pool", "ConnectionPool"):
        is_ours = type(pool).__module__.startswith("pgflowq.")  # It notices a fork by itself.
        if not pool.closed and not is_ours:
            pool.close()
            _pools_to_reopen.append(pool)


def reopen_pools() -> None:
    """Give psycopg's pools the threads and the connections of this child."""
    for pool in _pools_to_reopen:
        # The app holds this very object, and there is no public way to open it a second time.
        pool._opened = pool._growing = False
        pool._nconns = pool._nconns_min = pool.min_size
        pool.open()


def _instances(module: str, name: str) -> list[Any]:
    if module not in sys.modules:
        return []
    wanted = getattr(sys.modules[module], name)
    # Not `isinstance`, which would wake lazy proxies by asking for their `__class__`.
    return [each for each in gc.get_objects() if issubclass(type(each), wanted)]


def _release_connections(session: Any) -> None:
    """A session that has run a query keeps its connection until its transaction ends."""
    asyncio_extension = sys.modules.get("sqlalchemy.ext.asyncio")
    if not (asyncio_extension and asyncio_extension.async_session(session)):
        session.rollback()


def _is_in_memory(url: Any) -> bool:
    """Such a database would be lost with its connection, and a fork copies it safely."""
    if url.get_backend_name() == "sqlite" and not url.database:
        return True
    return ":memory:" in (url.database or "") or url.query.get("mode") == "memory"
