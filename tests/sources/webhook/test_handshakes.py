"""Senders that check an address before they use it."""

import hmac
import json
from urllib.parse import urlencode

import pytest
import trio

from tests.http_client import post
from trio_ambient import (
    MetaVerifier,
    MicrosoftGraphVerifier,
    Reply,
    SlackVerifier,
    TokenVerifier,
    WebhookServer,
    WebhookTrigger,
)

from .receiver import receiving
from .test_replies import verifying
from .test_verifiers import FORM, SECRET, slack


@pytest.mark.parametrize("verifier", [None, TokenVerifier("t")])
async def test_head_is_200_and_starts_no_run(engine, verifier):
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        assert (await post(hook.port, b"", method="HEAD")).status == 200
        refused = await post(hook.port, b"", method="GET")
    assert (refused.status, refused.headers["allow"], triggers) == (405, "POST, HEAD", [])


async def test_head_of_a_stopped_trigger_is_503(engine):
    WebhookTrigger(server := WebhookServer(0, engine=engine), "/stopped")
    async with receiving(engine, server) as (hook, _):
        assert (await post(hook.port, b"", method="HEAD", path="/stopped")).status == 503


async def test_a_verifier_answers_a_handshake_of_its_own(engine):
    async def answer_handshake(_, request):
        await trio.lowlevel.checkpoint()
        if word := request.query_param("word"):
            return Reply(200, request.method, headers={"X-Word": word})
        return None

    verifier = verifying(lambda *_: "ci", answer_handshake=answer_handshake)
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        for method in "GET", "OPTIONS", "POST":
            response = await post(hook.port, method=method, path="/hook?word=a+b")
            assert (response.body.decode(), response.headers["x-word"]) == (method, "a b")
        assert (await post(hook.port, method="GET")).status == 405
        assert (await post(hook.port, path="/hook?word=a%0D%0AX:+y")).status == 500
        assert not triggers
        assert (await post(hook.port)).status == 200
    assert len(triggers) == 1


@pytest.mark.parametrize("headers", [{"Content-Length": "1"}, {"a b": "c"}, {"a": "b\n"}])
def test_a_reply_cannot_have_a_header_that_would_break_it(headers):
    with pytest.raises(ValueError, match="header"):
        Reply(200, headers=headers)


@pytest.mark.parametrize("verifier", [None, TokenVerifier("t")])
async def test_cloudevents_asks_for_consent(engine, verifier):
    asking = {"WebHook-Request-Origin": "sender.example", "WebHook-Request-Rate": "120"}
    async with receiving(engine, envelope="cloudevents", verifier=verifier) as (hook, triggers):
        response = await post(hook.port, b"", method="OPTIONS", headers=asking)
        assert (await post(hook.port, b"", method="OPTIONS")).status == 405
    assert (response.status, triggers) == (200, [])
    assert response.headers["webhook-allowed-origin"] == "sender.example"
    assert response.headers["webhook-allowed-rate"] == "*"


@pytest.mark.parametrize(
    ("envelope", "origin", "status"),
    [
        ("cloudevents", "sender.example", 200),
        ("cloudevents", "https://page.example", 403),
        ("cloudevents", "null", 403),
        (None, "sender.example", 403),
    ],
)
async def test_a_cloudevents_senders_origin_is_not_a_browsers(engine, envelope, origin, status):
    async with receiving(engine, envelope=envelope) as (hook, _):
        assert (await post(hook.port, headers={"Origin": origin})).status == status


async def test_slacks_unsigned_certificate_check(engine):
    async with receiving(engine, verifier=SlackVerifier(SECRET)) as (hook, triggers):
        assert (await post(hook.port, b"ssl_check=1&token=t", headers=FORM)).status == 200
        assert (await post(hook.port, b"command=/a&ssl_check=1", headers=FORM)).status == 200
        assert (await post(hook.port, b"ssl_check=0&token=t", headers=FORM)).status == 401
    assert triggers == []


async def test_slacks_rate_limit_notice_is_logged_and_starts_no_run(engine, caplog):
    body = b'{"type": "app_rate_limited", "team_id": "T1", "minute_rate_limited": 1}'
    async with receiving(engine, verifier=SlackVerifier(SECRET)) as (hook, triggers):
        assert (await post(hook.port, body, headers=slack(body))).status == 200
    assert triggers == []
    assert "dropping events of the team 'T1'" in caplog.text


async def test_meta(engine, caplog):
    def check(token):
        query = {"hub.mode": "subscribe", "hub.challenge": "1158", "hub.verify_token": token}
        return post(hook.port, b"", method="GET", path=f"/hook?{urlencode(query)}")

    body, verifier = b'{"object": "page"}', MetaVerifier("k3y", verify_token="my t0ken")
    signed = {"X-Hub-Signature-256": "sha256=" + hmac.new(b"k3y", body, "sha256").hexdigest()}
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        response = await check("my t0ken")
        assert (response.status, response.body) == (200, b"1158")
        assert (await check("not my t0ken")).status == 401
        assert (await post(hook.port, body + b" ", headers=signed)).status == 401
        assert (await post(hook.port, body, headers=signed)).status == 200
    [trigger] = triggers
    assert (trigger.principal, trigger.payload) == ("meta", {"object": "page"})
    assert "x-hub-signature-256" not in trigger.headers
    assert "t0ken" not in caplog.text + repr(verifier)


def test_meta_needs_a_verify_token():
    with pytest.raises(ValueError, match="empty secret"):
        MetaVerifier("k3y", verify_token="")


async def test_microsoft_graphs_token_comes_back_as_plain_text(engine):
    token = "Validation: <b>reachability</b> Request-Id: 1"
    path = "/hook?" + urlencode({"validationToken": token})
    async with receiving(engine, verifier=MicrosoftGraphVerifier("s3cret")) as (hook, triggers):
        response = await post(hook.port, b"", path=path, headers={"Content-Type": "text/plain"})
    assert (response.status, response.body.decode(), triggers) == (200, token, [])
    assert response.headers["content-type"].startswith("text/plain")
    assert response.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("resource", ["me/messages/1", "x" * 100_000], ids=["small", "large"])
async def test_microsoft_graph_passes_only_notifications_with_the_client_state(
    engine, resource, caplog
):
    good = {"resource": resource, "clientState": "s3cret"}
    bad = [[], [{}], [good | {"clientState": "\ud83d"}], [1], good]
    stale = {"subscriptionId": "sub-7", "clientState": "an old one"}
    async with receiving(engine, verifier=MicrosoftGraphVerifier("s3cret")) as (hook, triggers):
        for body in [b"{", b"[]", *(json.dumps({"value": each}).encode() for each in bad)]:
            assert (await post(hook.port, body)).status == 401
        assert (
            await post(hook.port, json.dumps({"value": [good, stale, 1, good]}).encode())
        ).status == 200
    assert [trigger.payload for trigger in triggers] == [{"value": [{"resource": resource}] * 2}]
    assert "sub-7" in caplog.text and "an old one" not in caplog.text
