"""Tokens shaped as Google's, with the keys served on loopback."""

import json
import logging
import sys
import time
from contextlib import suppress
from functools import cache

import pytest
import trio

from tests.http_client import post
from trio_ambient import AmbientError, GoogleOIDCVerifier, WebhookRejected, WebhookRequest

from .receiver import receiving

jwt = pytest.importorskip("jwt", reason="needs the oidc extra")
rsa = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.rsa")
pytest.importorskip("httpx2", reason="needs the oidc extra")

AUDIENCE, ACCOUNT = "https://agent.example/hook", "push@shop.iam.gserviceaccount.com"


@cache
def private_key(key_id):
    return rsa.generate_private_key(65537, 2048)


def token(key_id="a", *, key=None, algorithm="RS256", age=0, **changes):
    issued = int(time.time()) - age
    claims = {"iss": "https://accounts.google.com", "aud": AUDIENCE, "sub": "1", "email": ACCOUNT}
    claims |= {"email_verified": True, "iat": issued, "exp": issued + 3600} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    key = None if algorithm == "none" else key or private_key(key_id)
    return jwt.encode(claims, key, algorithm, {"kid": key_id})


def bearer(*arguments, **options):
    return WebhookRequest({"Authorization": f"Bearer {token(*arguments, **options)}"}, b"")


class KeyServer:
    def __init__(self):
        self.key_ids, self.fetches, self.status, self.body = ["a"], 0, 200, None
        self.asked, self.hangs = trio.Event(), False

    async def answer(self, stream):
        await stream.receive_some()
        self.fetches += 1
        self.asked.set()
        if self.hangs:
            await trio.sleep_forever()
        keys = [
            jwt.algorithms.RSAAlgorithm.to_jwk(private_key(each).public_key(), as_dict=True)
            | {"kid": each, "alg": "RS256", "use": "sig"}
            for each in self.key_ids
        ]
        body = self.body or json.dumps({"keys": keys}).encode()
        head = b"HTTP/1.1 %d X\r\nCache-Control: public, max-age=600\r\nContent-Length: %d\r\n\r\n"
        with suppress(trio.BrokenResourceError):
            await stream.send_all(head % (self.status, len(body)) + body)


@pytest.fixture
async def google(nursery, mock_clock):
    server = KeyServer()
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, server.answer, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}/certs"
    server.verifier = GoogleOIDCVerifier(AUDIENCE, [ACCOUNT, "other@shop.example"], keys_url=url)
    return server


async def test_an_authenticated_push(engine, google):
    body = b'{"message": {"data": "MQ==", "messageId": "7"}}'
    async with receiving(engine, envelope="pubsub", verifier=google.verifier) as (hook, triggers):
        for each in token(), token(iss="accounts.google.com", age=-30):
            await post(hook.port, body, headers={"Authorization": f"Bearer {each}"})
    assert [(trigger.principal, trigger.payload["data"]) for trigger in triggers] == [
        (ACCOUNT, 1)
    ] * 2
    assert "authorization" not in triggers[0].headers
    assert google.fetches == 1


async def test_any_other_token_gets_401_and_stays_out_of_the_log(engine, google, caplog):
    caplog.set_level(logging.INFO)
    tokens = [
        *(token(age=3700), token(age=-300), token(exp=None)),
        *(token(aud="https://other.example"), token(aud=None)),
        *(token(iss="https://evil.example"), token(iss="google.com"), token(iss=None)),
        *(token(email="stranger@other.example"), token(email=None), token(email_verified=False)),
        *(token(key=private_key("b")), token("b"), token()[:-9], "not.a.token", "\xe9\xe9"),
        *(token(algorithm="none"), token(algorithm="HS256", key="k" * 32)),
    ]
    async with receiving(engine, verifier=google.verifier) as (hook, triggers):
        for value in [*(f"Bearer {each}" for each in tokens), f"Basic {token()}", ""]:
            assert (await post(hook.port, headers={"Authorization": value})).status == 401, value
    assert (triggers, google.fetches) == ([], 1)
    assert "InvalidAudienceError" in caplog.text
    assert not any(each in caplog.text for each in tokens)


async def test_requests_that_arrive_together_share_one_fetch(google):
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(google.verifier.verify, bearer())
    assert google.fetches == 1


async def test_keys_are_rotated(google, mock_clock):
    await google.verifier.verify(bearer("a"))
    google.key_ids = ["a", "b"]
    mock_clock.jump(10)
    assert await google.verifier.verify(bearer("b")) == ACCOUNT
    google.key_ids = ["b"]
    mock_clock.jump(599)
    assert await google.verifier.verify(bearer("a")) == ACCOUNT
    mock_clock.jump(1)
    with pytest.raises(WebhookRejected, match="Google's keys"):
        await google.verifier.verify(bearer("a"))


async def test_known_keys_outlast_an_outage_for_a_day(google, mock_clock):
    await google.verifier.verify(bearer())
    google.status = 503
    mock_clock.jump(80_000)
    assert await google.verifier.verify(bearer()) == ACCOUNT
    mock_clock.jump(7000)
    with pytest.raises(AmbientError, match="cannot fetch the signing keys"):
        await google.verifier.verify(bearer())


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", b'{"keys": []}', b'{"keys": [1]}', b" " * 900_000], ids=range(5)
)
async def test_without_keys_the_sender_gets_500_until_they_are_back(google, mock_clock, body):
    google.body, headers = body, {"Authorization": f"Bearer {token()}"}
    async with receiving("hypercorn", verifier=google.verifier) as (hook, _):
        assert [(await post(hook.port, headers=headers)).status for _ in range(2)] == [500, 500]
        assert google.fetches == 1
        google.body = None
        mock_clock.jump(10)
        assert (await post(hook.port, headers=headers)).status == 200


async def test_a_fetch_has_a_deadline(google, mock_clock, nursery):
    async def let_time_pass():
        await google.asked.wait()
        mock_clock.jump(5)

    google.hangs = True
    nursery.start_soon(let_time_pass)
    with pytest.raises(AmbientError, match="TooSlowError"):
        await google.verifier.verify(bearer())


async def test_a_cancelled_fetch_leaves_the_verifier_usable(google):
    google.hangs = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(google.verifier.verify, bearer())
        await google.asked.wait()
        nursery.cancel_scope.cancel()
    google.hangs = False
    assert await google.verifier.verify(bearer()) == ACCOUNT


@pytest.mark.parametrize(
    "mistake",
    [
        {"audience": ""},
        {"service_account": None},
        {"service_account": []},
        {"keys_url": "http://a"},
    ],
)
def test_a_mistake_fails_at_construction(mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        GoogleOIDCVerifier(**{"audience": AUDIENCE, "service_account": ACCOUNT, **mistake})


def test_it_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jwt", None)
    monkeypatch.delitem(sys.modules, "trio_ambient.sources.webhook.signing_keys", False)
    with pytest.raises(ImportError, match="'oidc' extra"):
        GoogleOIDCVerifier(AUDIENCE, ACCOUNT)
