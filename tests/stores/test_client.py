"""`Client`, from threads and forked processes, alone and in an application's transaction."""

import gc
import logging
import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.harness import until, until_totals
from tests.postgres import PASSWORD, free_port
from tests.queues import eventually, record_when, result_of, serving
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Batch,
    FailRun,
    Tenants,
    current_run,
    open_store,
)
from trio_ambient.client import Client
from trio_ambient.queue.signals import SignalLimits
from trio_ambient.stores.queue import inbox

from .proxy import Proxy


async def echo(trigger):
    if trigger.payload == "fail":
        raise FailRun("as asked")
    if trigger.payload == "hang":
        await trio.sleep_forever()
    return trigger.payload


@asynccontextmanager
async def worker(location, handler=echo, **options):
    async with open_store(location) as store:
        async with serving(AmbientAgent.from_handler(handler, store=store, name="q", **options)):
            yield store


async def call(fn, *args, **options):
    return await trio.to_thread.run_sync(partial(fn, *args, **options))


@contextmanager
def refused(code):
    with pytest.raises(AmbientError) as raised:
        yield raised
    assert raised.value.code == code


def connect(location, **options):
    if location.startswith("postgresql:"):
        import psycopg

        return closing(psycopg.connect(location, **options))
    return closing(sqlite3.connect(location, check_same_thread=False, **options))


@pytest.fixture
def client(location):
    with Client(location) as client:
        yield client


async def test_a_run_is_submitted_followed_and_cancelled(location, client):
    early = client.submit("q", {"text": "é\0𝄞"})
    assert client.record(early).triggers[0].payload == {"text": "é\0𝄞"}
    async with worker(location) as store:
        assert await call(client.result, early) == {"text": "é\0𝄞"}
        assert await result_of(store.handle(client.submit("q", 2))) == 2
        with refused("run.dead") as raised:
            await call(client.result, client.submit("q", "fail"))
        assert "as asked" in str(raised.value)

        hung = client.submit("q", "hang")
        await until_totals(store.queue("q"), running=1)
        with pytest.raises(TimeoutError):
            await call(client.result, hung, timeout=timedelta(milliseconds=20))
        assert client.record(hung).status == "running"
        assert client.cancel(hung)
        with refused("run.cancelled"):
            await call(client.result, hung)
        assert not client.cancel(hung)


async def test_a_run_that_is_cancelled_before_any_worker_saw_it_never_starts(location, client):
    assert client.cancel(client.submit("q", "fail"))
    async with worker(location) as store:
        await call(client.result, client.submit("q", 1))
        assert [run.status for run in await store.runs()] == ["completed", "cancelled"]


async def test_runs_meet_the_workers_options(location, client):
    async def total(triggers):
        return sum(trigger.payload for trigger in triggers)

    runs = [client.submit("q", n) for n in (1, 2, 4, 8)]
    async with worker(location, total, batch=Batch(max_size=3), accept=lambda t: t.payload != 2):
        assert [await call(client.result, runs[n]) for n in (0, 2, 3)] == [13] * 3
        with refused("run.skipped"):
            await call(client.result, runs[1])


async def test_delay_at_and_priority(location, client):
    started = []

    async def note(trigger):
        started.append(trigger.payload)

    tomorrow = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    later = [client.submit("q", 0, at=tomorrow), client.submit("q", 0, delay=timedelta(days=1))]
    client.submit("q", "plain")
    client.submit("q", "urgent", priority=60)
    async with worker(location, note, max_concurrent_triggers=1):
        await until(lambda: len(started) == 2)
    assert started == ["urgent", "plain"]
    for run in later:
        assert abs(client.record(run).waiting_for.until - tomorrow) < timedelta(seconds=30)


async def test_a_repeated_id_leads_to_the_first_run(location, client):
    first = client.submit("q", 1, id="a")
    assert client.submit("q", 1, id="a") == first != client.submit("other", 3, id="a")
    changed = client.submit("q", 2, id="a")
    async with worker(location) as store:
        assert await call(client.result, first) == await call(client.result, changed) == 1
        assert client.submit("q", 4, id="a") == (await store.queue("q").submit(5, id="a")).id
        assert [run.id for run in await store.runs(queue="q")] == [first]


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_full_queue_refuses_at_once(location, client, in_transaction):
    async with worker(location, max_pending=3) as store:
        await result_of(await store.queue("q").submit(0))
    with connect(location) as connection:
        submit = partial(client.submit, "q", connection=connection if in_transaction else None)
        runs = [submit(n, id=str(n)) for n in range(3)]
        with refused("agent.ambient.queue_full"):
            submit(3, id="3")
        assert submit(0, id="0") == runs[0]
        connection.commit()
        client.cancel(runs[0])
        submit(3)
        with refused("agent.ambient.queue_full"):
            submit(4)


