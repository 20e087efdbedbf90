"""The table in docs/flow-control.md: a test named `test_<row>_with_<column>` for each cell."""

import pytest
import trio

from tests.harness import first_letter
from trio_ambient import (
    AmbientAgent,
    Batch,
    FunctionAgent,
    Retry,
    Tenants,
    Throttle,
    WhenBusy,
)

from .world import code_of, reason_of

PAIRS = Batch(2, max_wait=10)
ONE_SLOT = {"max_concurrent_triggers": 1, "paused": True}
BY_LETTER = Tenants(first_letter)


def urgency(trigger):
    return 100 * trigger.payload.count("!")


def second_letter(trigger):
    return trigger.payload[1]


async def order_of(world, *payloads):
    await world.submit_all(*payloads)
    await world.resume()
    await world.finish_all()
    return world.started


async def turns_of(world, *payloads, **options):
    """What an agent's turns saw: the session, the triggers and the user's message."""
    turns = []

    async def note(ctx):
        seen = tuple(trigger.payload for trigger in ctx.triggers)
        turns.append((ctx.session.id, seen, ctx.user_content.text()))

    ambient = AmbientAgent.from_agent(
        FunctionAgent("agent", note), store=world.store, max_concurrent_triggers=1, **options
    )
    ambient.pause()
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        handles = [await ambient.submit(payload) for payload in payloads]
        ambient.resume()
        await world.wait(10)
        for handle in handles:
            await handle.result()
        nursery.cancel_scope.cancel()
    return turns


async def test_batch_with_key(start):
    async with start(batch=PAIRS, key=first_letter) as world:
        await world.submit_all("a1", "b1", "a2", "a3", "a4", "b2")
        assert world.started == [("a1", "a2"), ("b1", "b2")]
        await world.finish(("a1", "a2"))
        assert world.started[2:] == [("a3", "a4")]


async def test_batch_with_session(start):
    options = {"session": second_letter, "key": first_letter, "batch": Batch(max_wait=10)}
    async with start() as world:
        turns = await turns_of(
            world, "ax1", "ax2", "ay3", prompt=lambda batch: f"{len(batch)} alerts", **options
        )
    assert turns == [("x", ("ax1", "ax2"), "2 alerts"), ("y", ("ay3",), "1 alerts")]


async def test_batch_with_duplicates(start):
    async with start(batch=PAIRS) as world:
        for payload in "aabab":
            handle = await world.deliver(payload, id=payload)
        await world.finish(("a", "b"), OSError())
        assert await code_of(handle.result()) == "run.dead"
        for payload in "ba":
            await world.deliver(payload, id=payload)
    assert world.started == [("a", "b"), ("b", "a")]


async def test_a_dead_batch_can_be_retried_though_one_of_its_triggers_came_again(start):
    async with start(batch=PAIRS) as world:
        for payload in "ab":
            handle = await world.deliver(payload, id=payload)
        await world.finish(("a", "b"), OSError())
        for payload in "ac":
            await world.deliver(payload, id=payload)
        await world.finish(("a", "c"))
        await world.ambient.inspector.retry(handle.id)
        await world.settle()
        await world.finish_all()
    assert world.started == [("a", "b"), ("a", "c"), ("a", "b")]


async def test_batch_with_retry(start):
    async with start(batch=Batch(max_wait=1), retry=Retry(2, 5, jitter=0)) as world:
        await world.submit_all(1, 2)
        await world.wait(1)
        await world.finish((1, 2), OSError())
        await world.submit(3)
        await world.wait(5)
        await world.finish_all()
    assert world.started == [(1, 2), (1, 2), (3,)]


async def test_batch_with_delay(start):
    async with start(batch=Batch(max_wait=10)) as world, trio.open_nursery() as nursery:
        late = await world.submit("late", delay=5)
        nursery.start_soon(late.result)
        first = await world.submit("first")
        await world.wait(10)
        await world.finish(("first", "late"), "both")
        record = await world.ambient.handle(late.id).record()
    assert (record.id, record.result) == (first.id, "both")


async def test_batch_with_throttle(start):
    async with start(batch=PAIRS, key=first_letter, throttle=Throttle(1, 5)) as world:
        await world.submit_all("a1", "a2", "b1", "b2")
        assert world.started == [("a1", "a2")]
        await world.wait(5)
        assert world.started[1:] == [("b1", "b2")]


def test_batch_with_debounce():
    with pytest.raises(ValueError, match="quiet"):
        AmbientAgent(None, handler=print, batch=PAIRS, debounce=1)


@pytest.mark.parametrize("when_busy", ["skip", "keep_latest", "replace"])
def test_batch_with_when_busy(when_busy):
    with pytest.raises(ValueError, match="drops some"):
        AmbientAgent.from_handler(print, batch=PAIRS, when_busy=when_busy)


async def test_priority_with_batch(start):
    async with start(batch=PAIRS, key=first_letter, priority=urgency, **ONE_SLOT) as world:
        assert await order_of(world, "a1", "a2", "b1", "b2!") == [("b1", "b2!"), ("a1", "a2")]


