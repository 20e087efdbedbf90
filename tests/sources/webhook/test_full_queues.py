"""What a sender is told when its tenant, or the whole queue, has no room."""

import json
from contextlib import suppress

import pytest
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


@pytest.mark.parametrize("seconds", [0, 0.008], ids=["fast machine", "busy machine"])
async def test_quick_runs_go_ahead_of_new_requests(engine, nursery, mock_clock, seconds):
    depths = []

    async def quick(trigger):
        depths.append(ambient.queue_depth)
        mock_clock.jump(seconds)
        await trio.lowlevel.checkpoint()

    hook = WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent.from_handler(quick, hook, max_concurrent_triggers=1)
    await nursery.start(ambient.run)
    await flood(hook.port, senders=48, each=6)
    await ambient.drain()
    assert len(depths) == 288
    assert max(depths) < 110  # two requests from each sender, and a few more


async def test_a_burst_that_meets_slow_runs_is_accepted_at_once(engine, nursery, mock_clock):
    async def slow(trigger):
        await trio.sleep_forever()

    hook = WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent.from_handler(slow, hook)
    await nursery.start(ambient.run)
    await flood(hook.port, senders=20, each=5)  # the clock stands still
    assert ambient.statistics().accepted == 100


async def test_a_batch_is_not_paced_event_by_event(engine, nursery, mock_clock):
    async def busy(trigger):
        while True:
            mock_clock.jump(0.002)
            await trio.lowlevel.checkpoint()

    def event(number):
        return {"specversion": "1.0", "id": str(number), "source": "s", "type": "t"}

    async def send(kind, body):
        headers = {"content-type": f"application/{kind}+json"}
        return (await post(hook.port, json.dumps(body).encode(), headers=headers)).status

    hook = WebhookTrigger(0, "/hook", engine=engine, envelope="cloudevents")
    ambient = AmbientAgent.from_handler(busy, hook, max_concurrent_triggers=1)
    await nursery.start(ambient.run)
    assert await send("cloudevents", event("first")) == 200
    assert await send("cloudevents-batch", [event(number) for number in range(250)]) == 200
    assert ambient.statistics().accepted == 251


async def test_a_cancel_while_requests_are_paced_accounts_for_every_200(engine, mock_clock):
    answered, scope = [], trio.CancelScope()

    async def quick(trigger):
        await trio.lowlevel.checkpoint()
        if any("hold" in waits_in(task) for task in tasks_under(root)):
            scope.cancel()

    async def send():
        with suppress(trio.BrokenResourceError, OSError, EOFError):
            for _ in range(20):
                answered.append((await post(hook.port, b"1")).status)

    root, hook = trio.lowlevel.current_task(), WebhookTrigger(0, "/hook", engine=engine)
    ambient = AmbientAgent.from_handler(quick, hook, max_concurrent_triggers=1)
    with scope:
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            async with trio.open_nursery() as senders:
                for _ in range(48):
                    senders.start_soon(send)
            pytest.fail("no request was ever paced")
    totals = ambient.statistics()
    assert answered.count(200) <= totals.accepted == totals.completed + totals.cancelled


def tasks_under(task):
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield child
            yield from tasks_under(child)


def waits_in(task):
    return [frame.f_code.co_name for frame, _ in task.iter_await_frames()]
