"""Submitting, awaiting, deferring and cancelling, on every queue."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

from tests.harness import first_letter
from trio_ambient import (
    AmbientError,
    Defer,
    Event,
    FailRun,
    IntakeClosed,
    Retry,
    Throttle,
    WhenBusy,
)

from .world import code_of, reason_of, status_of


@pytest.mark.parametrize(
    ("returned", "result"),
    [
        (None, None),
        ("text \0\ud83d", "text \0\ud83d"),
        ({"n": 10**30, "pair": (1, 2.5)}, {"n": 10**30, "pair": [1, 2.5]}),
        (False, False),
        (Event(output=[1]), [1]),
    ],
)
async def test_the_result_is_what_the_handler_returned_as_json(start, returned, result):
    async with start() as world:
        handle = await world.submit("a")
        record = await handle.record()
        assert (record.status, record.result, record.waiting_for) == ("running", None, None)
        assert (record.trigger.source, record.queue, record.id) == ("submit", "q", handle.id)
        assert record.worker and record.started_at == record.accepted_at
        await world.finish("a", returned)
        assert await handle.result() == result
        assert await world.ambient.handle(handle.id).result() == result
        assert await handle.cancel() is False


@pytest.mark.parametrize(
    "returned", [object(), float("nan"), ["x" * 2**20]], ids=["object", "nan", "big"]
)
async def test_a_result_that_cannot_be_kept_does_not_repeat_the_work(start, returned, caplog):
    async with start(retry=Retry(3, 0)) as world:
        handle = await world.submit("a")
        await world.finish("a", returned)
        assert (await status_of(handle), world.started) == ("completed", ["a"])
        with pytest.raises(AmbientError, match=r"as JSON|limit is 1,048,576") as raised:
            await handle.result()
    assert raised.value.code == "run.bad_result"
    assert "result was not kept" in caplog.text


async def test_waiting_for_a_result_is_woken_by_the_end_with_no_time_passing(start):
    results = []

    async def wait_for(handle):
        results.append(await handle.result())

    async with start(retry=Retry(2, 0)) as world, trio.open_nursery() as nursery:
        handle = await world.submit("a")
        with trio.CancelScope() as impatient:
            impatient.cancel()
            await handle.result()
        for _ in range(2):
            nursery.start_soon(wait_for, handle)
        await world.finish("a", OSError())
        assert (results, world.started) == ([], ["a", "a"])
        await world.finish("a", 7)
        assert results == [7, 7]


async def test_a_run_without_a_result_says_why(start):
    options = {
        "key": first_letter,
        "when_busy": WhenBusy.SKIP,
        "accept": lambda t: t.payload != "x",
    }
    async with start(**options) as world:
        dead, skipped, cancelled, filtered = await world.submit_all("a1", "a2", "b", "x")
        await world.finish("a1", KeyError("lost"))
        await cancelled.cancel()
        for handle, code, why in [
            (dead, "run.dead", "KeyError: 'lost'"),
            (skipped, "run.skipped", "key was busy"),
            (cancelled, "run.cancelled", "on request"),
            (filtered, "run.skipped", "filtered out"),
        ]:
            with pytest.raises(AmbientError, match=why) as raised:
                await handle.result()
            assert raised.value.code == code
        unknown = world.ambient.handle("e-\0\ud83d")
        for call in (unknown.record, unknown.result, unknown.cancel):
            assert await code_of(call()) == "run.not_found"


async def test_a_repeated_id_gives_the_first_run_even_a_dead_one(start):
    async with start() as world:
        first = await world.submit("a", id="1")
        assert (await world.submit("b", id="1")).id == first.id
        delivered = await world.deliver("c", id="1")  # another source
        assert (await world.deliver("d", id="1")).id == delivered.id != first.id
        await world.finish("a", OSError())
        assert await code_of((await world.submit("e", id="1")).result()) == "run.dead"
    assert world.started == ["a", "c"]


async def test_the_run_s_id_is_on_its_outputs_and_events(start):
    async def speak(run):
        await run.emit("hello")
        return run.id

    async with start() as world:
        outputs = world.ambient.take_output()
        handle = await world.submit("a")
        await world.finish("a", speak)
        said, ended = outputs.receive_nowait(), outputs.receive_nowait()
        ids = {said.run_id, said.event.invocation_id, ended.run_id, await handle.result()}
    assert ids == {handle.id}


async def test_a_delayed_run_blocks_nothing_and_takes_its_place_when_due(start):
    async with start(key=first_letter, max_pending=2) as world:
        late, later = await world.submit("a-late", delay=10), await world.submit("a-x", delay=99)
        record = await late.record()
        assert record.waiting_for.reason == "delay"
        assert record.waiting_for.until == record.not_before
        assert (record.not_before - record.accepted_at).total_seconds() == pytest.approx(10)
        first, _ = await world.submit_all("a1", "a2")
        await world.wait(10)
        assert (await late.record()).waiting_for.run_id == first.id
        await later.cancel()
        await world.finish("a1")
        await world.submit("a3")
        await world.finish_all()
    assert world.started == ["a1", "a2", "a-late", "a3"]


async def test_at_is_a_time_on_the_queue_s_clock(start):
    async with start() as world:
        now = world.clock() if world.store else datetime.now(UTC)
        await world.submit("past", at=now - timedelta(days=1))
        await world.submit("soon", at=now + timedelta(hours=1))
        await world.wait(3500)
        assert world.started == ["past"]
        await world.wait(100)
        assert world.started == ["past", "soon"]


@pytest.mark.parametrize(
    "options",
    [
        {"delay": -1},
        {"delay": float("inf")},
        {"at": datetime(2030, 1, 1)},
        {"delay": 1, "at": datetime.now(UTC)},
        {"priority": float("nan")},
        {"priority": "high"},
    ],
)
async def test_bad_arguments_are_named(start, options):
    async with start() as world:
        with pytest.raises(ValueError, match=next(iter(options))):
            await world.submit("a", **options)


async def test_a_deferral_costs_no_attempt_holds_no_slot_and_keeps_the_key(start):
    async with start(key=first_letter, max_concurrent_triggers=1) as world:
        first, second, _ = await world.submit_all("a1", "a2", "b")
        for _ in range(3):
            await world.finish("a1", Defer(60))
            assert (await reason_of(first), await reason_of(second)) == ("delay", "key")
            await world.finish_all()
            assert world.ambient.statistics().pending >= 1
            await world.wait(60)
        await world.finish_all()
        record = await first.record()
    assert (record.status, record.attempts, record.failures) == ("completed", 1, ())
    assert world.started == ["a1", "b", "a1", "a1", "a1", "a2"]
    assert (world.ambient.statistics().accepted, world.ambient.statistics().completed) == (3, 3)


async def test_fail_run_may_be_final(start):
    async with start(retry=Retry(5, 30, jitter=0)) as world:
        handle = await world.submit("a")
        await world.finish("a", FailRun("not yet"))
        assert await reason_of(handle) == "retry"
        await world.wait(30)
        await world.finish("a", ExceptionGroup("", [Defer(1), FailRun("never", retry=False)]))
        record = await handle.record()
    assert (record.status, [failure.attempt for failure in record.failures]) == ("dead", [1, 2])
    assert "not yet" in record.failures[0].error


@pytest.mark.parametrize("reason", ["delay", "key", "slot", "retry", "debounce", "throttle"])
async def test_a_waiting_run_says_why_and_can_be_cancelled(start, reason):
    options = {"key": first_letter, "retry": Retry(2, 5)} | {
        "slot": {"max_concurrent_triggers": 1},
        "debounce": {"debounce": 5},
        "throttle": {"throttle": Throttle(1, 5)},
    }.get(reason, {})
    async with start(**options) as world:
        await world.submit("a1")
        payload = "a2" if reason == "key" else "b"
        handle = await world.submit(payload, delay=5 if reason == "delay" else None)
        if reason == "retry":
            await world.finish("b", OSError())
        waiting = (await handle.record()).waiting_for
        assert (waiting.reason, waiting.until is None) == (reason, reason in ("key", "slot"))
        assert str(waiting)
        assert await handle.cancel() is True
        assert await handle.cancel() is False
        await world.wait(60)
        await world.finish_all()
        assert await status_of(handle) == "cancelled"
    assert world.started.count(payload) == (reason == "retry")


async def test_a_cancelled_run_keeps_its_key_until_it_has_cleaned_up_and_is_not_retried(start):
    async def slow_to_stop(run):
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(5, shield=True):
                await trio.sleep_forever()
            raise OSError("could not roll back")

    async with start(key=first_letter, retry=Retry(3, 0)) as world:
        first, *_ = await world.submit_all("a1", "a2", "b")
        await world.finish("a1", slow_to_stop)
        assert await first.cancel() is True
        await world.settle()
        await world.wait(4)
        assert (await status_of(first), list(world.running)) == ("running", ["a1", "b"])
        await world.wait(1)
        record = await first.record()
    assert (record.status, len(record.failures)) == ("cancelled", 1)
    assert world.started == ["a1", "b", "a2"]


async def test_a_retry_knows_its_follow_ups_by_their_content(start):
    ids = []

    async def fan_out(run):
        async def in_a_task(payload):
            ids.append((await run.submit(payload, delay=60)).id)

        await in_a_task(f"new at attempt {run.attempt}")
        ids.append((await world.ambient.submit("same", delay=60)).id)
        async with trio.open_nursery() as nursery:
            for payload in ["x", "y", "y"][:: (-1) ** run.attempt]:
                nursery.start_soon(in_a_task, payload)
        assert run.attempt == 2

    async with start(retry=Retry(2, 0)) as world:
        await world.submit("parent")
        await world.finish("parent", fan_out)
        await world.finish("parent", fan_out)
        payloads = [(await world.ambient.handle(id).record()).trigger.payload for id in set(ids)]
    assert sorted(payloads) == ["new at attempt 1", "new at attempt 2", "same", "x", "y", "y"]


async def test_a_run_never_waits_for_room_in_its_own_queue(start):
    async def fan_out(run):
        for number in range(20):
            await run.submit(number)
        with pytest.raises(AmbientError, match="max_pending_bytes"):
            await run.submit("x" * 200_000)

    async with start(max_pending=2, max_pending_bytes=100_000, max_concurrent_triggers=1) as world:
        parent = await world.submit("parent")
        await world.finish("parent", fan_out)
        await parent.result()
        await world.finish_all()
    assert world.started == ["parent", *range(20)]


async def test_others_wait_for_room(start):
    async with start(max_pending=1, max_concurrent_triggers=1) as world:
        await world.submit_all("a", "b")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(world.ambient.submit, "c")
            await world.settle()
            assert len(nursery.child_tasks) == 1
            await world.finish("a")
            assert not nursery.child_tasks
        await world.finish_all()
    assert world.started == ["a", "b", "c"]


async def test_submitting_during_and_after_a_drain(start):
    async def follow_up(run):
        return (await run.submit("child")).id

    async with start() as world:
        parent = await world.submit("parent")
        world.ambient.request_drain(30)
        for _ in ("draining", "stopped"):
            if world.store is None:
                with pytest.raises(IntakeClosed):
                    await world.submit("late")
            else:
                assert await status_of(await world.submit("late")) == "pending"
            if "parent" in world.running:
                await world.finish("parent", follow_up)
                await world.finish_all()
            assert world.ambient.status == "stopped"
        child = world.ambient.handle(await parent.result())
        assert await status_of(child) == ("pending" if world.store else "completed")


async def test_a_quiet_key_starts_before_a_busy_key_s_backlog(start):
    async with start(key=first_letter, max_concurrent_triggers=1, paused=True) as world:
        await world.submit_all("a1", "b1", "a2", "b2", "a3", "b3", "z")
        await world.resume()
        await world.finish_all()
    assert world.started == ["a1", "b1", "z", "a2", "b2", "a3", "b3"]


async def test_a_poller_that_defers_submits_what_is_new_and_nothing_twice(start):
    def poll(*pages):
        async def submit_and_defer(run):
            for page in pages:
                await run.submit(page)
            raise Defer(5)

        return submit_and_defer

    async with start(max_concurrent_triggers=9) as world:
        await world.submit("poller")
        for pages in (["p1"], ["p2"], ["p3", "p1"], ["p3"]):
            await world.finish("poller", poll(*pages))
            await world.wait(5)
    assert [name for name in world.started if name != "poller"] == ["p1", "p2", "p3"]


async def test_any_head_start_keeps_the_order_of_arrival(start):
    async with start(max_concurrent_triggers=1, paused=True) as world:
        for payload, priority in [("last", -(10**400)), ("first", 2**63), ("second", 1e300)]:
            await world.submit(payload, priority=priority)
        await world.resume()
        await world.finish_all()
    assert world.started == ["first", "second", "last"]


async def test_neither_delayed_runs_nor_a_sender_that_gave_up_keep_others_out(start):
    async with start(max_pending_bytes=10_000, paused=True) as world:
        await world.submit("x" * 8000, delay=60)
        await world.submit("y" * 5000)
        async with trio.open_nursery() as patient, trio.open_nursery() as impatient:
            impatient.start_soon(world.ambient.submit, "z" * 5000)
            await world.settle()
            patient.start_soon(world.ambient.submit, "small")
            await world.settle()
            impatient.cancel_scope.cancel()
        assert world.ambient.queue_depth == 3
