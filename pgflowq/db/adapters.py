"""One interface to the kinds of connection that `pgflowq.transaction` accepts.

Django, SQLAlchemy, asyncpg and psycopg2 are never imported here: whoever has one of their
connections has imported them already.
"""

from __future__ import annotations

import asyncio
import re
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
import psycopg.generators
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from pgflowq.db.database import Rows
from pgflowq.errors import TransactionError

Address = tuple[str, int, str]
"""A host, a port and the name of a database."""


class ConnectionAdapter(ABC):
    """Runs statements with `%s` placeholders on a connection of one kind."""

    how_to_begin: str
    """How a user opens a transaction on this kind of connection, for an error message."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @abstractmethod
    def commits_at_once(self) -> bool:
        """Whether the connection is in autocommit mode and has no open transaction."""

    def destination(self) -> Hashable:
        """A key that connections share only if they lead to one database. It takes no query."""
        return self.address()

    def address(self) -> Address | None:
        """What the driver has connected to, if it says."""
        return _address(self.connection)

    @abstractmethod
    def fetch(self, statement: str, params: Sequence[Any]) -> Rows: ...

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        return await asyncio.to_thread(self.fetch, statement, params)

    def resolve(self) -> ConnectionAdapter:
        """The adapter for a sync statement. Only a SQLAlchemy session has to look for it."""
        return self

    async def aresolve(self) -> ConnectionAdapter:
        return self


class _Psycopg(ConnectionAdapter):
    how_to_begin = "`with connection.transaction():`"

    def commits_at_once(self) -> bool:
        is_idle = self.connection.info.transaction_status == TransactionStatus.IDLE
        return bool(is_idle and self.connection.autocommit)

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        cursor = psycopg.Cursor(self.connection, row_factory=tuple_row)
        with _cancelled_if_interrupted(self.connection), cursor:
            return cursor.execute(statement, params, prepare=False).fetchall()


class _AsyncPsycopg(_Psycopg):
    how_to_begin = "`async with connection.transaction():`"

    def resolve(self) -> ConnectionAdapter:
        raise _must_be_awaited(type(self.connection).__name__)

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        async with psycopg.AsyncCursor(self.connection, row_factory=tuple_row) as cursor:
            await cursor.execute(statement, params, prepare=False)
            return await cursor.fetchall()


class _Psycopg2(_Psycopg):
    # In autocommit, `with connection:` does not show until its first statement has run.
    how_to_begin = "a connection whose `autocommit` is False"

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        tuples = sys.modules["psycopg2.extensions"].cursor
        with self.connection.cursor(cursor_factory=tuples) as cursor:
            cursor.execute(statement, params)
            return list(cursor.fetchall())


class _Asyncpg(ConnectionAdapter):
    how_to_begin = "`async with connection.transaction():`"

    def commits_at_once(self) -> bool:
        return not self.connection.is_in_transaction()

    def address(self) -> Address:
        # asyncpg has no public way to say where a connection leads. A socket is given by its path.
        place = self.connection._addr
        host, port = place.rsplit("/.s.PGSQL.", 1) if isinstance(place, str) else place
        return host, int(port), self.connection._params.database

    def resolve(self) -> ConnectionAdapter:
        raise _must_be_awaited("asyncpg connection")

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        return self.resolve().fetch(statement, params)

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        rows = await self.connection.fetch(_for_asyncpg(statement, len(params)), *params)
        return [tuple(row) for row in rows]


class _Django(ConnectionAdapter):
    """Goes through Django's cursor, which refuses another thread and a broken atomic block."""

    how_to_begin = "`with django.db.transaction.atomic():`"

    def commits_at_once(self) -> bool:
        _require_postgresql(self.connection.vendor)
        return not self.connection.in_atomic_block and self.connection.get_autocommit()

    def address(self) -> Address:
        return _address(self.connection.connection)

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        with self.connection.cursor() as cursor, _cancelled_if_interrupted(cursor.connection):
            cursor.execute(statement, params)
            return list(cursor.fetchall())

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        """Run on the thread of the atomic block, which is always sync code."""
        fetch = sys.modules["asgiref.sync"].sync_to_async(self.fetch)
        rows: Rows = await fetch(statement, params)
        return rows


class _SqlAlchemy(ConnectionAdapter):
    how_to_begin = 'a connection or session whose isolation_level is not "AUTOCOMMIT"'

    def commits_at_once(self) -> bool:
        _require_postgresql(self.connection.dialect.name)
        return bool(self.connection.connection.dbapi_connection.autocommit)

    def destination(self) -> Hashable:
        return weakref.ref(self.connection.engine.pool)

    def address(self) -> Address | None:
        with suppress(TransactionError):  # It has a driver of another kind, such as pg8000.
            driver = adapt(self.connection.connection.driver_connection)
            assert isinstance(driver, ConnectionAdapter)
            return driver.address()
        return None

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        if self.connection.dialect.paramstyle == "numeric_dollar":  # asyncpg
            statement = _for_asyncpg(statement, len(params))
        with _cancelled_if_interrupted(self.connection.connection.dbapi_connection):
            rows = self.connection.exec_driver_sql(statement, tuple(params))
            return [tuple(row) for row in rows]


