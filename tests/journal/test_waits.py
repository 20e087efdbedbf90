"""Sleeps and signals."""

from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio

from trio_ambient import AmbientError, Retry, Tenants, Throttle, WhenBusy, current_run

from .system import Log, race


async def wait_for_each(trigger):
    """Its payload has the names of each wait."""
    run = current_run()
    found = [await run.wait_for(*names.split(), timeout=20) for names in trigger.payload]
    return [signal and signal.payload for signal in found]


async def test_a_sleeping_run_holds_no_slot_and_keeps_its_key(system):
    log = Log()

    async def handler(trigger):
        await current_run().sleep("nap", timedelta(seconds=int(trigger.payload[1:])))
        log.append(trigger.payload)

    async with system:
        ambient = await system.start(
            handler, max_concurrent_triggers=1, timeout=2, key=lambda each: each.payload[0]
        )
        handles = await ambient.submit_many(["a30", "a1", "b5"])
        await system.wait(29)
        record = await handles[0].record()
        assert (record.status, record.attempts, log) == ("suspended", 0, ["b5"])
        assert record.waiting_for.reason == "sleep"
        await system.result_of(handles[1], within=3)
    assert log == ["b5", "a30", "a1"]


async def test_a_restart_does_not_start_a_sleep_anew(stored):
    async def handler(trigger):
        await current_run().sleep("nap", 30)

    async with stored:
        handle = await (first := await stored.start(handler)).submit(None)
        await stored.wait(2)
        await stored.stop(first)
        await stored.leap(25)
        await stored.start(handler)
        await stored.wait(2)
        assert (await handle.record()).status == "suspended"
        await stored.result_of(handle, within=2)


async def test_a_sleep_until_a_time_that_has_passed_ends_at_once(system):
    async def handler(trigger):
        await current_run().sleep("nap", datetime(2001, 1, 1, tzinfo=UTC))

    async with system:
        await system.result_of(await (await system.start(handler)).submit(None), within=0.1)


async def test_quick_waits_cost_no_replay_and_a_loop_of_slow_ones_few(system):
    log = Log()

    async def handler(trigger):
        log.append(trigger.payload)
        for _ in range(60):
            await current_run().sleep("nap", trigger.payload)

    async with system:
        quick, slow = await (await system.start(handler)).submit_many([0.1, 1.5])
        await system.result_of(quick)
        await system.result_of(slow)
    assert log.count(0.1) == 1 and log.count(1.5) <= 33


async def test_overdue_waits_end_in_the_order_in_which_they_came_due(stored):
    log = Log()

    async def nap(seconds):
        await current_run().sleep(f"nap {seconds}", seconds)
        log.append(seconds)

    async def listen():
        await current_run().wait_for("bell")
        log.append("bell")

    async def handler(trigger):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            for seconds in (40, 10, 30, 20):
                nursery.start_soon(nap, seconds)
        await current_run().sleep("last", 5)

    async with stored:
        handle = await (first := await stored.start(handler)).submit(None)
        await stored.wait(2)
        await stored.stop(first)
        await stored.leap(23)
        await stored.store.queue("handler").signal("bell")
        await stored.leap(1000)
        await stored.start(handler)
        await stored.result_of(handle)
    assert log == [10, 20, "bell", 30, 40] * 2


async def test_a_race_at_one_instant_has_the_same_winner_in_a_replay(system):
    log, winners = Log(), {}

    async def nap(name):
        await current_run().sleep(name, 3)
        return name

    async def handler(trigger):
        run = current_run()
        steps = [partial(run.step, name, log.do, name) for name in "abc"]
        won = await race(*steps), await race(*(partial(nap, name) for name in "xyz"))
        winners.setdefault(trigger.payload, []).append(won)
        await run.sleep("last", 5)

    async with system:
        for handle in await (await system.start(handler)).submit_many(range(8)):
            await system.result_of(handle)
    assert all(len(each) == 2 and each[0] == each[1] for each in winners.values())


async def test_signals_come_oldest_first_once_each_and_from_the_runs_acceptance(system):
    async with system:
        ambient = await system.start(wait_for_each)
        await ambient.signal("a", "before it")
        ambient.pause()
        one, two = await ambient.submit_many([["b", "a b", "a b", "a", "a"], ["a"]])
        for name, payload in [("a", 1), ("b", 2), ("b", 3)]:
            await ambient.signal(name, payload, id=str(payload))
        await ambient.signal("a", "a repeat", id="1")
        ambient.resume()
        await system.wait(5)
        assert (await one.record()).waiting_for.reason == "signal"
        await ambient.signal("a", 4)
        assert await system.result_of(one) == [2, 1, 3, 4, None]
        assert await system.result_of(two) == [1]