async def test_many_clients_keep_the_bounds_together(location):
    async with worker(location, max_pending=200, max_pending_bytes=10**6) as store:
        await result_of(await store.queue("q").submit(0))
    with Client(location) as one, Client(location) as other:
        one.submit("q", "x" * 600_000)
        with refused("agent.ambient.queue_full"):
            other.submit("q", "x" * 600_000)
        for n in range(199):
            (one, other)[n % 2].submit("q", n)
        for each in (one, other):
            with refused("agent.ambient.queue_full"):
                each.submit("q", "too many")


def test_finding_a_run_does_not_take_in_another_queue_s_whole_inbox(location, client):
    with connect(location) as connection:
        last = [client.submit("busy", n, connection=connection) for n in range(600)][-1]
        connection.commit()
        assert client.record(client.submit("quiet", 1)).queue == "quiet"
        [(left,)] = connection.execute("SELECT count(*) FROM ambient_inbox")
    assert left > 0
    assert client.record(last).triggers[0].payload == 599


def test_bad_arguments_are_refused_by_name(client):
    with pytest.raises(ValueError, match="queue's name"):
        client.submit("", 1)
    with pytest.raises(ValueError, match="time zone"):
        client.submit("q", 1, at=datetime(2030, 1, 1))
    with pytest.raises((AmbientError, ValueError), match="payload"):
        client.submit("q", object())
    with pytest.raises(TypeError, match=r"not a builtins\.str"):
        client.submit("q", 1, connection="shop.db")
    for method in (client.record, client.result, client.cancel):
        with refused("run.not_found"):
            method("nobody")
    client.close()
    with refused("store.closed"):
        client.submit("q", 1)


async def test_a_run_exists_only_if_the_transaction_commits(location, client):
    async with worker(location) as store:
        with connect(location) as connection:
            rolled_back = client.submit("q", "no", id="a", connection=connection)
            connection.rollback()
            committed = client.submit("q", "yes", id="a", connection=connection)
            with refused("run.not_found"):
                client.record(committed)
            connection.commit()
        await until_totals(store.queue("q"), completed=1)
        assert client.result(committed) == "yes"
        with refused("run.not_found"):
            client.record(rolled_back)


async def shipped(trigger):
    signal = await current_run().wait_for("shipped", timeout=trigger.payload)
    return signal and signal.payload


async def test_a_signal_is_sent_only_if_the_transaction_commits(location, client):
    async with worker(location, shipped) as store:
        run = client.submit("q", None)
        await record_when(store.handle(run), lambda record: record.status == "suspended")
        with connect(location) as connection:
            client.signal("q", "shipped", "no", connection=connection)
            connection.rollback()
            client.signal("q", "shipped", {"by": "é𝄞"}, connection=connection)
            connection.commit()
        assert await call(client.result, run, timeout=20) == {"by": "é𝄞"}


async def test_runs_and_signals_keep_their_order_while_no_worker_is_up(location, client):
    client.signal("q", "shipped", "too early", id="a")
    first = client.submit("q", 60)
    client.signal("q", "shipped", "a repeat", id="a")
    client.signal("q", "shipped", 1)
    second = client.submit("q", 60)
    client.signal("q", "shipped", 2)
    async with worker(location, shipped):
        assert [await call(client.result, run, timeout=20) for run in (first, second)] == [1, 2]


@pytest.mark.parametrize("as_trigger", [False, True])
async def test_a_signal_that_was_in_time_counts_though_no_worker_was_up(
    location, client, monkeypatch, as_trigger
):
    def send(name, **options):
        (client.submit if as_trigger else client.signal)("q", name, **options)

    async def wait(trigger):
        return await current_run().wait_for(trigger.payload, timeout=3) is not None

    monkeypatch.setattr(inbox, "_BYTES_AT_ONCE", 1)  # so a worker takes one row at a time
    async with open_store(location) as store:
        async with serving(AmbientAgent.from_handler(wait, store=store, name="q")) as ambient:
            handles = await ambient.submit_many(["in time", "late"])
            for handle in handles:
                await eventually(handle.steps)
            await ambient.drain()
    with connect(location) as connection:
        for name in ["for nobody"] * 40 + ["in time"]:
            send(name, connection=connection)
        connection.commit()
    await trio.sleep(3.1)
    send("late")
    async with worker(location, wait, signal=lambda trigger: trigger.payload):
        assert [await call(client.result, each.id, timeout=20) for each in handles] == [True, False]


