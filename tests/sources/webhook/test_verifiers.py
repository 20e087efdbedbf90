"""Each provider's requests, signed by its own SDK where it has one."""

import base64
import gzip
import hmac
import json
import logging
import time
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

import pytest
import slack_sdk.signature
import standardwebhooks
import stripe
import trio
import trio.testing

from tests.http_client import post
from trio_ambient import (
    AmbientAgent,
    GitHubVerifier,
    SlackVerifier,
    StandardWebhooksVerifier,
    StripeVerifier,
    TokenVerifier,
    WebhookRejected,
    WebhookRequest,
    WebhookTrigger,
)

from .receiver import receiving

SECRET, OTHER = ("whsec_" + base64.b64encode(key * 25).decode() for key in (b"a", b"b"))
BODY = '{"id": "d-1", "event_id": "d-1", "text": "é"}'.encode()
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def github(body, secret=SECRET):
    return {
        "X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest(),
        "X-GitHub-Event": "issues",
        "X-GitHub-Delivery": "d-1",
    }


def slack(body, secret=SECRET, at=None):
    at = str(at or int(time.time()))
    signer = slack_sdk.signature.SignatureVerifier(secret)
    return {
        "X-Slack-Signature": signer.generate_signature(timestamp=at, body=body),
        "X-Slack-Request-Timestamp": at,
    }


def stripe_(body, secret=SECRET, at=None):
    sign = stripe.WebhookSignature.generate_signature_header
    return {"Stripe-Signature": sign(body.decode(), secret, at)}


def standard(body, secret=SECRET, at=None, prefix="webhook"):
    at = at or int(time.time())
    moment = datetime.fromtimestamp(at, UTC)
    return {
        f"{prefix}-signature": standardwebhooks.Webhook(secret).sign("d-1", moment, body.decode()),
        f"{prefix}-timestamp": str(at),
        f"{prefix}-id": "d-1",
    }


# The first header of each is its signature.
TIMED = {
    "slack": (SlackVerifier, slack),
    "stripe": (StripeVerifier, stripe_),
    "standard-webhooks": (StandardWebhooksVerifier, standard),
    "svix": (partial(StandardWebhooksVerifier, principal="svix"), partial(standard, prefix="svix")),
}
SIGNED = TIMED | {"github": (GitHubVerifier, github)}
CLASSES = [GitHubVerifier, SlackVerifier, StandardWebhooksVerifier, StripeVerifier, TokenVerifier]


async def send(engine, verifier, body, headers, **request):
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        return await post(hook.port, body, headers=headers, **request), triggers


def passes(verifier, body, headers):
    try:
        return bool(verifier.verify(WebhookRequest(headers, body)))
    except WebhookRejected:
        return False


@pytest.mark.parametrize("provider", SIGNED)
async def test_a_signed_request_is_a_trigger_with_the_providers_id(engine, provider):
    make, sign = SIGNED[provider]
    signature, *others = headers = sign(BODY)
    response, [trigger] = await send(engine, make(SECRET), BODY, headers)
    assert response.status == 200
    assert (trigger.id, trigger.principal, trigger.payload) == ("d-1", provider, json.loads(BODY))
    assert signature.lower() not in trigger.headers
    assert all(name.lower() in trigger.headers for name in others)


@pytest.mark.parametrize("provider", SIGNED)
async def test_what_is_not_signed_right_gets_a_bare_401(engine, provider, caplog):
    caplog.set_level(logging.DEBUG)
    make, sign = SIGNED[provider]
    good = sign(BODY)
    signature = next(iter(good))
    attempts = [
        (BODY.replace(b"text", b"next"), good),
        (BODY, sign(BODY, OTHER)),
        (BODY, {}),
        *((BODY, good | {signature: bad}) for bad in ("", "=", "\xe9\xff", good[signature][:-2])),
        (BODY, good | {signature: good[signature] + "\xe9"}),
    ]
    async with receiving(engine, verifier=make(SECRET)) as (hook, triggers):
        for body, headers in attempts:
            response = await post(hook.port, body, headers=headers)
            assert (response.status, response.body) == (401, b"")
    assert triggers == []
    assert "the signature does not match" in caplog.text
    assert SECRET[6:] not in caplog.text and good[signature][-30:] not in caplog.text


