"""Batches, priorities, tenants and bytes, on every queue."""

from datetime import UTC, datetime

import pytest
import trio

from tests.harness import first_letter
from trio_ambient import Batch, Tenants, Throttle, WhenBusy

from .world import code_of, reason_of, status_of


async def test_a_batch_closes_when_full_when_quiet_or_when_old(start):
    async with start(batch=Batch(3, quiet=4, max_wait=10), key=first_letter) as world:
        full = await world.submit_all("f1", "f2", "f3", "f4")
        assert world.started == [("f1", "f2", "f3")]
        assert [handle.id == full[0].id for handle in full] == [True, True, True, False]
        await world.finish(("f1", "f2", "f3"), "digest")
        assert await full[2].result() == "digest"
        assert await reason_of(full[3]) == "batch"
        await world.wait(4)
        assert world.started[1:] == [("f4",)]

    async with start(batch=Batch(99, quiet=4, max_wait=10), name="endless") as world:
        for number in range(5):
            await world.submit(number)
            await world.wait(3)
        assert world.started == [(0, 1, 2, 3)]
        assert world.ambient.statistics().running == 4


async def test_without_a_key_a_batch_is_one_source_s(start):
    async def look(run):
        return [run.trigger.payload, [trigger.payload for trigger in run.triggers]]

    async with start(batch=Batch(max_wait=1)) as world:
        handle = await world.submit(1)
        await world.deliver(2)
        await world.submit(3)
        await world.wait(1)
        assert sorted(world.started) == [(1, 3), (2,)]
        await world.finish((1, 3), look)
        record = await handle.record()
    assert record.result == [3, [1, 3]]
    assert (record.trigger.payload, len(record.triggers)) == (3, 2)


async def test_a_batch_is_bounded_in_bytes(start):
    async with start(batch=Batch(max_wait=1, max_bytes=25_000)) as world:
        await world.submit_all(*(letter * 10_000 for letter in "abc"), "d" * 99_000)
        await world.finish_all()
    assert [[text[0] for text in batch] for batch in world.started] == [["a", "b"], ["c"], ["d"]]


async def test_a_batch_takes_one_place_in_a_full_queue(start):
    async with start(batch=Batch(10), max_pending=1) as world:
        await world.submit_all(*range(10))
    assert world.started == [tuple(range(10))]


async def test_a_drain_closes_batches_in_memory_and_a_store_keeps_them_whole(start):
    async with start(batch=Batch(3)) as world:
        await world.submit_all(1, 2)
        world.ambient.request_drain(5)
        await world.settle()
        assert world.started == ([] if world.store else [(1, 2)])
    if world.store:
        async with start(batch=Batch(3)) as world:
            await world.submit(3)
        assert world.started == [(1, 2, 3)]


async def test_a_head_start_is_seconds_so_nothing_starves(start):
    options = {"priority": lambda t: 10 if "urgent" in t.payload else -1, "paused": True}
    async with start(max_concurrent_triggers=1, **options) as world:
        await world.submit("old")
        await world.wait(20)
        await world.submit_all("recent", "urgent")
        await world.submit("urgent, overruled", priority=-5)
        await world.resume()
        await world.finish_all()
    assert world.started == ["old", "urgent", "recent", "urgent, overruled"]


async def test_tenants_take_turns_and_triggers_without_one_count_as_one_more(start):
    tenants = Tenants(lambda t: None if t.payload[0] == "n" else t.payload[0])
    async with start(tenants=tenants, max_concurrent_triggers=1, paused=True) as world:
        await world.submit_all("a1", "a2", "a3", "a4", "n1", "n2", "b1", "b2")
        await world.resume()
        await world.finish_all()
    assert world.started == ["n1", "a1", "b1", "n2", "a2", "b2", "a3", "a4"]


async def test_a_tenant_at_max_running_leaves_the_slots_to_others(start):
    async with start(tenants=Tenants(first_letter, max_running=2)) as world:
        *_, third, _ = await world.submit_all("a1", "a2", "a3", "b1")
        assert world.started == ["a1", "a2", "b1"]
        assert (await reason_of(third), (await third.record()).tenant) == ("tenant", "a")
        await world.finish("a2")
        assert world.started[3:] == ["a3"]


