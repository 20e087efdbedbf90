import logging
import traceback

import pytest
import trio
import trio.testing

from tests.harness import until, until_totals
from tests.postgres import free_port
from trio_ambient import AmbientAgent, FailRun, current_run
from trio_ambient.testing import check_event_source, sweep_cancellation

from .helpers import Collector, collecting, start_error
from .servers import PASSWORD

pytest.importorskip("coredis", reason="needs the extra: pip install '.[redis]'")

from trio_ambient.integrations.redis import RedisStreamSource


class Stream:
    def __init__(self, redis):
        self.redis, self.key = redis, redis.new_name()

    def source(self, url=None, **options):
        return RedisStreamSource(url or self.redis.url, self.key, group="g", **options)

    async def call(self, command, *arguments, **options):
        async with self.redis.client() as client:
            return await getattr(client, command)(self.key, *arguments, **options)

    async def add(self, *numbers):
        async with self.redis.client() as client:
            return [await client.xadd(self.key, {"n": number}) for number in numbers]

    async def until_pending(self, count):
        with trio.fail_after(20):
            while (await self.call("xpending", "g")).pending != count:  # noqa: ASYNC110
                await trio.sleep(0.01)


@pytest.fixture
def stream(redis):
    return Stream(redis)


@pytest.mark.parametrize("tls", [False, True])
def test_the_source_contract(redis, stream, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(redis.ca_file))
    trio.run(stream.add, 1, 2)
    url = redis.tls_url if tls else redis.url

    def make():  # a new group reads the stream from its start
        return RedisStreamSource(url, stream.key, group=redis.new_name())

    assert check_event_source(make, seeds=[0], max_points=40).points > 20


def test_a_cancel_at_any_step_loses_nothing(redis):
    async def scenario(cancellable):
        stream, got = Stream(redis), Collector(room=99)
        ids, source = await stream.add(1, 2), stream.source()

        async def read_all():
            async def deliver(trigger, *, commit):
                await got.deliver(trigger)
                if trigger.id == ids[-1]:
                    scope.cancel()

            with trio.CancelScope() as scope:
                await source.run(deliver)

        with cancellable:
            await read_all()
        ids += await stream.add(3)
        await read_all()
        assert list(dict.fromkeys(got.ids)) == ids

    assert sweep_cancellation(scenario, seeds=[0], max_points=40).points > 20


async def test_entries_become_triggers_in_order_from_the_start_of_the_stream(stream):
    ids = await stream.add(*range(40))
    async with collecting(stream.source()) as got:
        ids.append(await stream.call("xadd", {"text": "é", "binary": b"\xff\x00"}))
        await until(lambda: got.ids == ids)
        await stream.until_pending(0)
    assert (got.triggers[0].source, got.payloads[0]) == (f"redis:{stream.key}", {"n": "0"})
    assert got.payloads[-1]["text"] == "é"
    assert got.payloads[-1]["binary"].encode(errors="surrogateescape") == b"\xff\x00"


async def test_an_entry_is_acknowledged_only_once_it_is_accepted(stream):
    ids = await stream.add(1, 2, 3, 4)
    async with collecting(stream.source(consumer="me"), room=1) as got:
        await until(lambda: got.waiting)
    await stream.until_pending(3)
    await stream.call("xdel", [ids[2]])
    ids += await stream.add(5)
    async with collecting(stream.source(consumer="me", reclaim_after=3600)) as got:
        await until(lambda: got.ids == [ids[1], ids[3], ids[4]])
        await stream.until_pending(0)


async def test_a_dead_consumers_entries_are_reclaimed_and_its_name_is_deleted(stream):
    ids = await stream.add(*range(40))
    for name in ("dead", "also dead"):
        async with collecting(stream.source(consumer=name), room=0) as got:
            await until(lambda: got.waiting)
    async with collecting(stream.source(consumer="heir", reclaim_after=0.03)) as got:
        await until(lambda: sorted(got.ids) == sorted(ids))
        with trio.fail_after(20):
            while len(await stream.call("xinfo_consumers", "g")) > 1:  # noqa: ASYNC110
                await trio.sleep(0.02)


