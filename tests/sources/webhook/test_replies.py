"""The reply table, on each engine."""

import gzip
import json
import logging

import pytest
import trio
import trio.testing

from tests.http_client import connect, post, request_bytes
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Delivery,
    Reply,
    WebhookRejected,
    WebhookTrigger,
    WebhookVerifier,
)

from .receiver import receiving


class Token(WebhookVerifier):
    def verify(self, request):
        if request.header("X-Token") != "s3cret":
            raise WebhookRejected("token mismatch")
        return "ci"


def verifying(verify, **members):
    return type("Verifier", (WebhookVerifier,), {"verify": verify, **members})()


async def test_a_post_becomes_a_trigger(engine):
    async with receiving(engine) as (hook, triggers):
        assert hook.url == f"http://127.0.0.1:{hook.port}/hook"
        sent = {"X-Kind": "Push", "Authorization": "a", "Cookie": "b", "Proxy-Authorization": "c"}
        response = await post(hook.port, b'{"a": 1}', path="/hook?x=1", headers=sent)
    assert response.status == 200
    [trigger] = triggers
    assert (trigger.source, trigger.payload, trigger.principal) == ("webhook:/hook", {"a": 1}, None)
    assert trigger.headers == {"host": "test", "x-kind": "Push", "content-length": "8"}
    assert hook.port is hook.url is None


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"path": "/other"}, 404),
        ({"path": "/other", "method": "GET"}, 404),
        ({"method": "GET"}, 405),
        ({"method": "PUT"}, 405),
        ({"headers": {"Origin": "https://example.com"}, "body": b"x" * 200}, 403),
        ({"body": b"x" * 101}, 413),
        ({"body": b"not json"}, 400),
        ({"body": b""}, 400),
        ({"body": b"[NaN]"}, 400),
        ({"body": b"[1e999]"}, 400),
        ({"body": b'"\xff"'}, 400),
        ({"body": b"{}", "headers": {"Content-Encoding": "gzip"}}, 400),
        ({"body": gzip.compress(b" " * 5000), "headers": {"Content-Encoding": "gzip"}}, 413),
        ({"headers": {"Content-Encoding": "br"}}, 415),
        ({"headers": {"X-Big": "x" * 33_000}}, 431),
        ({"headers": {"X-Big": "x" * 300_000}}, 431),
    ],
)
async def test_refusals_make_no_trigger(engine, sent, status):
    async with receiving(engine, max_body_bytes=100) as (hook, triggers):
        assert (await post(hook.port, **sent)).status == status
        assert not triggers
        assert (await post(hook.port, b"[" + b" " * 98 + b"]")).status == 200


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'\xef\xbb\xbf{"a": "\xc3\xa9"}', {}),
        ('{"a": "é"}'.encode("utf-16"), {}),
        (b'{"a": "\\u00e9"}\r\n', {"Content-Type": "application/x-www-form-urlencoded"}),
        (gzip.compress('{"a": "é"}'.encode(), mtime=0), {"Content-Encoding": "GZIP"}),
        (b'3\r\n{"a\r\nc\r\n": "\\u00e9"}\r\n0\r\nX: y\r\n\r\n', {"Transfer-Encoding": "chunked"}),
        (b'{"a": "\\u00e9"}', {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}),
        (b'{"a": "\\u00e9"}', {"Expect": "100-continue"}),
    ],
)
async def test_bodies_as_people_send_them(engine, body, headers):
    async with receiving(engine) as (hook, triggers), connect(hook.port) as client:
        for _ in range(2):
            assert (await client.post(body, headers=headers)).status == 200
    assert [trigger.payload for trigger in triggers] == [{"a": "é"}] * 2


async def test_unusual_json_values_arrive_whole(engine):
    async with receiving(engine) as (hook, triggers):
        await post(hook.port, b'[123456789012345678901234567890, "\\u0000", "\\ud83d"]')
    assert triggers[0].payload == [123456789012345678901234567890, "\0", "\ud83d"]


@pytest.mark.parametrize(("depth", "status"), [(100, 200), (101, 400), (100_000, 400)])
async def test_nesting_limit(engine, depth, status):
    async with receiving(engine) as (hook, _):
        response = await post(hook.port, b"[" * depth + b"]" * depth)
        assert (await post(hook.port, json.dumps([[1]] * 500).encode())).status == 200
    assert response.status == status
    assert (b"100 levels" in response.body) == (status == 400)


async def test_a_chunked_body_is_counted_while_it_is_read(engine):
    async with receiving(engine, max_body_bytes=100) as (hook, _), connect(hook.port) as client:
        endless = b"40\r\n" + b"1" * 64 + b"\r\n"
        response = await client.post(endless * 2, headers={"Transfer-Encoding": "chunked"})
    assert (response.status, response.headers["connection"]) == (413, "close")