async def test_a_signal_is_for_one_tenant(location, client):
    async def wait(trigger):
        return (await current_run().wait_for("shipped")).payload

    async with worker(location, wait, tenants=Tenants(lambda trigger: trigger.payload)) as store:
        runs = [client.submit("q", tenant) for tenant in ("a", 7)]
        await eventually(store.handle(runs[1]).steps)
        with pytest.raises(ValueError, match="needs a `tenant`"):
            client.signal("q", "shipped")
        for tenant in (7, "a"):
            client.signal("q", "shipped", f"to {tenant}", id="same", tenant=tenant)
        assert [await call(client.result, run, timeout=20) for run in runs] == ["to a", "to 7"]


async def test_signals_are_bounded_and_none_that_was_accepted_is_lost(location, monkeypatch):
    async def count(trigger):
        return [(await current_run().wait_for("tick")).payload for _ in range(4)]

    monkeypatch.setattr(inbox, "_SIGNAL_LIMITS", SignalLimits(3, 2**20))
    with Client(location) as client:
        run = client.submit("q", None)
        for n in range(3):
            client.signal("q", "tick", n)
        with refused("agent.ambient.queue_full"):
            client.signal("q", "tick", "refused")
        client.record(run)  # which takes in the inbox
        client.signal("q", "tick", 3)
        client.record(client.submit("other", None))
        with refused("agent.ambient.queue_full"):
            client.signal("q", "tick", "refused")
        async with worker(location, count):
            assert await call(client.result, run, timeout=20) == [0, 1, 2, 3]

        async def is_taken():
            with suppress(AmbientError):
                return client.signal("q", "tick") is None

        async with worker(location, count):  # it prunes as it starts
            await eventually(is_taken)


async def test_a_cancel_reaches_a_child_in_another_queue(location, client):
    async with open_store(location) as store:
        children = AmbientAgent.from_handler(echo, store=store, name="children")

        async def parent(trigger):
            await current_run().call("child", "hang", to=children)

        async with serving(AmbientAgent.from_handler(parent, store=store, name="q"), children):
            run = client.submit("q", None)
            await until_totals(store.queue("children"), running=1)
            await record_when(store.handle(run), lambda record: record.status == "suspended")
            assert client.cancel(run)
            with refused("run.cancelled"):
                await call(client.result, run, timeout=20)
            await until_totals(store.queue("children"), cancelled=1)


async def test_an_idle_worker_hears_of_a_commit(location, client):
    started = []

    async def note(trigger):
        started.append(trigger.payload)

    async with worker(location, note):
        with connect(location) as connection:
            for n in range(3):
                client.submit("q", n, connection=connection)
                connection.commit()
                await until(lambda n=n: n in started)


def test_the_connection_s_own_settings_do_not_matter(location, client):
    with connect(location) as connection:
        if isinstance(connection, sqlite3.Connection):
            connection.isolation_level, connection.text_factory = None, bytes
            connection.row_factory = lambda cursor, row: {"row": row}
        else:
            import psycopg

            connection.autocommit, connection.row_factory = True, psycopg.rows.dict_row
            connection.cursor_factory = psycopg.ClientCursor
            connection.execute("SET client_encoding = 'SQL_ASCII'")
        run = client.submit("q", "100% é?", id="50% ü?", connection=connection)
        assert client.submit("q", "100% é?", id="50% ü?", connection=connection) == run
    [trigger] = client.record(run).triggers
    assert (trigger.payload, trigger.id) == ("100% é?", "50% ü?")


def test_a_connection_to_another_database_is_named_as_the_cause(client):
    with closing(sqlite3.connect(":memory:")) as connection:
        with pytest.raises(sqlite3.OperationalError, match="must be an open connection to"):
            client.submit("q", 1, connection=connection)


@pytest.mark.parametrize("kind", ["Session", "scoped_session", "Connection", "raw_connection"])
def test_sqlalchemy_s_transactions(location, client, kind):
    sqlalchemy, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")
    is_url = location.startswith("postgresql:")
    url = location.replace(":", "+psycopg:", 1) if is_url else f"sqlite:///{location}"
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    make = {
        "Session": orm.sessionmaker(engine),
        "scoped_session": lambda: orm.scoped_session(orm.sessionmaker(engine)),
        "Connection": engine.connect,
        "raw_connection": engine.raw_connection,
    }
    with closing(make[kind]()) as connection:
        rolled_back = client.submit("q", "no", connection=connection)
        connection.rollback()
        committed = client.submit("q", "yes", connection=connection)
        connection.commit()
    assert client.record(committed).triggers[0].payload == "yes"
    with refused("run.not_found"):
        client.record(rolled_back)


async def test_an_open_transaction_on_postgres_holds_up_nobody(cluster):
    url = cluster.new_database()
    async with worker(url) as store:
        with Client(url) as client, connect(url) as slow, connect(url) as quick:
            first = client.submit("q", "slow", id="same", connection=slow)
            opened = time.monotonic()
            second = client.submit("q", "quick", id="same", connection=quick)
            quick.commit()
            assert await call(client.result, second, timeout=20) == "quick"
            while time.monotonic() < opened + 5:  # longer than the store's own timeouts
                assert await call(client.result, client.submit("q", 1), timeout=20) == 1
                assert await result_of(await store.queue("q").submit(2)) == 2
                await trio.sleep(0.5)
            slow.commit()
            assert await call(client.result, first, timeout=20) == "quick"
            assert await result_of(store.handle(first)) == "quick"