@pytest.mark.parametrize("provider", SIGNED)
def test_every_byte_of_the_body_is_covered(provider):
    make, sign = SIGNED[provider]
    verifier, headers = make(SECRET), sign(BODY)
    assert passes(verifier, BODY, headers)
    for at in range(len(BODY)):
        assert not passes(verifier, BODY[:at] + bytes([BODY[at] ^ 1]) + BODY[at + 1 :], headers)


@pytest.mark.parametrize("provider", SIGNED)
async def test_the_signature_covers_the_bytes_and_not_the_value(engine, provider):
    make, sign = SIGNED[provider]
    body = rb'{ "a":"\/", "n":1.0 }'
    async with receiving(engine, verifier=make(SECRET)) as (hook, triggers):
        assert (await post(hook.port, body, headers=sign(body))).status == 200
        assert (await post(hook.port, b'{"a":"/","n":1.0}', headers=sign(body))).status == 401
        marked = b"\xef\xbb\xbf" + body
        assert (await post(hook.port, marked, headers=sign(marked))).status == 200
        assert (await post(hook.port, marked, headers=sign(body))).status == 401
        assert (await post(hook.port, body, headers=sign(body) | FORM)).status == 200  # curl -d
        assert (await post(hook.port, b"NaN", headers=sign(b"NaN"))).status == 400
    assert [trigger.payload for trigger in triggers] == [{"a": "/", "n": 1.0}] * 3


@pytest.mark.parametrize("provider", SIGNED)
def test_any_of_several_secrets_will_do(provider):
    make, sign = SIGNED[provider]
    verifier = make([OTHER, SECRET])
    assert passes(verifier, BODY, sign(BODY)) and passes(verifier, BODY, sign(BODY, OTHER))
    assert not passes(verifier, BODY, sign(BODY, "whsec_Y2Nj"))


@pytest.mark.parametrize("provider", TIMED)
def test_the_timestamp_must_be_near_and_is_signed(provider):
    make, sign = TIMED[provider]
    now = int(time.time())
    for skew, expected in (-280, True), (280, True), (-320, False), (320, False):
        assert passes(make(SECRET), BODY, sign(BODY, at=now + skew)) is expected
    assert passes(make(SECRET, tolerance=600), BODY, sign(BODY, at=now - 320))
    old = sign(BODY, at=now - 999)
    refreshed = {name: value.replace(str(now - 999), str(now)) for name, value in old.items()}
    assert not passes(make(SECRET), BODY, refreshed)


@pytest.mark.parametrize("provider", TIMED)
async def test_a_timestamp_that_is_no_number_gets_401(engine, provider):
    make, sign = TIMED[provider]
    now = int(time.time())
    async with receiving(engine, verifier=make(SECRET)) as (hook, _):
        for bad in "", "soon", "nan", "1e9", "-1", "\xb2", "9" * 5000:
            headers = {name: v.replace(str(now), bad) for name, v in sign(BODY, at=now).items()}
            assert (await post(hook.port, BODY, headers=headers)).status == 401


@pytest.mark.parametrize("make", CLASSES)
@pytest.mark.parametrize("secret", ["", b"", None, " \n", [], [SECRET, ""], (None,)])
def test_an_empty_secret_is_refused(make, secret):
    with pytest.raises(ValueError, match="empty secret"):
        make(secret)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: GitHubVerifier(1234),
        lambda: GitHubVerifier(SECRET, principal=""),
        lambda: SlackVerifier(SECRET, tolerance=float("nan")),
        lambda: StandardWebhooksVerifier("whsec_"),
        lambda: StandardWebhooksVerifier(SECRET + " is not base64"),
        lambda: TokenVerifier(SECRET, header=""),
        lambda: TokenVerifier(SECRET, header="x-token", query="token"),
    ],
)
def test_other_mistakes_fail_at_construction(mistake):
    with pytest.raises((ValueError, TypeError)) as caught:
        mistake()
    assert SECRET[6:] not in str(caught.value)


@pytest.mark.parametrize("make", CLASSES)
def test_the_repr_has_no_secret(make):
    assert repr(make(SECRET, principal="p")) == f"<{make.__name__} for 'p'>"


