"""Enqueueing inside the caller's own transaction."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pgflowq.db.adapters import ConnectionAdapter, source_of
from pgflowq.db.database import Database, Rows
from pgflowq.db.failures import ERRORS_BY_SQLSTATE
from pgflowq.db.statements import statements
from pgflowq.errors import PgflowqError, TransactionError

SQL = statements(__file__)

_innermost: ContextVar[transaction | None] = ContextVar("pgflowq_transaction", default=None)

_DRIVER_PACKAGES = {"psycopg", "psycopg2", "asyncpg", "pg8000", "sqlalchemy", "django"}

# The destinations that have proved to be each database.
_proven: weakref.WeakKeyDictionary[Database, set[Hashable]] = weakref.WeakKeyDictionary()


class CallerTransaction:
    """The open transaction of a connection that the caller owns."""

    def __init__(self, connection: object) -> None:
        self._source = source_of(connection)
        # Most async connections refuse a second statement while one is under way.
        self._turn = asyncio.Lock()
        if isinstance(self._source, ConnectionAdapter):
            _require_open(self._source)

    def fetch(self, database: Database, statement: str, params: Sequence[Any] = ()) -> Rows:
        """Run a statement that is meant for `database`."""
        with _caller_errors():
            carrier = self._source.carrier()
        if _needs_proof(carrier, database):
            ours = database.fetch(SQL["identity"])
            with _caller_errors():
                _prove(carrier, database, carrier.fetch(SQL["identity"], ()) == ours)
        with _caller_errors():
            return carrier.fetch(statement, params)

    async def afetch(self, database: Database, statement: str, params: Sequence[Any] = ()) -> Rows:
        async with self._turn:
            with _caller_errors():
                carrier = await self._source.acarrier()
            if _needs_proof(carrier, database):
                ours = await asyncio.to_thread(database.fetch, SQL["identity"])
                with _caller_errors():
                    _prove(carrier, database, await carrier.afetch(SQL["identity"], ()) == ours)
            with _caller_errors():
                return await carrier.afetch(statement, params)


class transaction:
    """Make every `start` and `delay` inside commit or roll back with `connection`.

    It serves `with` and `async with` alike, and neither begins nor ends the transaction.
    """

    def __init__(self, connection: object) -> None:
        self._connection = connection
        self._caller: CallerTransaction | None = None
        self._outer: transaction | None = None

    def __enter__(self) -> None:
        self._caller = CallerTransaction(self._connection)
        self._outer = _innermost.get()
        self._token = _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self._caller = None
        _innermost.reset(self._token)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def caller_transaction(connection: object = None) -> CallerTransaction | None:
    """The transaction of `connection`, or else of the enclosing `pgflowq.transaction`."""
    if connection is not None:
        return CallerTransaction(connection)
    # An asyncio task that outlives the block that it was created in still has it in its context.
    block = _innermost.get()
    while block and not block._caller:
        block = block._outer
    return block._caller if block else None


def _require_open(carrier: ConnectionAdapter) -> None:
    with _caller_errors():
        if carrier.commits_at_once():
            raise TransactionError(
                "The connection has no open transaction, so the work would commit at once. "
                f"Use {carrier.way_to_begin}."
            )


def _needs_proof(carrier: ConnectionAdapter, database: Database) -> bool:
    _require_open(carrier)
    with _caller_errors():
        return carrier.destination() not in _proven.get(database, ())


def _prove(carrier: ConnectionAdapter, database: Database, is_same: bool) -> None:
    if not is_same:
        raise TransactionError(
            "The connection is to another database than pgflowq's, so the work cannot commit "
            "with it. Give pgflowq that database's URL, or start the work after the commit."
        )
    _proven.setdefault(database, set()).add(carrier.destination())


@contextmanager
def _caller_errors() -> Iterator[None]:
    """Never raise a connection error: nothing may retry outside the caller's transaction."""
    try:
        yield
    except PgflowqError:
        raise
    except Exception as error:
        if not _comes_from_connection(error):
            raise
        # The driver's own error, under those of the ORM, which would quote the whole payload.
        cause: Any = error
        while cause.__cause__:
            cause = cause.__cause__
        sqlstate = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        said = str(cause)
        if sqlstate and hasattr(cause, "diag"):
            said = f"{cause.diag.message_primary} {cause.diag.message_hint or ''}"
        said = " ".join(said.split())
        if refusal := ERRORS_BY_SQLSTATE.get(sqlstate):
            raise refusal(said) from None
        raise TransactionError(f"The caller's transaction failed: {said}") from error


def _comes_from_connection(error: Exception) -> bool:
    """A signal handler may raise in the middle of a statement too, as for a soft time limit."""
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return isinstance(error, OSError | UnicodeError) or not packages.isdisjoint(_DRIVER_PACKAGES)
