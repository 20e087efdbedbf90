"""Servers, networks and settings that PostgreSQL is really found behind."""

import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.harness import until
from tests.postgres import PASSWORD, free_port
from tests.queues import result_of, serving
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Budget,
    FunctionAgent,
    LlmAgent,
    Usage,
    open_store,
    values,
)
from trio_ambient.testing import ScriptedModel

from .proxy import Proxy

ODD = "é 漢 😀 \0\ud83d"


@pytest.fixture
def driver(cluster, monkeypatch):
    """The driver's module, with its deadlines cut short."""
    from trio_ambient.stores.drivers import postgres

    for name, seconds in {"SETUP": 0.5, "SILENCE": 1.0, "PING_EVERY": 0.2}.items():
        monkeypatch.setattr(postgres, f"{name}_SECONDS", seconds)
    return postgres


def execute(url, *statements):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def database_of(url):
    return url.rpartition("/")[2]


def disconnect_all(cluster, url):
    who = f"pg_stat_activity WHERE datname = '{database_of(url)}'"
    execute(cluster.url(), f"SELECT pg_terminate_backend(pid) FROM {who}")


async def echo(ctx):
    ctx.state[ODD] = ODD
    return ctx.trigger.payload


@asynccontextmanager
async def worker(url, **options):
    async with open_store(url) as store, trio.open_nursery() as nursery:
        ambient = AmbientAgent.from_agent(FunctionAgent("q", echo), store=store, **options)
        await nursery.start(ambient.run)
        ambient.store = store
        yield ambient
        nursery.cancel_scope.cancel()


async def round_trip(queue, payload="ping"):
    with trio.fail_after(30):
        assert await (await queue.submit(payload)).result() == payload


@pytest.mark.parametrize("silence_on", [b"set_config", b"LISTEN", b"COMMIT", None])
async def test_a_connection_that_goes_silent_at_any_stage_is_replaced(
    cluster, driver, nursery, silence_on
):
    url, proxy = cluster.new_database(), Proxy(cluster)
    async with worker(await proxy.start(nursery, url)) as ambient, open_store(url) as other:
        await round_trip(ambient)
        if silence_on is None:
            proxy.silence_all()
        else:
            proxy.silence_on = silence_on
            await trio.to_thread.run_sync(disconnect_all, cluster, url)
            await proxy.silenced.wait()
        await round_trip(ambient)
        # Only the listener can tell this process that another has ended a run.
        handle = await ambient.submit("never", delay=3600)
        async with trio.open_nursery() as both:
            both.start_soon(other.handle(handle.id).cancel)
            with trio.fail_after(30), pytest.raises(AmbientError, match="cancelled"):
                await handle.result()


@pytest.mark.parametrize("silence_on", [b"to_regclass", b"CREATE TABLE IF NOT EXISTS ambient_runs"])
async def test_a_replica_that_freezes_while_opening_keeps_no_other_out(
    cluster, nursery, silence_on
):
    url, proxy = cluster.new_database(), Proxy(cluster)
    proxy.silence_on = silence_on

    async def frozen(through_proxy):
        with suppress(AmbientError):
            async with open_store(through_proxy):
                pytest.fail("it opened")

    async with trio.open_nursery() as opening:
        opening.start_soon(frozen, await proxy.start(nursery, url))
        await proxy.silenced.wait()
        async with worker(url) as ambient:
            await round_trip(ambient)
        opening.cancel_scope.cancel()


async def test_a_spell_without_free_descriptors_is_ridden_out(cluster, caplog):
    import psycopg

    url, limits = cluster.new_database(), resource.getrlimit(resource.RLIMIT_NOFILE)
    async with worker(url) as ambient:
        with psycopg.connect(cluster.url(), autocommit=True) as admin, ExitStack() as stack:
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            who = f"pg_stat_activity WHERE datname = '{database_of(url)}'"
            admin.execute(f"SELECT pg_terminate_backend(pid) FROM {who}")
            with trio.move_on_after(0.5) as waited:
                await until(lambda: "is unavailable" in caplog.text)
                await ambient.submit("waits")
        assert waited.cancelled_caught
        await round_trip(ambient)


async def test_it_recovers_from_a_spell_in_which_the_server_is_read_only(cluster, caplog):
    url = cluster.new_database()
    alter = f"ALTER DATABASE {database_of(url)} SET default_transaction_read_only ="
    async with worker(url) as ambient, trio.open_nursery() as nursery:
        await round_trip(ambient)
        execute(cluster.url(), f"{alter} on")
        disconnect_all(cluster, url)
        nursery.start_soon(round_trip, ambient)
        await until(lambda: "is unavailable" in caplog.text)
        await trio.sleep(0.3)  # long enough to have connected again, read-only
        assert nursery.child_tasks
        execute(cluster.url(), f"{alter} off")