async def test_a_consumer_that_waits_for_room_renews_its_claims(stream):
    await stream.add(1)
    async with collecting(stream.source(reclaim_after=0.3), room=0) as got:
        await until(lambda: got.waiting)
        idle_times = [0]
        with trio.fail_after(20):
            while idle_times == sorted(idle_times):
                [entry] = await stream.call("xpending", "g", start="-", end="+", count=9)
                idle_times.append(entry.idle)
    assert entry.delivered == 1


async def test_it_reconnects_and_logs_no_password(redis, stream, caplog):
    caplog.set_level(logging.DEBUG)
    source = stream.source(f"{redis.tls_url}?ssl_ca_certs={redis.ca_file}")
    async with collecting(source) as got:
        await trio.to_thread.run_sync(redis.kill)
        try:
            await until(lambda: "redis.unavailable" in caplog.text)
        finally:
            await trio.to_thread.run_sync(redis.start)
        ids = await stream.add(1)
        await until(lambda: got.ids == ids)
    assert "logs" not in caplog.text + repr(source) + repr(got.triggers)


async def test_a_unix_socket(redis, stream):
    ids = await stream.add(1)
    async with collecting(stream.source(f"unix://:not%2Ffor%40logs@{redis.folder}/socket")) as got:
        await until(lambda: got.ids == ids)


async def test_a_deleted_stream_gets_its_group_again(stream):
    async with collecting(stream.source()) as got:
        async with stream.redis.client() as client:
            await client.delete([stream.key])
        ids = await stream.add(1)
        await until(lambda: got.ids == ids)


async def test_without_a_store_an_entry_is_acknowledged_after_its_run(stream):
    ids, started = await stream.add(*range(50)), []

    async def handle(trigger):
        started.append(trigger.id)
        if trigger.id == ids[0]:
            raise FailRun("a dead letter is dealt with too", retry=False)
        if stuck and trigger.id not in ids[:10]:
            await trio.sleep_forever()

    for stuck, left in (True, 40), (False, 0):  # noqa: B007 - the handler reads it
        started.clear()
        ambient = AmbientAgent.from_handler(handle, stream.source(consumer="me"))
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            await until(lambda: len(started) > 10)
            await stream.until_pending(left)
            await ambient.drain(0.05)
        await stream.until_pending(left)
    assert sorted(started) == sorted(ids[10:])


@pytest.mark.parametrize("store", [None, "ambient.db"])
async def test_a_recreated_streams_entries_are_no_duplicates(stream, store, tmp_path):
    seen = []

    async def handle(trigger):
        seen.append((trigger.id, trigger.payload["n"]))

    ambient = AmbientAgent.from_handler(handle, stream.source(), store=store and tmp_path / store)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        for count, n in enumerate("aab", 1):
            await stream.call("xadd", {"n": n}, identifier="1-0")
            await until(lambda: len(seen) == count)  # noqa: B023
            await stream.until_pending(0)
            async with stream.redis.client() as client:
                await client.delete([stream.key])
        await ambient.drain()
    assert seen == [("1-0", "a"), ("1-0#2", "a"), ("1-0#3", "b")]


async def account(stream, rule):
    """The URL of a new account that has every stream command, but for `rule`."""
    async with stream.redis.client() as client:
        await client.acl_setuser(stream.key, "on", ">pw", "~*", "+@stream", "+@connection", rule)
    return f"redis://{stream.key}:pw@127.0.0.1:{stream.redis.port}"


@pytest.mark.parametrize("command", ["xreadgroup", "xack", "xpending", "xclaim", "xautoclaim"])
async def test_a_missing_permission_is_refused_at_the_start(stream, command):
    error = await start_error(stream.source(await account(stream, f"-{command}")))
    assert error.code == "redis.refused" and command in error.message


@pytest.mark.parametrize("limit", ["-xgroup", "-xinfo", "a full server"])
async def test_an_existing_group_is_read_despite(stream, limit):
    ids = await stream.add(1)
    await stream.call("xgroup_create", "g", "0")
    url = await account(stream, limit) if limit.startswith("-") else None
    async with stream.redis.client() as client:
        await client.config_set({"maxmemory": 0 if url else 1})
        try:
            async with collecting(stream.source(url)) as got:
                await until(lambda: got.ids == ids)
        finally:
            await client.config_set({"maxmemory": 0})