async def test_a_tenant_s_throttle_is_its_own_and_outlasts_its_idleness(start):
    async with start(tenants=Tenants(first_letter, throttle=Throttle(1, 10))) as world:
        await world.submit("a1")
        await world.finish("a1")
        second, _ = await world.submit_all("a2", "b1")
        record = await second.record()
        assert (world.started, record.waiting_for.reason) == (["a1", "b1"], "throttle")
        assert (record.waiting_for.until - record.accepted_at).total_seconds() == pytest.approx(10)
        await world.wait(10)
        assert world.started[2:] == ["a2"]


async def test_a_full_tenant_is_refused_alone_by_a_source_that_can_refuse(start):
    async with start(
        tenants=Tenants(first_letter, max_pending=1), can_refuse=True, paused=True
    ) as world:
        first = await world.deliver("a1", id="1")
        assert await code_of(world.deliver("a2", id="2")) == "agent.ambient.tenant_full"
        assert (await world.deliver("a1", id="1")).id == first.id
        await world.deliver("b1")
        await world.resume()
        await world.deliver("a2", id="2")
    assert sorted(world.started) == ["a1", "a2", "b1"]


async def test_a_source_that_cannot_refuse_waits_and_holds_up_no_other_tenant(start):
    async with start(tenants=Tenants(first_letter, max_pending=1), paused=True) as world:
        await world.deliver("a1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(world.source.send, "a2")
            await world.settle()
            await world.deliver("b1")
            assert len(nursery.child_tasks) == 1
            await world.resume()
        await world.settle()
    assert sorted(world.started) == ["a1", "a2", "b1"]


async def test_the_backlog_is_bounded_in_bytes_of_memory_not_of_text(start):
    heavy = [{} for _ in range(1000)]  # 3 kB as JSON
    async with start(max_pending_bytes=200_000, paused=True) as world:
        handles = [await world.submit(heavy) for _ in range(2)]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(world.ambient.submit, heavy)
            await world.settle()
            assert len(nursery.child_tasks) == 1
            await handles[0].cancel()
            await world.settle()
            assert not nursery.child_tasks


async def test_one_trigger_over_the_bound_is_taken_when_nothing_waits(start):
    async with start(max_pending_bytes=1000) as world:
        assert await status_of(await world.submit("x" * 5000)) == "running"


@pytest.mark.parametrize(
    "options",
    [{"debounce": 5}, {"when_busy": WhenBusy.KEEP_LATEST}, {"when_busy": WhenBusy.REPLACE}],
)
@pytest.mark.parametrize(
    "spell", [int, str, lambda n: datetime(2030, 1, int(n), tzinfo=UTC), lambda n: (1, int(n))]
)
async def test_an_older_version_does_not_displace_a_newer_one(start, options, spell):
    async with start(version=lambda t: spell(t.payload), paused=True, **options) as world:
        _, _, stale = await world.submit_all("1", "3", "2")
        await world.resume()
        await world.wait(5)
        assert await code_of(stale.result()) == "run.skipped"
    assert (world.started, world.ambient.statistics().merged) == (["3"], 2)


@pytest.mark.parametrize("location_or_none", [None])
async def test_requests_wait_for_quick_runs_to_end_but_not_for_slow_ones(start):
    async with start(can_refuse=True) as world, trio.open_nursery() as nursery:
        await world.ambient.submit_many(range(50))
        await world.settle()
        await world.finish(0)
        for name in "abc":
            nursery.start_soon(world.source.send, name)
        await world.settle()
        assert world.ambient.statistics().accepted == 50
        await world.finish(1)
        assert world.ambient.statistics().accepted == 51
        await world.wait(0.02)
        assert world.ambient.statistics().accepted == 53


@pytest.mark.parametrize("location_or_none", [None])
async def test_a_long_queue_of_quick_runs_shrinks_while_requests_keep_coming(start):
    async with start(can_refuse=True) as world, trio.open_nursery() as nursery:
        await world.ambient.submit_many(range(80))
        await world.settle()
        await world.finish(0)
        for number in range(30):
            nursery.start_soon(world.source.send, f"request {number}")
        await world.settle()
        for number in range(1, 21):
            await world.finish(number)
        assert world.ambient.statistics().accepted == 80 + 15
        await world.wait(0.02)