async def test_priority_with_key(start):
    async with start(key=first_letter, priority=urgency, **ONE_SLOT) as world:
        assert await order_of(world, "a1", "b1", "a2!") == ["a1", "a2!", "b1"]


async def test_priority_with_session(start):
    async with start() as world:
        turns = await turns_of(world, "a1", "a2!!", "b!", session=first_letter, priority=urgency)
    assert [seen for _, (seen,), _ in turns] == ["b!", "a1", "a2!!"]


async def test_priority_with_duplicates(start):
    async with start(**ONE_SLOT) as world:
        await world.submit("a")
        await world.submit("b", id="1")
        await world.submit("b", id="1", priority=100)
        assert await order_of(world) == ["a", "b"]


async def test_priority_with_retry(start):
    async with start(priority=urgency, retry=Retry(2, 0), max_concurrent_triggers=1) as world:
        await world.submit_all("a!", "b")
        await world.finish("a!", OSError())
        assert await order_of(world) == ["a!", "a!", "b"]


async def test_priority_with_delay(start):
    async with start(max_concurrent_triggers=1) as world:
        await world.submit("urgent", delay=5, priority=100)
        await world.submit_all("a", "b")
        await world.wait(5)
        assert await order_of(world) == ["a", "urgent", "b"]


async def test_priority_with_throttle(start):
    async with start(priority=urgency, throttle=Throttle(1, 5)) as world:
        await world.submit_all("a", "b", "c!")
        assert world.started == ["a"]
        await world.wait(5)
        assert world.started == ["a", "c!"]


async def test_priority_with_debounce(start):
    async with start(priority=urgency, key=first_letter, debounce=1, **ONE_SLOT) as world:
        await world.submit_all("a!", "b", "a", "c", "c!")
        await world.wait(1)
        assert await order_of(world) == ["c!", "b", "a"]


async def test_priority_with_when_busy(start):
    async with start(priority=urgency, when_busy=WhenBusy.SKIP) as world:
        assert await order_of(world, "a", "b!") == ["a"]


async def test_tenants_with_batch(start):
    async with start(batch=PAIRS, tenants=BY_LETTER) as world:
        await world.submit_all("a1", "b1", "a2", "b2")
        assert world.started == [("a1", "a2"), ("b1", "b2")]
    async with start(batch=PAIRS, tenants=BY_LETTER, key=lambda t: "one", name="keyed") as world:
        assert await order_of(world, "a1", "b1", "b2", "a2") == [("a1", "a2"), ("b1", "b2")]


async def test_tenants_with_priority(start):
    async with start(tenants=BY_LETTER, priority=urgency, **ONE_SLOT) as world:
        assert await order_of(world, "a1", "b1", "b2!", "b3!") == ["a1", "b2!", "b3!", "b1"]


async def test_tenants_with_key(start):
    async with start(tenants=Tenants(first_letter, max_running=1), key=second_letter) as world:
        *_, behind = await world.submit_all("ax", "ay", "by")
        assert (world.started, await reason_of(behind)) == (["ax"], "key")
        assert await order_of(world) == ["ax", "ay", "by"]


async def test_tenants_with_session(start):
    async with start() as world:
        turns = await turns_of(
            world, "ax", "ay", "az", "bw", session=second_letter, tenants=BY_LETTER
        )
    assert [session for session, _, _ in turns] == ["x", "w", "y", "z"]


async def test_tenants_with_duplicates(start):
    async with start(tenants=BY_LETTER) as world:
        first, other, repeat = [await world.submit(each, id="1") for each in ("a1", "b1", "a2")]
        assert first == repeat != other


async def test_tenants_with_retry(start):
    tenants = Tenants(first_letter, max_running=1, throttle=Throttle(2, 60))
    async with start(tenants=tenants, retry=Retry(2, 5, jitter=0)) as world:
        first, _ = await world.submit_all("a1", "a2")
        await world.finish("a1", OSError())
        await world.finish("a2")
        await world.wait(5)
        assert (world.started, await reason_of(first)) == (["a1", "a2"], "throttle")


async def test_tenants_with_delay(start):
    async with start(tenants=Tenants(first_letter, max_pending=1, max_running=1)) as world:
        for payload in ("a1", "a2", "a3"):
            await world.submit(payload, delay=5)
        await world.wait(5)
        assert world.started == ["a1"]
        assert await order_of(world) == ["a1", "a2", "a3"]


async def test_tenants_with_throttle(start):
    async with start(tenants=BY_LETTER, throttle=Throttle(2, 5), paused=True) as world:
        assert sorted(await order_of(world, "a1", "a2", "a3", "b1")) == ["a1", "b1"]


async def test_tenants_with_debounce(start):
    async with start(tenants=BY_LETTER, debounce=1) as world:
        await world.submit_all("a1", "b1", "a2")
        await world.wait(1)
        assert sorted(world.started) == ["a2", "b1"]


async def test_tenants_with_when_busy(start):
    async with start(tenants=BY_LETTER, when_busy=WhenBusy.SKIP) as world:
        assert await order_of(world, "a1", "b1", "a2") == ["a1", "b1"]