class _AsyncSqlAlchemy(_SqlAlchemy):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection.sync_connection)
        self._async_connection = connection

    def resolve(self) -> ConnectionAdapter:
        raise _must_be_awaited(type(self._async_connection).__name__)

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        rows: Rows = await self._async_connection.run_sync(lambda _: self.fetch(statement, params))
        return rows


class _Session:
    """A SQLAlchemy session, which has a different connection in each of its transactions."""

    def __init__(self, session: Any) -> None:
        self.session = session

    def resolve(self) -> ConnectionAdapter:
        return _SqlAlchemy(self.session.connection(_bind_arguments(self.session)))

    async def aresolve(self) -> ConnectionAdapter:
        return await asyncio.to_thread(self.resolve)


class _AsyncSession(_Session):
    def resolve(self) -> ConnectionAdapter:
        raise _must_be_awaited(type(self.session).__name__)

    async def aresolve(self) -> ConnectionAdapter:
        bind_arguments = _bind_arguments(self.session.sync_session)
        return _AsyncSqlAlchemy(await self.session.connection(bind_arguments))


# A proxy or a scoped session stands for a different object in each thread or task, so it is
# resolved at once, to that of the caller.
_ADAPTERS: Sequence[tuple[str, str, Callable[[Any], ConnectionAdapter | _Session]]] = [
    ("psycopg", "Connection", _Psycopg),
    ("psycopg", "AsyncConnection", _AsyncPsycopg),
    ("psycopg2.extensions", "connection", _Psycopg2),
    ("asyncpg", "Connection", _Asyncpg),  # What a pool lends out counts as one too.
    ("django.db.backends.base.base", "BaseDatabaseWrapper", _Django),
    (
        "django.utils.connection",
        "ConnectionProxy",
        lambda proxy: _Django(sys.modules["django.db"].connections[proxy.alias]),
    ),
    ("sqlalchemy.engine", "Connection", _SqlAlchemy),
    ("sqlalchemy.orm", "Session", _Session),
    ("sqlalchemy.orm", "scoped_session", lambda scoped: _Session(scoped())),
    ("sqlalchemy.ext.asyncio", "AsyncConnection", _AsyncSqlAlchemy),
    ("sqlalchemy.ext.asyncio", "AsyncSession", _AsyncSession),
    ("sqlalchemy.ext.asyncio", "async_scoped_session", lambda scoped: _AsyncSession(scoped())),
]


def adapt(connection: object) -> ConnectionAdapter | _Session:
    """Wrap what a caller has passed as its connection."""
    for module, name, wrap in _ADAPTERS:
        if isinstance(connection, getattr(sys.modules.get(module), name, ())):
            return wrap(connection)
    raise TransactionError(
        f"This {type(connection).__name__} is no connection. Pass the one that has the "
        "transaction: psycopg's, asyncpg's, django.db.connection, or a SQLAlchemy Connection or "
        "Session."
    )


@contextmanager
def _cancelled_if_interrupted(connection: object) -> Iterator[None]:
    """Cancel the running statement if a signal handler raises, as it does for a time limit.

    psycopg would leave it running, and the failure of the caller's rollback would hide the cause.
    """
    try:
        yield
    except Exception:
        if isinstance(connection, psycopg.Connection):
            with suppress(psycopg.Error):
                if connection.info.transaction_status == TransactionStatus.ACTIVE:
                    connection.cancel_safe(timeout=5)
                    connection.wait(psycopg.generators.execute(connection.pgconn))
        raise


def _bind_arguments(session: Any) -> dict[str, Any]:
    """Choose the engine for a session that has only `binds=`, and so no default engine."""
    try:
        session.get_bind()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        # The attribute is public from SQLAlchemy 2.1.
        by_model = session.binds if hasattr(session, "binds") else session._Session__binds
        binds = {bind for bind in by_model.values() if bind.dialect.name == "postgresql"}
        if len(binds) != 1:
            raise TransactionError(
                f"The session is bound to {len(binds)} PostgreSQL engines, so it is not clear "
                "which of them to use. Pass the connection of a model in pgflowq's "
                'database: session.connection(bind_arguments={"mapper": Model}).'
            ) from None
        return {"bind": binds.pop()}
    return {}


def _for_asyncpg(statement: str, param_count: int) -> str:
    """Number the placeholders, and send JSON as text, which a user's codec would encode again."""
    statement = re.sub(r"%s(?=::jsonb?\b(\[\])?)", r"%s::text\1", statement)
    return statement % tuple(f"${number}" for number in range(1, param_count + 1))


def _address(connection: Any) -> Address:
    info = connection.info
    return info.host, info.port, info.dbname


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise TransactionError(
            f"The connection is to {vendor}, not to pgflowq's PostgreSQL database, so the work "
            "cannot commit with it. Start the work after the commit."
        )


def _must_be_awaited(kind: str) -> TransactionError:
    return TransactionError(
        f"The transaction belongs to an {kind}, which a sync call cannot "
        "use. Write its async twin, such as `await task.adelay(...)` or `await run.acancel()`."
    )
