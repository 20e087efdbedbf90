"""Several triggers on a port, health, TLS, and the ASGI mount."""

import ssl

import httpx
import pytest
import trio
import trustme

from tests.harness import Script
from tests.http_client import Client, post
from trio_ambient import AmbientAgent, AmbientError, WebhookMount, WebhookServer, WebhookTrigger

from .receiver import receiving


async def test_triggers_share_a_port_for_as_long_as_any_runs(engine, nursery):
    server, script = WebhookServer(0, engine=engine, health_path="/health"), Script()
    first, second = (
        AmbientAgent(None, WebhookTrigger(server, p), handler=script) for p in ("/a", "/b")
    )
    await nursery.start(first.run)
    port = server.port
    assert (await post(port, path="/b")).status == 503
    await nursery.start(second.run)
    for path in ("/a", "/b"):
        assert (await post(port, b"1", path=path)).status == 200
    await first.drain(5)
    assert [(await post(port, b"1", path=path)).status for path in ("/a", "/b")] == [503, 200]
    assert (await post(port, b"", path="/health", method="GET")).body == b"ok\n"
    await second.drain(5)
    assert (first.statistics().completed, second.statistics().completed) == (1, 2)
    async with WebhookTrigger(port, "/again").subscribe():
        assert server.port is None


async def test_a_path_has_one_running_trigger(engine):
    server = WebhookServer(0, engine=engine)
    async with receiving(engine, server) as (hook, _):
        with pytest.raises(AmbientError, match="already answers '/hook'"):
            async with WebhookTrigger(server, "/hook").subscribe():
                pass
        assert (await post(hook.port)).status == 200


async def test_tls(engine):
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)
    async with receiving(engine, WebhookServer(0, engine=engine, tls=ours)) as (hook, triggers):
        assert hook.url.startswith("https://")
        plain = await trio.open_tcp_stream("127.0.0.1", hook.port)
        async with plain:
            await plain.send_all(b"POST /hook HTTP/1.1\r\n\r\n")
            assert b"HTTP" not in await plain.receive_some()
        secure = await trio.open_ssl_over_tcp_stream(
            "127.0.0.1", hook.port, ssl_context=theirs, https_compatible=True
        )
        async with secure:
            for body in (b"1", b'"%s"' % (b"x" * 500_000)):
                assert (await Client(secure).post(body)).status == 200
    assert [len(str(trigger.payload)) for trigger in triggers] == [1, 500_000]


async def test_a_mount_needs_a_verifier_or_an_opt_out():
    with pytest.raises(AmbientError, match="allow_unauthenticated") as raised:
        async with WebhookTrigger(WebhookMount(), "/hook").subscribe():
            pass
    assert raised.value.code == "agent.ambient.webhook_unauthenticated"


async def test_a_mount_answers_inside_the_host_s_application():
    mount = WebhookMount(allow_unauthenticated=True)
    hook = WebhookTrigger(mount, "/hook", max_body_bytes=10)
    transport = httpx.ASGITransport(mount, root_path="/events")
    async with httpx.AsyncClient(transport=transport, base_url="http://test/events") as client:
        assert (await client.post("/hook", json=1)).status_code == 503
        async with hook.subscribe() as triggers:
            assert (await client.post("/hook", json=2)).status_code == 200
            assert (await client.post("/hook", json="x" * 10)).status_code == 413
            assert (await client.post("/other", json=3)).status_code == 404
            assert (await triggers.receive()).payload == 2
        assert (await client.post("/hook", json=4)).status_code == 503


async def test_a_mount_can_be_all_that_hypercorn_serves(nursery):
    from hypercorn.config import Config
    from hypercorn.trio import serve

    mount, config = WebhookMount(allow_unauthenticated=True), Config()
    config.bind, config.errorlog = ["127.0.0.1:0"], None
    [url] = await nursery.start(serve, mount, config)
    async with WebhookTrigger(mount, "/hook").subscribe() as triggers:
        assert (await post(int(url.rpartition(":")[2]), b"7")).status == 200
        assert (await triggers.receive()).payload == 7
