"""Work commits and rolls back with an asyncpg connection."""

import asyncio
import json
from contextlib import asynccontextmanager

import asyncpg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

import pgflowq
from pgflowq import App, TransactionError
from tests.support.steering import AWKWARD, invoice_flow, runs_to_steer

app = App()


@app.task
def note(text: str) -> None: ...


invoice = invoice_flow(app)


@pytest.fixture(scope="module")
def url(module_url):
    app.configure(database_url=module_url)
    yield module_url
    app.close()


@pytest.fixture
def noted(sql):
    sql("delete from pgflowq.runs")
    return lambda: [t for (t,) in sql("select input ->> 'text' from pgflowq.runs order by 1")]


async def set_json_codecs(connection):
    for name in ("json", "jsonb"):
        await connection.set_type_codec(
            name, encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
        )


@asynccontextmanager
async def connected(url, kind="plain"):
    if kind == "pooled":
        pool = asyncpg.create_pool(url, min_size=1, init=set_json_codecs)
        async with pool, pool.acquire() as connection:
            yield connection
        return
    connection = await asyncpg.connect(url)
    try:
        if kind == "with codecs":
            await set_json_codecs(connection)
        yield connection
    finally:
        await connection.close()


@pytest.mark.parametrize("kind", ["plain", "with codecs", "pooled"])
def test_work_follows_the_transaction(kind, url, noted):
    async def scenario():
        async with connected(url, kind) as connection:
            with pytest.raises(ZeroDivisionError):
                async with connection.transaction():
                    await note.adelay("rolled back", connection=connection)
                    raise ZeroDivisionError
            async with connection.transaction():
                options = {"connection": connection, "idempotency_key": kind}
                run = await note.flow.astart({"text": AWKWARD}, **options)
                assert await note.flow.astart({"text": "again"}, **options) == run
                async with pgflowq.transaction(connection):
                    await asyncio.gather(*map(note.adelay, "abc"))
                assert noted() == []

    asyncio.run(scenario())
    assert noted() == [AWKWARD, "a", "b", "c"]


@pytest.mark.parametrize("kind", ["plain", "with codecs", "pooled"])
def test_steering_follows_the_transaction(kind, url):
    (signalled, cancelled, retried), happened = runs_to_steer(invoice)

    async def steer(connection):
        assert await signalled.asignal("paid", AWKWARD, connection=connection)
        assert await cancelled.acancel(connection=connection)
        await retried.aretry(connection=connection)

    async def scenario():
        async with connected(url, kind) as connection:
            with pytest.raises(ZeroDivisionError):
                async with connection.transaction():
                    await steer(connection)
                    raise ZeroDivisionError
            async with connection.transaction():
                await steer(connection)
                assert happened() == [False] * 3

    asyncio.run(scenario())
    assert happened() == [True] * 3


def test_a_codec_under_sqlalchemy_makes_no_difference(url, noted):
    async def scenario():
        address = url.replace("://", "+asyncpg://")
        async with create_async_engine(address, poolclass=sqlalchemy.NullPool).begin() as outer:
            await set_json_codecs((await outer.get_raw_connection()).driver_connection)
            await note.adelay(AWKWARD, connection=outer)

    asyncio.run(scenario())
    assert noted() == [AWKWARD]


def test_each_misuse_is_named(url, empty_url, noted):
    async def refused(connection, message):
        with pytest.raises(TransactionError, match=message):
            await note.adelay("never", connection=connection)

    async def scenario():
        async with asyncpg.create_pool(url, min_size=1) as pool:
            await refused(pool, "This Pool is no connection")
            async with pool.acquire() as connection:
                await refused(connection, r"Use `async with connection.transaction\(\):`")
                async with connection.transaction():
                    with pytest.raises(TransactionError, match="asyncpg connection, which a sync"):
                        note.delay("never", connection=connection)
                async with connection.transaction(readonly=True):
                    await refused(connection, "read-only transaction")
            await refused(connection, "released back to the pool")
        async with connected(empty_url) as elsewhere, elsewhere.transaction():
            await refused(elsewhere, "another database")

    asyncio.run(scenario())
    assert noted() == []
