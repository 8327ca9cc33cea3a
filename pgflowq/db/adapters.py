"""The kinds of connection that can carry work in their caller's transaction.

Django, SQLAlchemy and psycopg2 are never imported here: whoever has one of their connections
has imported them already.
"""

from __future__ import annotations

import asyncio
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


class ConnectionAdapter(ABC):
    """Runs statements with `%s` placeholders on a connection of one kind."""

    way_to_begin: str

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @abstractmethod
    def commits_at_once(self) -> bool:
        """Whether a statement would be a transaction of its own. One that opens one would not."""

    @abstractmethod
    def destination(self) -> Hashable:
        """Equal for connections that lead to the same database, and known without asking it."""

    @abstractmethod
    def fetch(self, statement: str, params: Sequence[Any]) -> Rows: ...

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        return await asyncio.to_thread(self.fetch, statement, params)

    def carrier(self) -> ConnectionAdapter:
        return self

    async def acarrier(self) -> ConnectionAdapter:
        return self


class _Psycopg(ConnectionAdapter):
    way_to_begin = "`with connection.transaction():`"

    def commits_at_once(self) -> bool:
        is_idle = self.connection.info.transaction_status == TransactionStatus.IDLE
        return bool(is_idle and self.connection.autocommit)

    def destination(self) -> Hashable:
        return _address(self.connection)

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        cursor = psycopg.Cursor(self.connection, row_factory=tuple_row)
        with _cancelled_if_interrupted(self.connection), cursor:
            return cursor.execute(statement, params, prepare=False).fetchall()


class _AsyncPsycopg(_Psycopg):
    way_to_begin = "`async with connection.transaction():`"

    def carrier(self) -> ConnectionAdapter:
        raise _must_be_awaited(self.connection)

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        async with psycopg.AsyncCursor(self.connection, row_factory=tuple_row) as cursor:
            await cursor.execute(statement, params, prepare=False)
            return await cursor.fetchall()


class _Psycopg2(_Psycopg):
    # In autocommit, `with connection:` does not show until its first statement has run.
    way_to_begin = "a connection whose `autocommit` is False"

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        tuples = sys.modules["psycopg2.extensions"].cursor
        with self.connection.cursor(cursor_factory=tuples) as cursor:
            cursor.execute(statement, params)
            return list(cursor.fetchall())


class _Django(ConnectionAdapter):
    """Goes through Django's cursor, which refuses another thread and a broken atomic block."""

    way_to_begin = "`with django.db.transaction.atomic():`"

    def commits_at_once(self) -> bool:
        _require_postgresql(self.connection.vendor)
        return not self.connection.in_atomic_block and self.connection.get_autocommit()

    def destination(self) -> Hashable:
        return _address(self.connection.connection)

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        with self.connection.cursor() as cursor, _cancelled_if_interrupted(cursor.connection):
            cursor.execute(statement, params)
            return list(cursor.fetchall())

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        """An atomic block is sync, and async code inside it must go back to its thread."""
        fetch = sys.modules["asgiref.sync"].sync_to_async(self.fetch)
        rows: Rows = await fetch(statement, params)
        return rows


class _SqlAlchemy(ConnectionAdapter):
    way_to_begin = 'a connection or session whose isolation_level is not "AUTOCOMMIT"'

    def commits_at_once(self) -> bool:
        _require_postgresql(self.connection.dialect.name)
        return bool(self.connection.connection.dbapi_connection.autocommit)

    def destination(self) -> Hashable:
        return weakref.ref(self.connection.engine.pool)

    def fetch(self, statement: str, params: Sequence[Any]) -> Rows:
        if self.connection.dialect.paramstyle == "numeric_dollar":  # asyncpg
            statement %= tuple(f"${number}" for number in range(1, len(params) + 1))
        with _cancelled_if_interrupted(self.connection.connection.dbapi_connection):
            rows = self.connection.exec_driver_sql(statement, tuple(params))
            return [tuple(row) for row in rows]


class _AsyncSqlAlchemy(_SqlAlchemy):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection.sync_connection)
        self._facade = connection

    def carrier(self) -> ConnectionAdapter:
        raise _must_be_awaited(self._facade)

    async def afetch(self, statement: str, params: Sequence[Any]) -> Rows:
        rows: Rows = await self._facade.run_sync(lambda _: self.fetch(statement, params))
        return rows


class _Session:
    """Has another connection in each transaction, and begins one when it is asked for that."""

    def __init__(self, session: Any) -> None:
        self.session = session

    def carrier(self) -> ConnectionAdapter:
        return _SqlAlchemy(self.session.connection(_bind_arguments(self.session)))

    async def acarrier(self) -> ConnectionAdapter:
        return await asyncio.to_thread(self.carrier)


class _AsyncSession(_Session):
    def carrier(self) -> ConnectionAdapter:
        raise _must_be_awaited(self.session)

    async def acarrier(self) -> ConnectionAdapter:
        bind_arguments = _bind_arguments(self.session.sync_session)
        return _AsyncSqlAlchemy(await self.session.connection(bind_arguments))


Source = ConnectionAdapter | _Session

# A proxy or a scoped session stands for another one in each thread or task. We keep the caller's.
_SOURCES: Sequence[tuple[str, str, Callable[[Any], Source]]] = [
    ("psycopg", "Connection", _Psycopg),
    ("psycopg", "AsyncConnection", _AsyncPsycopg),
    ("psycopg2.extensions", "connection", _Psycopg2),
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


def source_of(connection: object) -> Source:
    """Where the carrier comes from for what a caller has passed as its connection."""
    for module, name, source in _SOURCES:
        if isinstance(connection, getattr(sys.modules.get(module), name, ())):
            return source(connection)
    raise TransactionError(
        f"This {type(connection).__name__} cannot carry work. Pass the connection that has the "
        "transaction: psycopg's, django.db.connection, or a SQLAlchemy Connection or Session."
    )


@contextmanager
def _cancelled_if_interrupted(connection: object) -> Iterator[None]:
    """End a statement in the middle of which a signal handler has raised, as for a time limit.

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
    """Which of its engines a session is to use. One with only `binds=` cannot say by itself."""
    try:
        session.get_bind()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        # The attribute is public from SQLAlchemy 2.1.
        by_model = session.binds if hasattr(session, "binds") else session._Session__binds
        binds = {bind for bind in by_model.values() if bind.dialect.name == "postgresql"}
        if len(binds) != 1:
            raise TransactionError(
                f"The session is bound to {len(binds)} PostgreSQL engines, so it is not clear "
                "which is to carry the work. Pass the connection of a model in pgflowq's "
                'database: session.connection(bind_arguments={"mapper": Model}).'
            ) from None
        return {"bind": binds.pop()}
    return {}


def _address(connection: Any) -> Hashable:
    info = connection.info
    return info.host, info.port, info.dbname


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise TransactionError(
            f"The connection is to {vendor}, not to pgflowq's PostgreSQL database, so the work "
            "cannot commit with it. Start the work after the commit."
        )


def _must_be_awaited(connection: object) -> TransactionError:
    return TransactionError(
        f"The transaction belongs to an {type(connection).__name__}, which a sync call cannot "
        "use. Write `await flow.astart(...)` or `await task.adelay(...)`."
    )
