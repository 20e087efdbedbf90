"""What a webhook holds in memory, and what it keeps out of its triggers."""

import gc

import pytest
import trio

from tests.harness import until
from tests.http_client import connect, post, request_bytes
from tests.queues import serving
from trio_ambient import AmbientAgent, GitHubVerifier, MetaVerifier, TokenVerifier, WebhookTrigger
from trio_ambient.sources.webhook.listener import Connection

from .receiver import receiving
from .test_verifiers import SECRET, github


@pytest.mark.parametrize(
    ("verifier", "size"),
    [(GitHubVerifier(SECRET), 25_000_000), (MetaVerifier(SECRET, verify_token="t"), 3_000_000)],
    ids=["github", "meta"],
)
async def test_a_providers_largest_body_is_taken_by_default(engine, verifier, size):
    body = b"1".ljust(size)
    async with receiving(engine, verifier=verifier) as (hook, triggers):
        assert (await post(hook.port, body, headers=github(body))).status == 200
        too_large = {"Content-Length": 2 * size}
        assert (await post(hook.port, b"", headers=too_large)).status == 413
    assert [trigger.payload for trigger in triggers] == [1]


async def test_large_bodies_share_one_budget_that_small_ones_do_not_need(engine, monkeypatch):
    monkeypatch.setattr("trio_ambient.sources.webhook.endpoint.SMALL_BODY_BYTES", 100)
    monkeypatch.setattr("trio_ambient.sources.webhook.endpoint.LARGE_BODIES_BYTES", 1500)
    large = b"1".ljust(1000)
    async with receiving(engine) as (hook, _), connect(hook.port) as slow:
        await slow.send(request_bytes(large)[:-1])
        with trio.fail_after(20):
            while (await post(hook.port, large)).status != 503:
                pass
        assert (await post(hook.port, b"1")).status == 200
        await slow.send(b" ")
        assert (await slow.response()).status == 200
        assert (await slow.post(large)).status == 200


async def test_a_closed_connection_is_freed_without_the_garbage_collector(engine):
    def connections():
        return sum(type(each) is Connection for each in gc.get_objects())

    async with receiving(engine) as (hook, _):
        gc.collect()
        before = connections()
        gc.disable()
        try:
            for headers in [{}, {"Connection": "close"}] * 5:
                await post(hook.port, headers=headers)
            await until(lambda: connections() <= before + 1)  # a loop's variable holds one
        finally:
            gc.enable()


async def test_credentials_and_an_echoed_token_stay_out_of_the_headers(engine):
    secret = dict.fromkeys(
        ["X-Api-Key", "Apikey", "X-Auth-Token", "X-Amz-Security-Token", "Cf-Access-Jwt-Assertion"],
        "s3cret",
    )
    secret["X-Original-URI"] = "/hook?token=s3cret%2B"
    secret["Referer"] = "https://login.example/?next=%2Fhook%3Ftoken%3Ds3cret%252B"
    kept = {"idempotency-key": "1", "i-twilio-idempotency-token": "2", "x-event-key": "push"}
    async with receiving(engine, verifier=TokenVerifier("s3cret+", query="token")) as (hook, got):
        await post(hook.port, path="/hook?a=1&token=s3cret%2B", headers=secret | kept)
    assert got[0].headers == kept | {"host": "test", "content-length": "2"}


async def test_no_secret_of_a_request_reaches_the_store(engine, tmp_path):
    hook = WebhookTrigger(0, "/hook", engine=engine, envelope="cloudevents")
    headers = dict.fromkeys(["X-Auth", "X-Webhook-Key", "Ce-Authtoken"], "s3cret")
    headers |= {"Ce-Specversion": "1.0", "Ce-Id": "1", "Ce-Source": "shop", "Ce-Type": "sale"}
    urls = ["/a?api_key=s3cret", "/a?b=1&sig=s3cret", "/?to=%2F%3Fcode%3Ds3cret", "ws://u:s3cret@h"]
    headers |= {f"X-Url-{n}": url for n, url in enumerate([*urls, "/a?page=kept"])}
    handled = []

    async def handle(trigger):
        handled.append(trigger)

    async with serving(AmbientAgent.from_handler(handle, hook, store=tmp_path / "ambient.db")):
        assert (await post(hook.port, headers=headers)).status == 200
        await until(lambda: handled)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"page=kept" in stored and b"s3cret" not in stored
