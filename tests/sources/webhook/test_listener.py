"""No client can crash the listener, hang it, or keep a descriptor."""

import socket
import struct
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import h2.connection
import h2.events
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.harness import Script, until
from tests.http_client import connect, post, request_bytes
from trio_ambient import AmbientAgent, Reply, WebhookServer, WebhookTrigger, WebhookVerifier

from .receiver import receiving

UPGRADE = b"GET /hook HTTP/1.1\r\nHost: t\r\nConnection: Upgrade\r\n"
WEBSOCKET = (
    UPGRADE + b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a2V5\r\n"
)


def http2(path=b"/hook"):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    head = {b":method": b"POST", b":path": path, b":scheme": b"http", b":authority": b"t"}
    client.send_headers(1, list(head.items()))
    return client


def descriptors():
    return len(list(Path("/dev/fd").iterdir()))


async def settle():
    await wait_all_tasks_blocked(0.02)


async def closed_by_server(client):
    with trio.fail_after(10), suppress(trio.BrokenResourceError):
        while await client.stream.receive_some():
            pass
    return True


class HugeReply(WebhookVerifier):
    def verify(self, request):
        return "anyone"

    def interpret(self, request):
        return Reply(200, bytes(range(256)) * (request.json() // 256))


@pytest.mark.parametrize(
    "data",
    [
        UPGRADE + b"Upgrade: h2c\r\nHTTP2-Settings: !!!x\r\n\r\n",
        http2("/é".encode()).data_to_send(),
        WEBSOCKET + "Sec-WebSocket-Protocol: é\r\n\r\n".encode(),
        WEBSOCKET + b"\r\nx",
        WEBSOCKET + b"\r\n",
        b"PRI * HTTP/2.0\r\n\r\nXX\r\n\r\n",
        b"\x16\x03\x01\x02\x00 a TLS hello\r\n\r\n",
        b"CONNECT test:443 HTTP/1.1\r\nHost: t\r\n\r\n",
        request_bytes(b"zz\r\n", headers={"Transfer-Encoding": "chunked"}),
        request_bytes(headers={"Content-Length": "-1"}),
    ],
    ids=range(10),
)
async def test_an_odd_request_harms_only_its_own_connection(engine, data):
    async with receiving(engine) as (hook, triggers):
        before = descriptors()
        async with connect(hook.port) as client:
            await client.send(data)
            await settle()
        await until(lambda: descriptors() == before, seconds=1.5)
        assert not triggers
        assert (await post(hook.port)).status == 200


async def test_http2_works_and_its_data_after_an_early_reply_is_harmless():
    async def statuses(client, peer):
        while True:
            for event in peer.receive_data(await client.stream.receive_some()):
                if isinstance(event, h2.events.ResponseReceived):
                    return dict(event.headers)[b":status"]

    async with receiving("hypercorn") as (hook, triggers):
        async with connect(hook.port) as client:
            await client.send((peer := http2(b"/other")).data_to_send())
            peer.send_data(1, b"x" * 10_000)
            late = peer.data_to_send()
            assert await statuses(client, peer) == b"404"
            await settle()
            await client.send(late)
            await settle()
        async with connect(hook.port) as client:
            (peer := http2()).send_data(1, b"[2]", end_stream=True)
            await client.send(peer.data_to_send())
            assert await statuses(client, peer) == b"200"
    assert [trigger.payload for trigger in triggers] == [[2]]


@pytest.mark.parametrize(
    "sent",
    [
        {"body": b"x" * 3 * 2**20},
        {"body": b"1\r\nx\r\n" * 400 + b"0\r\n\r\n", "headers": {"Transfer-Encoding": "chunked"}},
    ],
    ids=["3 MiB", "tiny chunks"],
)
async def test_a_client_still_uploading_reads_its_refusal(engine, sent):
    async with receiving(engine, max_body_bytes=20) as (hook, _):
        before = descriptors()
        assert (await post(hook.port, **sent)).status == 413
        assert (await post(hook.port, path="/other", **sent)).status == 404
        await until(lambda: descriptors() == before, seconds=1.5)
        assert (await post(hook.port)).status == 200


@pytest.mark.parametrize("reset", [False, True])
async def test_no_descriptor_outlives_its_client(engine, reset, mock_clock):
    async with receiving(engine) as (hook, _):
        before = descriptors()
        for number in range(50):
            async with connect(hook.port) as client:
                await (client.post() if number % 2 else client.send(request_bytes()[:-1]))
                if reset:
                    linger = struct.pack("ii", 1, 0)
                    client.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        await settle()
        assert descriptors() == before  # and no time has passed


async def test_a_client_that_half_closes_still_gets_its_reply(engine):
    async with receiving(engine) as (hook, _), connect(hook.port) as client:
        await client.send(request_bytes())
        await client.stream.send_eof()
        assert (await client.response()).status == 200


async def test_pipelined_requests_are_answered_in_order(engine):
    async with receiving(engine) as (hook, triggers), connect(hook.port) as client:
        await client.send(b"".join(map(request_bytes, [b"1", b"x", b"3"])) + b"garbage\r\n\r\n")
        statuses = [(await client.response()).status for _ in range(4)]
    assert (statuses, [t.payload for t in triggers]) == ([200, 400, 200, 400], [1, 3])


async def test_a_client_that_expects_100_is_told_to_go_on(engine):
    async with receiving(engine) as (hook, _), connect(hook.port) as client:
        await client.send(request_bytes(headers={"Expect": "100-continue"})[:-2])
        assert (await client.stream.receive_some()).startswith(b"HTTP/1.1 100")
        await client.send(b"{}")
        assert (await client.response()).status == 200


@pytest.mark.parametrize("first", [b"", b"POST /hook HTTP/1.1\r\nX: ", request_bytes()])
async def test_idle_time_and_headers_have_one_deadline(engine, first, mock_clock):
    async with receiving(engine) as (hook, _), connect(hook.port) as client:
        await client.send(first)
        for _ in range(3):
            await settle()
            mock_clock.jump(3.6)
            if first.endswith(b": "):
                await client.send(b"x")
        assert await closed_by_server(client)
        assert (await post(hook.port)).status == 200


async def test_a_silent_http2_connection_has_that_deadline_too(mock_clock):
    async with receiving("hypercorn") as (hook, _), connect(hook.port) as client:
        (peer := h2.connection.H2Connection()).initiate_connection()
        await client.send(peer.data_to_send())
        await settle()
        mock_clock.jump(11)
        assert await closed_by_server(client)


async def test_a_busy_connection_is_not_evicted(engine, mock_clock):
    async with receiving(engine) as (hook, _), connect(hook.port) as client:
        for _ in range(4):
            assert (await client.post()).status == 200
            await settle()
            mock_clock.jump(9)


async def test_a_dripped_body_has_a_deadline(engine, mock_clock):
    async with receiving(engine) as (hook, triggers), connect(hook.port) as client:
        await client.send(request_bytes(b"", headers={"Content-Length": 100}))
        for _ in range(3):
            await client.send(b"1")
            await settle()
            mock_clock.jump(10)
        assert (await client.response()).status == 408
    assert not triggers


async def test_a_reply_is_whole_through_short_writes(engine):
    async with receiving(engine, verifier=HugeReply()) as (hook, _):
        assert (await post(hook.port, b"16777216")).body == bytes(range(256)) * 65536


@pytest.mark.parametrize("wait", [True, False], ids=["deadline", "cancel"])
async def test_an_unread_reply_holds_nothing_up(engine, wait, mock_clock):
    async with AsyncExitStack() as outer, receiving(engine, verifier=HugeReply()) as (hook, _):
        client = await outer.enter_async_context(connect(hook.port))
        await client.send(request_bytes(b"33554432"))
        await client.stream.socket.recv(1, socket.MSG_PEEK)
        await settle()
        if wait:
            before = descriptors()
            for _ in range(2):
                mock_clock.jump(10)
                await settle()
            assert descriptors() == before - 1
        assert (await post(hook.port, b"0")).status == 200


async def test_past_the_cap_connections_wait_their_turn(engine):
    server = WebhookServer(0, engine=engine, max_connections=2)
    async with receiving(engine, server) as (hook, triggers):
        async with connect(hook.port) as first, connect(hook.port), connect(hook.port) as third:
            await third.send(request_bytes())
            await settle()
            assert not triggers
            await first.stream.aclose()
            assert (await third.response()).status == 200


@pytest.mark.parametrize("first", [b"", b"POST /hook HTT", request_bytes()])
async def test_past_the_cap_the_longest_idle_connection_makes_way(engine, first, mock_clock):
    server = WebhookServer(0, engine=engine, max_connections=2)
    async with receiving(engine, server) as (hook, _), connect(hook.port) as older:
        await older.send(first)
        await settle()
        mock_clock.jump(0.5)
        async with connect(hook.port) as newer, connect(hook.port) as third:
            await third.send(request_bytes())
            await settle()
            mock_clock.jump(0.6)
            assert (await third.response()).status == 200
            assert await closed_by_server(older)
            assert (await newer.post()).status == 200


async def test_past_the_cap_a_busy_client_is_closed_after_its_reply(engine, mock_clock):
    server = WebhookServer(0, engine=engine, max_connections=1)
    async with receiving(engine, server) as (hook, _), connect(hook.port) as busy:
        assert "connection" not in (await busy.post()).headers
        async with connect(hook.port) as waiting:
            await settle()
            response = await busy.post()
            assert (response.status, response.headers["connection"]) == (200, "close")
            await busy.stream.aclose()
            assert "connection" not in (await waiting.post()).headers


async def test_past_the_cap_a_busy_http2_client_is_told_to_go_away(mock_clock):
    server = WebhookServer(0, max_connections=1)
    async with receiving("hypercorn", server) as (hook, triggers), connect(hook.port) as busy:
        async with connect(hook.port):
            await settle()
            (peer := http2()).send_data(1, b"1", end_stream=True)
            await busy.send(peer.data_to_send())
            kinds = []
            while h2.events.ConnectionTerminated not in kinds:
                kinds += map(type, peer.receive_data(await busy.stream.receive_some()))
    assert h2.events.ResponseReceived in kinds and len(triggers) == 1


async def test_past_the_cap_a_request_under_way_is_left_alone(engine, mock_clock):
    server = WebhookServer(0, engine=engine, max_connections=1)
    async with receiving(engine, server) as (hook, _), connect(hook.port) as slow:
        await slow.send(request_bytes()[:-1])
        async with connect(hook.port):
            for _ in range(3):
                await settle()
                mock_clock.jump(2)
            await slow.send(b"}")
            assert (await slow.response()).status == 200


async def test_a_cancel_frees_the_port_before_any_connection_unwinds(engine):
    hook, entered, unwound = WebhookTrigger(0, "/hook", engine=engine), [], []

    async def deliver(trigger):
        entered.append(trigger)
        try:
            await trio.sleep_forever()
        finally:
            unwound.append(trigger)

    async with AsyncExitStack() as clients, trio.open_nursery() as nursery:
        await nursery.start(hook.run, deliver)
        for _ in range(20):
            client = await clients.enter_async_context(connect(port := hook.port))
            await client.send(request_bytes())
        await until(lambda: len(entered) == 20)
        nursery.cancel_scope.cancel()
        socket.create_server(("127.0.0.1", port)).close()
        assert not unwound
    assert len(unwound) == 20


async def test_a_drain_ignores_idle_and_half_sent_clients(engine, mock_clock, nursery):
    hook = WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent(None, hook, handler=Script())
    await nursery.start(ambient.run)
    async with connect(port := hook.port) as idle, connect(port) as half:
        await idle.post()
        await half.send(request_bytes()[:-1])
        await settle()
        await ambient.drain(30)  # the clock stands still, so this waits for no timer
        async with WebhookTrigger(port, "/hook").subscribe():
            assert await half.response() is await idle.response() is None


async def test_a_subscriber_that_leaves_at_once_still_sends_the_reply(engine, nursery):
    hook, answered = WebhookTrigger(0, "/hook", engine=engine), trio.Event()

    async def send(port):
        assert (await post(port)).status == 200
        answered.set()

    async with hook.subscribe() as triggers:
        nursery.start_soon(send, hook.port)
        await triggers.receive()
    await answered.wait()