def test_githubs_published_example():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    verifier = GitHubVerifier("It's a Secret to Everybody")
    assert passes(verifier, b"Hello, World!", {"X-Hub-Signature-256": signature})


@pytest.mark.parametrize(
    ("body", "status", "payloads"),
    [
        (b"payload=%7B%22zen%22%3A%22a+b%22%7D", 200, [{"zen": "a b"}]),
        (b"other=1", 400, []),
        (b"payload=%7B", 400, []),
        (b"payload=%22%FF%22", 400, []),
    ],
)
async def test_githubs_form_encoding(engine, body, status, payloads):
    response, triggers = await send(engine, GitHubVerifier(SECRET), body, github(body) | FORM)
    assert (response.status, [trigger.payload for trigger in triggers]) == (status, payloads)


async def test_githubs_ping_starts_no_run(engine):
    ping = {"X-GitHub-Event": "ping"}
    async with receiving(engine, verifier=GitHubVerifier(SECRET)) as (hook, triggers):
        assert (await post(hook.port, BODY, headers=github(BODY) | ping)).status == 200
        assert (await post(hook.port, BODY, headers=ping)).status == 401
    assert triggers == []


async def test_a_gzipped_body_is_signed_as_sent(engine):
    body = gzip.compress(BODY)
    headers = github(body) | {"Content-Encoding": "gzip"}
    _, [trigger] = await send(engine, GitHubVerifier(SECRET), body, headers)
    assert trigger.payload == json.loads(BODY)


async def test_slacks_handshakes_start_no_run(engine):
    body, check = b'{"type": "url_verification", "challenge": "c-1"}', b"ssl_check=1&token=t"
    async with receiving(engine, verifier=SlackVerifier(SECRET)) as (hook, triggers):
        response = await post(hook.port, body, headers=slack(body))
        assert (response.status, response.body) == (200, b"c-1")
        assert (await post(hook.port, body)).status == 401
        assert (await post(hook.port, check, headers=slack(check) | FORM)).status == 200
    assert triggers == []


@pytest.mark.parametrize("interaction", [False, True])
async def test_slacks_commands_and_interactions(engine, interaction):
    payload = {"command": "/ask", "text": "é & more", "blank": "", "trigger_id": "t-1"}
    sent = payload | {"token": "a secret, which is left out"}
    body = urlencode({"payload": json.dumps(sent)} if interaction else sent).encode()
    _, [trigger] = await send(engine, SlackVerifier(SECRET), body, slack(body) | FORM)
    assert (trigger.payload, trigger.id) == (payload, "t-1")


async def test_a_slack_event_sent_twice_during_its_run_runs_once(engine, nursery):
    hook = WebhookTrigger(0, "/hook", verifier=SlackVerifier(SECRET), engine=engine)
    runs, may_finish = [], trio.Event()

    async def handler(trigger, agent):
        runs.append(trigger.id)
        await may_finish.wait()

    ambient = AmbientAgent(None, hook, handler=handler)
    await nursery.start(ambient.run)
    for retry in {}, {"X-Slack-Retry-Num": "1"}:
        assert (await post(hook.port, BODY, headers=slack(BODY) | retry)).status == 200
    may_finish.set()
    await ambient.drain(5)
    assert runs == ["d-1"]


async def test_a_delivery_that_failed_runs_when_it_is_sent_again(engine, nursery):
    hook = WebhookTrigger(0, "/hook", verifier=GitHubVerifier(SECRET), engine=engine)
    errors = [RuntimeError("the first run fails")]

    async def handler(trigger, agent):
        if errors:
            raise errors.pop()

    ambient = AmbientAgent(None, hook, handler=handler)
    outputs = ambient.take_output(8)
    await nursery.start(ambient.run)
    for failed in True, False:
        assert (await post(hook.port, BODY, headers=github(BODY))).status == 200
        with trio.fail_after(5):
            assert ((await outputs.receive()).error is not None) is failed
        await trio.testing.wait_all_tasks_blocked()