async def test_a_store_may_be_added_to_the_application_s_own_file(tmp_path):
    with connect(location := str(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (item TEXT)")
        with Client(location) as client, connection:
            connection.execute("INSERT INTO orders VALUES ('tea')")
            run = client.submit("q", "tea", connection=connection)
        async with worker(location) as store:
            assert await result_of(store.handle(run)) == "tea"
        assert connection.execute("SELECT item FROM orders").fetchall() == [("tea",)]


def test_a_transaction_on_sqlite_does_not_wait_for_a_thread_that_waits_for_it(tmp_path):
    with Client(location := str(tmp_path / "a.db")) as client, connect(location) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor() as pool:
            outside = pool.submit(client.submit, "q", "outside")
            time.sleep(0.05)  # it now holds the client's connection, and waits for the file
            client.submit("q", "inside", connection=connection)
            connection.commit()
            assert client.record(outside.result()).triggers[0].payload == "outside"


async def test_threads_share_a_client(location, client):
    def ask_all():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda n: client.result(client.submit("q", n)), range(100)))

    async with worker(location):
        assert await call(ask_all) == list(range(100))


FORKING = """
import ctypes, os, sys
from trio_ambient.client import Client

fork = os.fork if sys.argv[2] == "os" else ctypes.PyDLL(None).fork
client = Client(sys.argv[1])
client.submit("q", "before")
children = []
while len(children) < 3 and (child := fork()):
    children.append(child)
for n in range(20):
    client.record(client.submit("q", n))
if not child:
    client.close()
    os._exit(0)
assert [os.waitpid(each, 0)[1] for each in children] == [0, 0, 0]
client.submit("q", "after")
"""


@pytest.mark.parametrize("fork", ["os", "without Python's hooks"])
async def test_forked_processes_share_a_client(location, fork):
    await call(subprocess.run, [sys.executable, "-c", FORKING, location, fork], check=True)
    async with open_store(location) as store:
        assert (await store.queue("q").statistics()).pending == 82


def test_a_client_that_is_dropped_leaves_no_descriptor(location):
    gc.collect()
    before = len(list(Path("/dev/fd").iterdir()))
    for _ in range(3):
        Client(location).submit("q", 1)
    assert len(list(Path("/dev/fd").iterdir())) == before


def test_a_relative_path_holds_after_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client("later/a.db") as client:
        with refused("store.unavailable"):
            client.submit("q", 1)
        os.chdir(tmp_path.parent)
        (tmp_path / "later").mkdir()
        client.submit("q", 1)
    assert (tmp_path / "later/a.db").exists()


def test_a_store_that_is_away_is_named_without_its_password():
    pytest.importorskip("psycopg")
    with Client(f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/shop") as client:
        with refused("store.unavailable") as raised:
            client.submit("q", 1)
    assert "/shop" in str(raised.value) and PASSWORD not in f"{raised.value} {client!r}"


async def test_it_keeps_one_connection_and_rides_out_a_restart(cluster, caplog):
    caplog.set_level(logging.CRITICAL)
    url = cluster.new_database()

    def backends():
        with connect(url) as connection:
            theirs = "SELECT pid FROM pg_stat_activity WHERE application_name = 'the-client'"
            return connection.execute(theirs).fetchall()

    with Client(url + "?application_name=the-client") as client, ThreadPoolExecutor() as pool:
        [backend] = backends()
        run = client.submit("q", 1)
        assert client.record(run) and backends() == [backend]
        waiting = pool.submit(client.result, run, timeout=60)
        await trio.sleep(0.2)
        await call(cluster.stop)
        try:
            with refused("store.unavailable"):
                client.submit("q", 2)
        finally:
            with trio.move_on_after(60, shield=True):  # other tests need the cluster
                await call(cluster.start)
        async with worker(url):
            assert await call(waiting.result) == 1
        with connect(url) as connection:
            connection.execute("SELECT pg_terminate_backend(%s)", backends()[0])
        assert client.record(client.submit("q", 3))


async def test_a_submit_whose_reply_is_lost_queues_one_run(cluster, nursery):
    proxy, url = Proxy(cluster), cluster.new_database()
    with await call(Client, await proxy.start(nursery, url)) as client:
        proxy.cut_on = b"the-payload"
        run = await call(client.submit, "q", "the-payload")
    async with open_store(url) as store:
        assert (proxy.cuts, [each.id for each in await store.runs()]) == (1, [run])