@pytest.mark.parametrize("heir", ["crashed", "another"])
async def test_trimmed_entries_are_logged(stream, heir, caplog):
    pending = await stream.add(1, 2)
    async with collecting(stream.source(consumer="crashed"), room=0) as got:
        await until(lambda: got.waiting)
    *unread, kept = await stream.add(3, 4, 5, 6)
    async with stream.redis.client() as client:
        await client.xtrim(stream.key, trim_strategy=b"MAXLEN", threshold=1)
    async with collecting(stream.source(consumer=heir, reclaim_after=0.05)) as got:
        await until(lambda: got.ids == [kept] and ", ".join(pending) in caplog.text)
    assert caplog.text.count(f"{len(unread)} entries after {pending[-1]} were trimmed") == 1


async def test_set_up_errors_name_the_cause_and_not_the_password(redis, stream):
    await stream.call("set", "not a stream")
    other_name = redis.tls_url.replace("127.0.0.1", "localhost")
    for url, code, cause in [
        (redis.url, "redis.refused", "wrong kind of value"),
        (redis.url.replace("not", "wrong"), "redis.refused", "invalid username-password"),
        (redis.url.replace(str(redis.port), str(free_port())), "redis.unavailable", "refused"),
        (redis.tls_url, "redis.unavailable", "certificate verify failed"),
        (f"{other_name}?ssl_ca_certs={redis.ca_file}", "redis.unavailable", "Hostname mismatch"),
    ]:
        error = await start_error(stream.source(url))
        assert error.code == code and cause in error.message
        assert "logs" not in "".join(traceback.format_exception(error))


async def test_a_password_that_the_server_quotes_is_hidden(nursery):
    async def old_server(connection):
        await connection.receive_some()
        await connection.send_all(f"-ERR unknown command HELLO: 3 AUTH {PASSWORD}\r\n".encode())
        await connection.receive_some()

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, old_server, [listener])
    url = f"redis://:not%2Ffor%40logs@127.0.0.1:{listener.socket.getsockname()[1]}"
    error = await start_error(RedisStreamSource(url, "s", group="g"))
    assert "AUTH ***" in error.message
    assert PASSWORD not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "url", ["", "http://:s3cret@h", "redis://u:s3cret/x@h", "redis://h:s3cret"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="url must look like") as caught:
        RedisStreamSource(url, "s", group="g")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


async def test_a_run_that_ends_early_in_a_drain_is_acknowledged(stream):
    await stream.add(1)
    started, may_end = trio.Event(), trio.Event()

    async def handle(trigger):
        started.set()
        await may_end.wait()

    ambient = AmbientAgent.from_handler(handle, stream.source())
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await started.wait()
        ambient.request_drain()
        await trio.testing.wait_all_tasks_blocked()
        may_end.set()
    assert (await stream.call("xpending", "g")).pending == 0


@pytest.mark.parametrize("timeout", [0.05, 30])
async def test_an_entry_whose_run_a_drain_cancels_is_not_acknowledged(stream, timeout):
    async def undo(_):
        await trio.sleep(0.2)

    async def handle(trigger):
        await current_run().step("book", trio.sleep, 0, undo=undo if trigger.payload["n"] else None)
        await current_run().sleep("a day", 86_400)

    await stream.add("", 1)
    ambient = AmbientAgent.from_handler(handle, stream.source())
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await until_totals(ambient.inspector, suspended=2)
        await ambient.drain(timeout)
    assert (await stream.call("xpending", "g")).pending == 2


async def test_entries_that_are_trimmed_before_the_group_has_read_any_are_logged(stream, caplog):
    async with collecting(stream.source()):
        pass
    *_, kept = await stream.add(1, 2, 3)
    async with stream.redis.client() as client:
        await client.xtrim(stream.key, trim_strategy=b"MAXLEN", threshold=1)
    async with collecting(stream.source()) as got:
        await until(lambda: got.ids == [kept])
    assert caplog.text.count("2 entries after 0-0 were trimmed") == 1