async def test_accept_non_json_gives_text(engine):
    async with receiving(engine, accept_non_json=True) as (hook, triggers):
        await post(hook.port, "disque plein é".encode())
        await post(hook.port, b"[1]")
    assert [trigger.payload for trigger in triggers] == ["disque plein é", [1]]


async def test_a_rejection_is_bare_and_its_reason_is_logged(engine, caplog):
    async with receiving(engine, verifier=Token()) as (hook, triggers):
        response = await post(hook.port, b"not json", headers={"X-Token": "guess"})
    assert (response.status, response.body, triggers) == (401, b"", [])
    assert "token mismatch" in caplog.text


async def test_a_verifier_names_the_principal_and_what_it_read_is_kept_out(engine):
    async with receiving(engine, verifier=Token()) as (hook, triggers):
        await post(hook.port, headers={"X-Token": "s3cret", "Origin": "https://example.com"})
    assert triggers[0].principal == "ci"
    assert "origin" in triggers[0].headers
    assert "s3cret" not in repr(triggers[0].headers)


async def test_named_secret_headers_replace_that_guess(engine):
    verifier = verifying(lambda _, request: request.header("x-who"), secret_headers=["X-Sig"])
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        await post(hook.port, headers={"X-Who": "ann", "X-Sig": "s3cret"})
    assert {"x-who", "x-sig"} & set(triggers[0].headers) == {"x-who"}


async def test_an_async_verifier_sees_the_bytes_as_received(engine):
    async def verify(_, request):
        await trio.lowlevel.checkpoint()
        return request.body.hex() + request.query

    body = gzip.compress(b"{ }")
    async with receiving(engine, verifier=verifying(verify)) as (hook, triggers):
        await post(hook.port, body, path="/hook?t=1", headers={"Content-Encoding": "gzip"})
    assert (triggers[0].principal, triggers[0].payload) == (body.hex() + "t=1", {})


@pytest.mark.parametrize("principal", [None, True, "", b"ci"])
async def test_only_a_non_empty_string_passes(engine, principal):
    async with receiving(engine, verifier=verifying(lambda *_: principal)) as (hook, triggers):
        assert (await post(hook.port)).status == 401
    assert not triggers


async def test_a_verifier_that_fails_gives_500(engine, caplog):
    async with receiving(engine, verifier=verifying(lambda *_: int("x"))) as (hook, triggers):
        assert (await post(hook.port)).status == 500
    assert not triggers
    assert any(record.levelno == logging.ERROR and record.exc_info for record in caplog.records)


async def test_interpret_gives_ids_and_handshakes(engine):
    def interpret(_, request):
        body = request.json()
        return Reply(202, "hello") if "ping" in body else Delivery(body["data"], id=body["id"])

    verifier = verifying(lambda *_: "ci", interpret=interpret)
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        handshake = await post(hook.port, b'{"ping": 1}')
        await post(hook.port, b'{"id": "d1", "data": 7}')
        assert (await post(hook.port, b"{")).status == 400
    assert (handshake.status, handshake.body) == (202, b"hello")
    assert [(trigger.id, trigger.payload) for trigger in triggers] == [("d1", 7)]


async def test_a_queue_that_stays_full_gives_503_after_two_seconds(engine, mock_clock, nursery):
    async def handler(trigger, agent):
        pass

    hook = WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent(None, hook, handler=handler, max_pending=1)
    ambient.pause()
    await nursery.start(ambient.run)
    async with connect(hook.port) as client:
        assert (await client.post()).status == 200
        await client.send(request_bytes())
        await trio.testing.wait_all_tasks_blocked(0.02)
        mock_clock.jump(2)
        response = await client.response()
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert ambient.statistics().accepted == 1
        ambient.resume()
        assert (await client.post()).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "build-server"])
async def test_an_exposed_host_needs_a_verifier(host):
    hook = WebhookTrigger(0, "/hook", host=host)
    with pytest.raises(AmbientError) as raised:
        async with hook.subscribe():
            pass
    assert raised.value.code == "agent.ambient.webhook_unauthenticated"
    assert hook.port is None


async def test_a_taken_port_is_named_and_a_left_one_is_free(engine):
    async with receiving(engine) as (first, _):
        port = first.port
        await post(port)
        with pytest.raises(AmbientError, match=f"port {port}: Address already in use") as raised:
            async with WebhookTrigger(port, "/other").subscribe():
                pass
    assert raised.value.code == "agent.ambient.webhook_bind_failed"
    async with WebhookTrigger(port, "/hook", host="localhost").subscribe() as triggers:
        await post(port, b"1")
        assert (await triggers.receive()).payload == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"port": "8080"},
        {"port": 70_000},
        {"path": "hook"},
        {"engine": "uvicorn"},
        {"envelope": "soap"},
        {"verifier": "s3cret"},
    ],
)
def test_a_mistake_fails_at_construction(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))) as raised:
        WebhookTrigger(**{"port": 0, "path": "/hook", **arguments})
    assert "s3cret" not in str(raised.value)
