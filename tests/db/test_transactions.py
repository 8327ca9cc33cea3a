"""Work commits and rolls back with the caller's connection, of whatever kind."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

import celery
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from billiard.pool import soft_timeout_sighandler
from celery.exceptions import SoftTimeLimitExceeded
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, create_async_engine
from sqlalchemy.orm import Session, scoped_session

import pgflowq
from pgflowq import App, DefinitionError, PayloadError, RunStateError, TransactionError
from tests.support.celery_site import pgflowq_url
from tests.support.steering import AWKWARD, invoice_flow, runs_to_steer
from tests.support.waiting import wait_until_blocked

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
    """The texts that this test has committed."""
    sql("delete from pgflowq.runs")
    return lambda: [t for (t,) in sql("select input ->> 'text' from pgflowq.runs order by 1")]


def engine_for(url, driver, create=sqlalchemy.create_engine, **options):
    return create(url.replace("://", f"+{driver}://"), poolclass=sqlalchemy.NullPool, **options)


def open_sync(kind, url, autocommit=False):
    driver, _, wrapper = kind.partition(" ")
    if kind == "psycopg":
        return psycopg.connect(url, autocommit=autocommit, row_factory=dict_row)
    if kind == "psycopg2":
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
        connection.autocommit = autocommit
        return connection
    engine = engine_for(url, driver, **({"isolation_level": "AUTOCOMMIT"} if autocommit else {}))
    if wrapper == "connection":
        return engine.connect()
    return Session(engine) if wrapper == "session" else scoped_session(lambda: Session(engine))


@asynccontextmanager
async def open_async(kind, url, autocommit=False):
    driver, _, wrapper = kind.partition(" ")
    if kind == "psycopg":
        connection = await psycopg.AsyncConnection.connect(url, autocommit=autocommit)
    else:
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = engine_for(url, driver, create_async_engine, **options)
        if wrapper == "connection":
            connection = await engine.connect()
        elif wrapper == "session":
            connection = AsyncSession(engine)
        else:
            connection = async_scoped_session(lambda: AsyncSession(engine), asyncio.current_task)
    try:
        yield connection
    finally:
        await connection.close()


sync_kinds = pytest.mark.parametrize(
    "kind",
    [
        *["psycopg", "psycopg connection", "psycopg session", "psycopg scoped"],
        *["psycopg2", "psycopg2 connection", "psycopg2 session"],
    ],
)
async_kinds = pytest.mark.parametrize(
    "kind",
    [
        *["psycopg", "psycopg connection", "psycopg session"],
        *["asyncpg connection", "asyncpg session", "asyncpg scoped"],
    ],
)


@sync_kinds
def test_work_follows_a_sync_transaction(kind, url, noted):
    with closing(open_sync(kind, url)) as connection:
        with pgflowq.transaction(connection):
            note.delay("rolled back")
            asyncio.run(note.adelay("rolled back too"))
        connection.rollback()
        run = note.apply_async([AWKWARD], connection=connection, idempotency_key=kind)
        assert note.apply_async(["again"], connection=connection, idempotency_key=kind) == run
        asyncio.run(note.flow.astart({"text": "awaited"}, connection=connection))
        assert noted() == []
        connection.commit()
    assert noted() == [AWKWARD, "awaited"]
    assert run.status() == "started"


@async_kinds
def test_work_follows_an_async_transaction(kind, url, noted):
    async def scenario():
        async with open_async(kind, url) as connection:
            with pgflowq.transaction(connection):
                await note.adelay("rolled back")
            await connection.rollback()
            run = await note.flow.astart({"text": AWKWARD}, connection=connection)
            async with pgflowq.transaction(connection):
                await asyncio.gather(*map(note.adelay, "abc"))
            assert noted() == []
            await connection.commit()
            return run

    assert asyncio.run(scenario()).status() == "started"
    assert noted() == [AWKWARD, "a", "b", "c"]


@sync_kinds
def test_steering_follows_a_sync_transaction(kind, url):
    (signalled, cancelled, retried), happened = runs_to_steer(invoice)
    with closing(open_sync(kind, url)) as connection:
        with pgflowq.transaction(connection):
            assert signalled.signal("paid", AWKWARD) and cancelled.cancel()
            retried.retry()
        connection.rollback()
        assert happened() == [False] * 3
        assert signalled.signal("paid", AWKWARD, connection=connection)
        assert cancelled.cancel(connection=connection)
        retried.retry(latest=True, connection=connection)
        with pytest.raises(RunStateError, match="is started"):  # It does not abort the transaction.
            retried.retry(connection=connection)
        assert happened() == [False] * 3
        connection.commit()
    assert happened() == [True] * 3


@async_kinds
def test_steering_follows_an_async_transaction(kind, url):
    (signalled, cancelled, retried), happened = runs_to_steer(invoice)

    async def scenario():
        async with open_async(kind, url) as connection:
            async with pgflowq.transaction(connection):
                await asyncio.gather(
                    signalled.asignal("paid", AWKWARD), cancelled.acancel(), retried.aretry()
                )
            await connection.rollback()
            assert await signalled.asignal("paid", AWKWARD, connection=connection)
            assert await cancelled.acancel(connection=connection)
            await retried.aretry(connection=connection)
            assert happened() == [False] * 3
            await connection.commit()

    asyncio.run(scenario())
    assert happened() == [True] * 3


def test_a_run_can_be_signalled_in_the_transaction_that_starts_it(url):
    with closing(open_sync("psycopg", url)) as connection, pgflowq.transaction(connection):
        run = invoice.start({})
        with pytest.raises(PayloadError, match='step "book" cannot take it'):
            run.signal("paid", [])
        assert run.signal("paid", "by card")
        connection.commit()
    assert run.steps()["paid"].output == "by card"


@pytest.mark.parametrize("kind", ["psycopg", "psycopg2", "psycopg session"])
def test_bulk_actions_follow_a_transaction(kind, url):
    labels = {"customer": kind}
    committed = invoice.start(labels)
    with closing(open_sync(kind, url)) as connection:
        with pgflowq.transaction(connection):
            invoice.start(labels)
            assert app.cancel_runs(labels=labels) == 2
            assert app.retry_runs(status="cancelled", labels=labels) == 2
            assert app.cancel_runs(labels=labels) == 2
        connection.rollback()
        assert app.cancel_runs(labels=labels, connection=connection) == 1
        assert committed.status() == "started"
        connection.commit()
    assert committed.status() == "cancelled"
    assert app.retry_runs(labels=labels) == 0, "Nobody has asked for cancelled runs."


@sync_kinds
def test_celery_follows_a_sync_transaction(kind, url, sql):
    queue = f"celery_{kind.replace(' ', '_')}"
    site = celery.Celery(broker=pgflowq_url(url), set_as_current=False, fixups=[])
    with site, closing(open_sync(kind, url)) as connection, pgflowq.transaction(connection):
        site.send_task("lost", queue=queue)
        connection.rollback()
        site.send_task("kept", [AWKWARD], queue=queue, countdown=60)
        assert sql(f"select 1 from pgmq.q_{queue}") == []
        connection.commit()
    assert sql(f"select message #>> '{{headers,task}}' from pgmq.q_{queue}") == [("kept",)]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_celery_follows_an_async_session_through_run_sync(driver, url, sql):
    site = celery.Celery(broker=pgflowq_url(url), set_as_current=False, fixups=[])

    def send(session, name):
        with pgflowq.transaction(session):
            site.send_task(name, [AWKWARD], queue=driver, countdown=60)

    async def scenario():
        async with open_async(f"{driver} session", url) as session:
            await session.run_sync(send, "lost")
            await session.rollback()
            await session.run_sync(send, "kept")
            await session.commit()

    with site:
        asyncio.run(scenario())
    assert sql(f"select message #>> '{{headers,task}}' from pgmq.q_{driver}") == [("kept",)]


@sync_kinds
def test_autocommit_is_no_transaction(kind, url, noted):
    with (
        closing(open_sync(kind, url, autocommit=True)) as connection,
        pytest.raises(TransactionError, match="no open transaction"),
    ):
        note.apply_async(["never"], connection=connection)
    assert noted() == []


@async_kinds
def test_async_connections_refuse_autocommit_and_sync_calls(kind, url, noted):
    async def scenario():
        async with open_async(kind, url, autocommit=True) as connection:
            with pytest.raises(TransactionError, match="no open transaction"):
                await note.flow.astart({"text": "never"}, connection=connection)
        async with open_async(kind, url) as connection, pgflowq.transaction(connection):
            with pytest.raises(TransactionError, match=r"await task\.adelay"):
                note.delay("never")

    asyncio.run(scenario())
    assert noted() == []


def test_a_transaction_that_has_ended_inside_the_block_is_an_error(url, noted):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("begin")
        with pgflowq.transaction(connection):
            note.delay("kept")
            connection.execute("commit")
            with pytest.raises(TransactionError, match="no open transaction"):
                note.delay("never")
    assert noted() == ["kept"]


def test_a_session_can_begin_inside_the_block_and_roll_back_to_a_savepoint(url, noted):
    with Session(engine_for(url, "psycopg")) as session, pgflowq.transaction(session):  # noqa: SIM117
        with session.begin():
            note.delay("kept")
            savepoint = session.begin_nested()
            note.delay("rolled back")
            savepoint.rollback()
    assert noted() == ["kept"]


def test_a_task_that_outlives_the_block_is_outside_it(url, noted):
    async def scenario():
        async with open_async("asyncpg session", url) as session, pgflowq.transaction(session):
            later = asyncio.create_task(after(block_ended := asyncio.Event()))
        block_ended.set()
        await later

    async def after(event):
        await event.wait()
        await note.adelay("on its own")

    asyncio.run(scenario())
    assert noted() == ["on its own"]


@pytest.mark.parametrize("kind", ["psycopg", "psycopg2 session"])
def test_another_database_is_refused_and_its_transaction_is_unharmed(kind, url, cluster):
    with closing(open_sync(kind, cluster.url())) as connection:
        for _ in range(2):
            with pytest.raises(TransactionError, match="another database"):
                note.apply_async(["never"], connection=connection)


def test_the_database_is_checked_once_for_all_connections_of_an_engine(url):
    # With pgflowq's own spelling of the address, there would be nothing to check.
    engine, statements = engine_for(url.replace("127.0.0.1", "localhost"), "psycopg"), []
    sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    for _ in range(3):
        with Session(engine) as session:
            note.apply_async(["counted"], connection=session)
    assert sum("current_database()" in statement for statement in statements) == 1


@pytest.mark.parametrize("kind", ["psycopg", "psycopg2", "psycopg2 session"])
def test_errors_name_the_cause_without_the_payload(kind, url):
    with closing(open_sync(kind, f"{url}?options=-cdefault_transaction_read_only%3Don")) as reader:
        with pytest.raises(TransactionError, match="read-only transaction") as raised:
            note.apply_async(["confidential"], connection=reader)
        assert "confidential" not in str(raised.value)


def test_the_engines_refusals_keep_their_type_under_asyncpg(url):
    async def scenario():
        engine = engine_for(url, "asyncpg", create_async_engine, isolation_level="REPEATABLE READ")
        async with engine.connect() as connection:
            await connection.exec_driver_sql("select 1")
            await app.task(name="newer")(lambda: None).flow.astart({}, connection=connection)

    with pytest.raises(DefinitionError, match="Run the transaction again"):
        asyncio.run(scenario())


def test_the_advice_for_psycopg2_in_autocommit_works(url, noted):
    with closing(open_sync("psycopg2", url, autocommit=True)) as connection:
        with pytest.raises(TransactionError, match="`autocommit` is False"):
            note.apply_async(["never"], connection=connection)
        connection.autocommit = False
        with connection:
            note.apply_async(["advised"], connection=connection)
    assert noted() == ["advised"]


def binds_to(*engines):
    return {sqlalchemy.Table("t", sqlalchemy.MetaData()): engine for engine in engines}


def test_a_session_with_binds_uses_its_postgresql_engine(url, noted):
    async def start_async():
        engine = engine_for(url, "asyncpg", create_async_engine)
        async with AsyncSession(binds=binds_to(engine)) as session, session.begin():
            await note.flow.astart({"text": "async"}, connection=session)

    ours = engine_for(url, "psycopg")
    with Session(binds=binds_to(ours, ours, sqlalchemy.create_engine("sqlite://"))) as session:
        note.apply_async(["rolled back"], connection=session)
        session.rollback()
        note.apply_async(["sync"], connection=session)
        session.commit()
    asyncio.run(start_async())
    assert noted() == ["async", "sync"]


def test_a_session_with_several_postgresql_engines_is_asked_to_choose(url, noted):
    binds = binds_to(engine_for(url, "psycopg"), engine_for(url, "psycopg"))
    with Session(binds=binds) as session, session.begin():
        with pytest.raises(TransactionError, match=r"2 PostgreSQL engines.*bind_arguments"):
            note.apply_async(["never"], connection=session)
        chosen = session.connection(bind_arguments={"clause": next(iter(binds))})
        note.apply_async(["chosen"], connection=chosen)
    assert noted() == ["chosen"]


@pytest.mark.parametrize("kind", ["psycopg", "psycopg session"])
def test_a_soft_time_limit_during_a_publish_reaches_the_task(kind, url, sql):
    def strike_once_blocked():
        wait_until_blocked(sql)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    queue = f"limited_{kind.replace(' ', '_')}"
    before = signal.signal(signal.SIGUSR1, soft_timeout_sighandler)
    with celery.Celery(broker=pgflowq_url(url), set_as_current=False) as site:
        site.send_task("first", queue=queue)
        with psycopg.connect(url) as rival, ThreadPoolExecutor() as threads:
            rival.execute(f"lock pgmq.q_{queue}")
            threads.submit(strike_once_blocked)
            with (
                pytest.raises(SoftTimeLimitExceeded),
                open_sync(kind, url) as connection,
                pgflowq.transaction(connection),
            ):
                site.send_task("second", queue=queue)
    signal.signal(signal.SIGUSR1, before)
    assert sql(f"select count(*) from pgmq.q_{queue}") == [(1,)]


def test_what_is_no_postgresql_connection_is_refused(url):
    with pytest.raises(TransactionError, match="This Engine is no connection"):
        note.apply_async(["never"], connection=engine_for(url, "psycopg"))
    with (
        Session(sqlalchemy.create_engine("sqlite://")) as session,
        pytest.raises(TransactionError, match="is to sqlite"),
    ):
        note.apply_async(["never"], connection=session)


@pytest.mark.slow
def test_no_framework_is_imported_for_those_who_use_none(url):
    program = f"""if True:
        import sys, psycopg, pgflowq, pgflowq.worker.supervisor
        with psycopg.connect({url!r}) as connection, pgflowq.transaction(connection):
            pgflowq.App({url!r}).task(name="plain")(lambda: None).delay()
        print(*{{"django", "sqlalchemy", "psycopg2", "asgiref"}} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
