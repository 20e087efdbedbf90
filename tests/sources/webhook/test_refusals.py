"""Each refusal is counted under its reason, and logged."""

import logging

import pytest
import trio

from tests.http_client import connect, post, request_bytes
from trio_ambient import AmbientError, GitHubVerifier, IntakeClosed, WebhookServer, WebhookTrigger

from .receiver import receiving
from .test_listener import settle
from .test_replies import Token
from .test_verifiers import SECRET, github


def counted(hook):
    return {reason: count for reason, count in hook.refusals().items() if count}


def tenant_full(retry_after):
    error = AmbientError("agent.ambient.tenant_full", "the tenant is full")
    error.retry_after = retry_after
    return error


@pytest.mark.parametrize(
    ("reason", "sent", "options"),
    [
        ("malformed_request", {"headers": {"Content-Length": "x"}}, {}),
        ("headers_too_large", {"headers": {"X": "x" * 33_000}}, {}),
        ("not_found", {"path": "/other"}, {}),
        ("method_not_allowed", {"method": "DELETE"}, {}),
        ("from_browser", {"headers": {"Origin": "null"}}, {}),
        ("body_too_large", {}, {"max_body_bytes": 1}),
        ("unauthorized", {}, {"verifier": Token()}),
        ("unsupported_encoding", {"headers": {"Content-Encoding": "br"}}, {}),
        ("bad_content", {"body": b"{"}, {}),
    ],
)
async def test_a_bad_request(engine, reason, sent, options, caplog):
    caplog.set_level(logging.INFO)
    async with receiving(engine, **options) as (hook, _):
        reasons = hook.refusals().keys()
        await post(hook.port, **sent)
        response = await post(hook.port, **sent)
    assert counted(hook) == {reason: 2}
    assert hook.refusals().keys() == reasons
    assert caplog.text.count(f"answered {response.status} ({reason})") == 2


@pytest.mark.parametrize(
    ("error", "reason", "status", "retry_after"),
    [
        (tenant_full(2.1), "tenant_full", 429, "3"),
        (tenant_full(30.0), "tenant_full", 429, "30"),
        (tenant_full(0.0), "tenant_full", 429, "1"),
        (IntakeClosed(), "not_running", 503, "1"),
        (AmbientError("store.broken", "the disk is full"), "internal_error", 500, None),
    ],
)
async def test_deliver_raises(engine, error, reason, status, retry_after, nursery, mock_clock):
    async def deliver(trigger):
        raise error

    hook = WebhookTrigger(0, "/hook", engine=engine)
    assert hook.can_refuse
    await nursery.start(hook.run, deliver)
    response = await post(hook.port)  # the clock stands still, so this waits for no timer
    assert (response.status, response.headers.get("retry-after")) == (status, retry_after)
    assert counted(hook) == {reason: 1}


@pytest.mark.parametrize(("held_back", "reason"), [(0, "queue_full"), (1, "body_timeout")])
async def test_a_deadline_passes(engine, held_back, reason, nursery, mock_clock):
    async def deliver(trigger):
        await trio.sleep_forever()

    hook, request = WebhookTrigger(0, "/hook", engine=engine), request_bytes()
    await nursery.start(hook.run, deliver)
    async with connect(hook.port) as client:
        await client.send(request[: len(request) - held_back])
        await settle()
        mock_clock.jump(30)
        await client.response()
    assert counted(hook) == {reason: 1}


async def test_a_large_github_delivery_is_logged_with_what_it_takes_to_resend_it(engine, caplog):
    body = b" " * 1_100_000
    async with receiving(engine, verifier=GitHubVerifier(SECRET), max_body_bytes=9) as (hook, _):
        assert (await post(hook.port, body, headers=github(body))).status == 413
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert all(fact in record.message for fact in ("'d-1'", "1100000", "max_body_bytes"))


async def test_on_a_shared_server_each_refusal_is_counted_once(engine):
    server = WebhookServer(0, engine=engine, health_path="/health")
    stopped = WebhookTrigger(server, "/stopped")
    async with receiving(engine, server) as (hook, _):
        for path in "/hook", "/stopped", "/nowhere":
            await post(hook.port, path=path)
        await post(hook.port, b"", path="/health", method="GET")
    assert (counted(hook), counted(stopped)) == ({"not_found": 1}, {"not_running": 1})
