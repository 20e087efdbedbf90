"""What a sender is told when its tenant, or the whole queue, has no room."""

import json

import trio

from tests.harness import until
from tests.http_client import post
from trio_ambient import AmbientAgent, Tenants, WebhookTrigger
from trio_ambient.sources.webhook import endpoint


async def nothing(trigger):
    pass


async def test_only_the_full_tenant_gets_429(engine, location_or_none, nursery, monkeypatch):
    # With no end to the wait for room, a refusal can only be one that was given at once.
    monkeypatch.setattr(endpoint, "QUEUE_WAIT_SECONDS", 3600)
    hook = WebhookTrigger(0, "/hook", engine=engine)
    tenants = Tenants(lambda trigger: trigger.payload, max_pending=2)
    ambient = AmbientAgent.from_handler(nothing, hook, store=location_or_none, tenants=tenants)
    ambient.pause()
    await nursery.start(ambient.run)
    with trio.fail_after(20):
        got = [await post(hook.port, name) for name in [b'"noisy"'] * 3 + [b'"quiet"']]
        assert [response.status for response in got] == [200, 200, 429, 200]
        assert int(got[2].headers["retry-after"]) >= 1
        assert (hook.refusals()["tenant_full"], hook.refusals()["queue_full"]) == (1, 0)
        ambient.resume()
        await until(lambda: ambient.statistics().completed == 3)
        assert (await post(hook.port, b'"noisy"')).status == 200
    await ambient.drain()


async def test_a_queue_past_its_bytes_counts_as_full(engine, nursery, monkeypatch):
    monkeypatch.setattr(endpoint, "QUEUE_WAIT_SECONDS", 3600)
    hook, body = WebhookTrigger(0, "/hook", engine=engine), json.dumps("x" * 20_000).encode()
    ambient = AmbientAgent.from_handler(nothing, hook, max_pending_bytes=10_000)
    ambient.pause()
    await nursery.start(ambient.run)
    with trio.fail_after(20):
        first, second = await post(hook.port, body), await post(hook.port, body)
    assert (first.status, second.status, second.headers["retry-after"]) == (200, 503, "1")
    assert (hook.refusals()["queue_full"], hook.refusals()["not_running"]) == (1, 0)


async def flood(port, senders, each):
    async def send():
        for _ in range(each):
            assert (await post(port, b"1")).status == 200

    async with trio.open_nursery() as nursery:
        for _ in range(senders):
            nursery.start_soon(send)


async def test_a_burst_that_meets_slow_runs_is_accepted_at_once(engine, nursery, mock_clock):
    async def slow(trigger):
        await trio.sleep_forever()

    hook = WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent.from_handler(slow, hook)
    await nursery.start(ambient.run)
    await flood(hook.port, senders=20, each=5)  # the clock stands still
    assert ambient.statistics().accepted == 100