async def test_a_delivery_that_got_503_runs_when_it_is_sent_again(engine, nursery, monkeypatch):
    monkeypatch.setattr("trio_ambient.sources.webhook.endpoint.QUEUE_WAIT_SECONDS", 0.2)
    hook = WebhookTrigger(0, "/hook", verifier=GitHubVerifier(SECRET), engine=engine)
    runs = []

    async def handler(trigger, agent):
        runs.append(trigger.id)

    async def deliver(id):
        headers = github(BODY) | {"X-GitHub-Delivery": id}
        return (await post(hook.port, BODY, headers=headers)).status

    ambient = AmbientAgent(None, hook, handler=handler, max_pending=1)
    await nursery.start(ambient.run)
    ambient.pause()
    assert [await deliver("a"), await deliver("b")] == [200, 503]
    ambient.resume()
    assert await deliver("b") == 200
    await ambient.drain(5)
    assert runs == ["a", "b"]


def test_stripe_may_send_several_signatures_but_only_v1_counts():
    now = int(time.time())
    old, new = (stripe_(BODY, secret, now)["Stripe-Signature"] for secret in (OTHER, SECRET))
    verifier = StripeVerifier(SECRET)
    assert passes(verifier, BODY, {"Stripe-Signature": f"{old},{new.split(',')[1]},v0=00"})
    assert not passes(verifier, BODY, {"Stripe-Signature": new.replace("v1=", "v0=")})


def test_standard_webhooks_signs_the_id_and_may_send_several_signatures():
    headers, verifier = standard(BODY), StandardWebhooksVerifier(SECRET)
    several = f"v1a,AAAA v1,AAAA {headers['webhook-signature']}"
    assert passes(verifier, BODY, headers | {"webhook-signature": several})
    assert not passes(verifier, BODY, headers | {"webhook-id": "d-2"})


@pytest.mark.parametrize("secret", [SECRET[6:], SECRET.rstrip("="), SECRET + "\n", b"a" * 25])
def test_spellings_of_a_standard_webhooks_secret(secret):
    assert passes(StandardWebhooksVerifier(secret), BODY, standard(BODY))


async def test_an_unsigned_id_of_the_other_header_family_is_not_used(engine):
    headers = standard(BODY, prefix="svix") | {"webhook-id": "other"}
    _, [trigger] = await send(engine, StandardWebhooksVerifier(SECRET), BODY, headers)
    assert trigger.id == "d-1"


async def test_a_standard_webhooks_challenge_starts_no_run(engine):
    headers = standard(BODY) | {"webhook-challenge": "c"}
    response, triggers = await send(engine, StandardWebhooksVerifier(SECRET), BODY, headers)
    assert (response.status, triggers) == (200, [])
    proof = standardwebhooks.Webhook(SECRET).endpoint_verification_response("c")
    assert response.headers["webhook-challenge-response"] == proof


@pytest.mark.parametrize(
    ("options", "path", "headers", "status"),
    [
        ({}, "/hook", {"Authorization": "Bearer s3c+ret"}, 200),
        ({}, "/hook", {"Authorization": "bearer  next"}, 200),
        ({}, "/hook", {"Authorization": "s3c+ret"}, 200),
        ({}, "/hook", {"Authorization": "Bearer s3c+re"}, 401),
        ({}, "/hook", {"Authorization": "Bearer"}, 401),
        ({}, "/hook", {"Authorization": "\xff"}, 401),
        ({}, "/hook?token=next", {}, 401),
        ({"header": "X-Gitlab-Token"}, "/hook", {"x-gitlab-token": "s3c+ret"}, 200),
        ({"header": "X-Gitlab-Token"}, "/hook", {"Authorization": "s3c+ret"}, 401),
        ({"query": "token"}, "/hook?a=1&token=s3c+ret", {}, 200),
        ({"query": "token"}, "/hook?token=s3c%2Bret", {}, 200),
        ({"query": "token"}, "/hook?token=%FF", {}, 401),
        ({"query": "token"}, "/hook", {"Authorization": "s3c+ret"}, 401),
    ],
)
async def test_tokens(engine, options, path, headers, status, caplog):
    caplog.set_level(logging.DEBUG)
    verifier = TokenVerifier(["s3c+ret", "next\n"], **options)
    response, triggers = await send(engine, verifier, BODY, headers, path=path)
    assert response.status == status
    assert [trigger.principal for trigger in triggers] == ["token"] * (status == 200)
    assert "s3c" not in caplog.text + str([trigger.headers for trigger in triggers])