@pytest.mark.parametrize(("servers", "ours"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_commits_are_synced_whatever_the_server_s_default(cluster, servers, ours):
    url = cluster.new_database()
    execute(url, f"ALTER DATABASE {database_of(url)} SET synchronous_commit = {servers}")
    async with open_store(url) as store:
        setting = "SELECT current_setting('synchronous_commit')"
        assert await store._database.read(lambda tx: tx.value(setting)) == ours


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_KR"])
async def test_any_text_survives_a_database_that_is_not_utf_8(cluster, encoding):
    create = f"CREATE DATABASE in_{encoding} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
    execute(cluster.url(), create)
    options = {"session": lambda trigger: trigger.payload, "user_id": ODD}
    async with worker(cluster.url(f"in_{encoding.lower()}"), **options) as ambient:
        await round_trip(ambient, ODD)
        assert (await ambient.store.sessions.get("q", ODD, ODD)).state == {ODD: ODD}
        assert (await ambient.store.runs())[0].key == ODD

        text = values.to_json([ODD, "\\u00e9 \\é \x1f\x7f\x80", "\udc00"])

        def write_and_read(tx):
            tx.insert("ambient_cursors", ("name", "value"), [("many", text)])
            tx.run("INSERT INTO ambient_cursors (name, value) VALUES ('one', ?)", text)
            return tx.all("SELECT value FROM ambient_cursors")

        assert await ambient.store._database.run(write_and_read) == [(text,), (text,)]


@pytest.mark.parametrize("cut_on", [b"the-payload", b"running", b"7777", b"the-reply"])
async def test_a_commit_whose_reply_is_lost_counts_once(cluster, nursery, cut_on):
    proxy = Proxy(cluster)
    model = ScriptedModel("the-reply", "again", usage=Usage(7000, 777))
    url = await proxy.start(nursery, cluster.new_database())
    budget = Budget(3600, tokens=10**6)
    ambient = AmbientAgent.from_agent(LlmAgent("a", model), store=url, budget=budget)
    async with serving(ambient):
        proxy.cut_on = b'"running"' if cut_on == b"running" else cut_on
        handle = await ambient.submit("the-payload")
        assert await result_of(handle) == "the-reply"
        record = await handle.record()
        assert (proxy.cuts, record.attempts, len(model.requests)) == (1, 1, 1)
        assert (await ambient.inspector.spending()).tokens == 7777
        assert len(await ambient.inspector.events_of(record)) == 2
        assert ambient.statistics().duplicates == 0


def test_a_commit_that_arrives_after_it_was_given_up_fails(cluster, driver):
    import psycopg

    url = cluster.new_database()
    ours, reconnected = driver.PostgresDriver(url), driver.PostgresDriver(url)
    reconnected._writer = ours._writer
    with closing(ours), closing(reconnected):
        ours.open(True, None)
        with pytest.raises(psycopg.IntegrityError), ours.transaction((), True, None) as late:
            late.all("INSERT INTO ambient_cursors (name) VALUES ('late')")
            assert not reconnected._was_committed(ours._transactions, late)
        with ours.transaction((), False, None) as tx:
            assert tx.all("SELECT name FROM ambient_cursors") == []


@pytest.mark.parametrize("while_it", ["sends", "receives"])
async def test_a_replica_that_freezes_in_a_large_message_loses_its_lock(cluster, nursery, while_it):
    from trio_ambient.stores.queue.rows import QueueName

    url, proxy = cluster.new_database(), Proxy(cluster)

    def large(tx):
        tx.value("SELECT 1")
        tx.run("SELECT 2")
        if while_it == "sends":
            tx.run("SELECT length(?)", "a" * 300_000 + "z" * 300_000)
        else:
            tx.run("SELECT repeat('z', 50000000)")

    async with open_store(await proxy.start(nursery, url)) as frozen, worker(url) as healthy:
        proxy.freeze_on = b"zzzzzzzz"
        async with trio.open_nursery() as both:
            both.start_soon(partial(frozen._database.run, large, lock=QueueName("q").lock))
            await proxy.frozen.wait()
            with trio.fail_after(9):  # well before the frozen one gives up by itself
                await round_trip(healthy)
            both.cancel_scope.cancel()


async def test_a_store_works_under_a_publication_of_all_tables(cluster):
    url = cluster.new_database()
    execute(url, "CREATE PUBLICATION changes FOR ALL TABLES")
    async with worker(url) as ambient:
        await round_trip(ambient)


async def test_a_server_that_is_too_old_is_refused(cluster, driver, monkeypatch):
    monkeypatch.setattr(driver, "MIN_VERSION", 99)
    with pytest.raises(AmbientError, match=r"needs 99 or later.*store.unsupported"):
        async with open_store(cluster.new_database()):
            pass


async def test_slow_parsing_of_a_large_claim_is_outside_its_transaction(cluster, monkeypatch):
    from trio_ambient.stores.queue import rows

    def slowly(body, parse=rows.trigger_of):
        time.sleep(0.55)  # the four together outlast the 2 s that a transaction may be idle
        return parse(body)

    async with worker(cluster.new_database()) as ambient:
        ambient.pause()
        for number in range(4):
            await ambient.submit(str(number) * 2**20)
        monkeypatch.setattr(rows, "trigger_of", slowly)
        ambient.resume()
        await until(lambda: ambient.statistics().completed == 4)
        assert ambient.statistics().accepted == 4


@pytest.fixture
async def pgbouncer(cluster, nursery):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs PgBouncer: apt-get install pgbouncer")

    async def start(url, mode, more=""):
        port = free_port()
        (folder / "users").write_text(f'"ambient" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = plain\nauth_file = {folder / 'users'}\npool_mode = {mode}\n{more}"
        )
        user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        run = partial(trio.run_process, user=user, check=False, stderr=subprocess.DEVNULL)
        await nursery.start(run, [program, folder / "pgbouncer.ini"])
        await until(lambda: is_listening(port))
        return url.replace(f":{cluster.port}/", f":{port}/")

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        yield start


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("reset", ["DISCARD ALL", ""])
async def test_a_pooler_in_session_mode_works(cluster, pgbouncer, reset):
    url = await pgbouncer(cluster.new_database(), "session", f"server_reset_query = {reset}\n")
    for _ in range(4):
        async with worker(url) as ambient:
            await round_trip(ambient)


async def test_a_pooler_in_transaction_mode_is_refused_with_the_reason(cluster, pgbouncer):
    with pytest.raises(AmbientError, match=r"transaction mode.*session mode.*store.unsupported"):
        async with open_store(await pgbouncer(cluster.new_database(), "transaction")):
            pass