async def test_since_reaches_back_before_the_run(system):
    async def handler(trigger):
        signal = await current_run().wait_for("a", since=datetime(2001, 1, 1, tzinfo=UTC))
        return [signal.name, signal.payload, signal.principal]

    async with system:
        ambient = await system.start(handler)
        await ambient.signal("a", {"n": 1})
        assert await system.result_of(await ambient.submit(None)) == ["a", {"n": 1}, None]


async def test_a_signal_that_was_sent_after_the_timeout_is_left_for_the_next_wait(stored):
    async with stored:
        handle = await (first := await stored.start(wait_for_each)).submit(["a", "a"])
        await stored.wait(2)
        await stored.stop(first)
        await stored.leap(30)
        await first.signal("a", "late")
        await stored.start(wait_for_each)
        assert await stored.result_of(handle) == [None, "late"]


async def test_the_loser_of_a_race_has_not_had_its_signal(system):
    async def handler(trigger):
        run = current_run()
        await run.sleep("until both have come", 2)
        first = await race(partial(run.wait_for, "a"), partial(run.wait_for, "b"))
        await run.sleep("nap", 5)
        return sorted([first.name, (await run.wait_for("either", "a", "b", timeout=5)).name])

    async with system:
        ambient = await system.start(handler)
        handle = await ambient.submit(None)
        await ambient.signal("a")
        await ambient.signal("b")
        assert await system.result_of(handle) == ["a", "b"]


async def test_many_signals_of_one_name_arrive_in_order_across_a_retry(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        found = [(await run.wait_for("tick")).payload for _ in range(100)]
        await run.step("flaky", log.fail, "flaky", 1)
        return found + [(await run.wait_for("tick")).payload for _ in range(30)]

    async with system:
        ambient = await system.start(handler, retry=Retry(2))
        handle = await ambient.submit(None)
        for number in range(130):
            await ambient.signal("tick", number)
        assert await system.result_of(handle) == list(range(130))


async def test_a_trigger_that_is_a_signal_passes_all_flow_control(system):
    async with system:
        ambient = await system.start(
            wait_for_each,
            signal=lambda each: each.payload if isinstance(each.payload, str) else None,
            key=lambda each: "one",
            when_busy=WhenBusy.SKIP,
            throttle=Throttle(1, per=1000),
            max_pending=1,
        )
        handle = await ambient.submit(["paid"])
        await system.wait(3)
        assert (await (await ambient.submit("paid")).record()).status == "skipped"
        assert await system.result_of(handle, within=1) == ["paid"]


async def test_a_signal_belongs_to_one_queue_and_one_tenant(system):
    async with system:
        tenants = Tenants(lambda each: each.id)
        ambient = await system.start(wait_for_each, tenants=tenants)
        other = await system.start(wait_for_each, name="other")
        handles = [await ambient.submit(["a"], id=tenant) for tenant in ("x", "y", "z")]
        handles.append(await other.submit(["a"]))
        with pytest.raises(ValueError, match="needs a `tenant`"):
            await ambient.signal("a")
        for tenant in ("x", "y"):
            await ambient.signal("a", tenant, id="same", tenant=tenant)
        assert [await system.result_of(each) for each in handles] == [["x"], ["y"], [None], [None]]


async def test_signals_are_bounded_and_make_way_once_no_run_can_be_given_them(system):
    async with system:
        ambient = await system.start(wait_for_each, max_pending_bytes=100_000)
        handle = await ambient.submit(["never"])
        with pytest.raises(AmbientError, match="full of signals"):
            for _ in range(11):
                await ambient.signal("big", "x" * 10_000)
        await system.result_of(handle)
        for _ in range(30):
            await ambient.signal("big", "x" * 10_000)


async def test_a_signal_that_a_run_sends_is_not_repeated_by_its_replay(system):
    async def sender(trigger):
        await receiver.signal("a", "once")
        await current_run().sleep("nap", 5)
        await receiver.signal("a", "once")

    async with system:
        receiver = await system.start(wait_for_each)
        handle = await receiver.submit(["a", "a", "a"])
        await (await system.start(sender)).submit(None)
        assert await system.result_of(handle) == ["once", "once", None]


async def test_no_entry_starts_during_an_unload_even_behind_a_shield(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        try:
            await run.sleep("nap", 10)
            log.append("woke")
        finally:
            with trio.CancelScope(shield=True):
                await run.step("clean up", log.do, "clean up")

    async with system:
        await system.result_of(await (await system.start(handler)).submit(None))
    assert log == ["woke", "clean up"]


async def test_a_run_with_a_step_at_work_is_not_unloaded(system):
    log = Log()

    async def handler(trigger):
        log.append("top")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(current_run().sleep, "nap", 6)
            await current_run().step("slow", log.slow, "slow", 8)

    async with system:
        await system.result_of(await (await system.start(handler)).submit(None))
    assert log == ["top", "slow"]
