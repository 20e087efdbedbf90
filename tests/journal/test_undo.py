from functools import partial

import pytest
import trio

from trio_ambient import FailRun, Retry, WhenBusy, current_run

from .system import Log, outline


def booking(log, *names, then=None):
    """A handler that takes a step with an undo for each name, and then waits or fails."""

    async def handler(trigger):
        run = current_run()
        for name in names:
            await run.step(name, log.do, name, undo=log.undo)
        if then is not None:
            raise then
        await run.wait_for("go")

    return handler


@pytest.mark.parametrize("after", [0.1, 5], ids=["loaded", "unloaded"])
async def test_a_cancel_undoes_the_steps_newest_first(system, after):
    log = Log()
    async with system:
        handle = await (await system.start(booking(log, "a", "b"))).submit(None)
        await system.wait(after)
        assert await handle.cancel()
        record = await system.end_of(handle, within=2)
        assert (record.status, record.not_undone) == ("cancelled", ())
        assert sorted(await outline(handle)) == [
            ("signal", "go", "cancelled"),
            *(("step", name, "undone") for name in "ab"),
            *(("undo", name, "completed") for name in "ab"),
        ]
    assert log == ["a", "b", "undo b", "undo a"]


async def test_only_the_last_failure_undoes_and_a_retried_dead_letter_gets_new_keys(system):
    log, keys = Log(), []

    async def charge():
        keys.append(current_run().step_id)
        return await log.do("charge")

    async def handler(trigger):
        run = current_run()
        await run.step("look up", log.do, "look up")
        await run.step("charge", charge, undo=log.undo)
        await run.step("ship", log.fail, "ship", 2)

    async with system:
        ambient = await system.start(handler, retry=Retry(2))
        handle = await ambient.submit(None)
        assert "ship is down" in await system.error_of(handle)
        assert log == ["look up", "charge", "ship", "ship", "undo charge"]
        await ambient.inspector.retry(handle.id)
        await system.result_of(handle)
    assert log[5:] == ["charge", "ship"] and keys[0] != keys[1]


async def test_children_end_first_and_a_completed_one_is_undone_in_its_place(system):
    log = Log()

    async def child(trigger):
        await current_run().step("do", log.do, trigger.payload, undo=log.undo)
        if trigger.payload == "open":
            await current_run().wait_for("never")

    async def parent(trigger):
        run = current_run()
        await run.step("first", log.do, "first", undo=log.undo)
        await run.call("done", "done", to=worker)
        await run.step("second", log.do, "second", undo=log.undo)
        await run.call("open", "open", to=worker)

    async with system:
        worker, ambient = await system.start(child), await system.start(parent)
        handle = await ambient.submit(None)
        await system.wait(5)
        await handle.cancel()
        await system.end_of(handle, within=2)
        assert (await worker.inspector.statistics()).cancelled == 2
    assert log[4:] == ["undo open", "undo second", "undo done", "undo first"]


@pytest.mark.parametrize("seconds", [10, 100])
async def test_a_cancel_waits_a_while_for_a_step_that_has_an_undo(system, seconds):
    log = Log()

    async def handler(trigger):
        await current_run().step("charge", log.slow, "charge", seconds, undo=log.undo)
        log.append("went on")

    async with system:
        handle = await (await system.start(handler)).submit(None)
        await system.wait(1)
        await handle.cancel()
        record = await system.end_of(handle, within=33)
    if seconds == 10:
        assert (log, record.not_undone) == (["charge", "undo charge"], ())
    else:
        assert not log and "may or may not have taken effect" in record.not_undone[0]


async def test_an_undo_that_fails_or_hangs_is_recorded_and_the_others_run(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        await run.step("a", log.do, "a", undo=log.undo)
        await run.step("b", log.do, "b", undo=log.fail)
        await run.step("c", log.do, "c", undo=partial(log.slow, seconds=99), timeout=3)
        raise FailRun("no")

    async with system:
        record = await system.end_of(await (await system.start(handler)).submit(None), within=5)
    assert (record.status, log[3:]) == ("dead", ["b", "undo a"])
    hung, failed = record.not_undone
    assert "'c'" in hung and "timeout of 3 s" in hung and "b is down" in failed


async def test_a_restart_in_the_middle_of_undo_skips_none_and_the_key_is_kept(stored):
    log = Log()

    async def undo(value):
        await log.slow(f"undo {value}", 2)

    async def handler(trigger):
        if trigger.payload == "next":
            return await log.do("next")
        for name in "ab":
            await current_run().step(name, log.do, name, undo=undo)
        raise FailRun("no")

    async with stored:
        first = await stored.start(handler, key=lambda each: "same")
        handle, behind = await first.submit_many(["first", "next"])
        await stored.wait(3)
        await stored.stop(first)
        assert (await handle.record()).waiting_for.reason == "undo"
        await stored.start(handler, key=lambda each: "same")
        await stored.result_of(behind)
        assert (await handle.record()).status == "dead"
    assert log == ["a", "b", "undo b", "undo a", "next"]


async def test_a_crash_does_not_skip_the_undo_of_a_run_that_has_no_attempt_left(stored):
    log = Log()

    async def undo(value):
        await log.do("began")
        await trio.sleep(1e12 if log.count("began") == 1 else 0)

    async def handler(trigger):
        await current_run().step("book", log.do, "book", undo=undo)
        raise ValueError("no")

    async with stored:
        handle = await (await stored.start(handler, retry=Retry(1))).submit(None)
        await stored.wait(1)
        # Its lease runs out on the store's clock, as that of a worker that was killed.
        stored.leap_the_stores_clock(2e9)
        await stored.start(handler, retry=Retry(1))
        await stored.wait(1)
        stored.leap_the_stores_clock(2e8)  # past the random delay after a crash
        record = await stored.end_of(handle)
    assert (record.status, record.not_undone, log.count("began")) == ("dead", (), 2)


async def test_an_undo_that_new_code_does_not_reach_is_on_the_record(stored):
    log = Log()
    async with stored:
        handle = await (first := await stored.start(booking(log, "a", "b"))).submit(None)
        await stored.wait(3)
        await stored.stop(first)
        await handle.cancel()
        await stored.start(booking(log, "a", "new"))
        [why] = (await stored.end_of(handle)).not_undone
    assert log == ["a", "b", "undo a"] and "'b'" in why


@pytest.mark.parametrize("policy", [WhenBusy.REPLACE, WhenBusy.KEEP_LATEST])
async def test_a_run_that_has_entries_is_never_skipped(system, policy):
    log = Log()

    async def handler(trigger):
        await current_run().step("book", log.do, trigger.payload, undo=log.undo)
        await log.fail(f"try {trigger.payload}", trigger.payload == "old")

    async with system:
        ambient = await system.start(handler, when_busy=policy, retry=Retry(2, initial_delay=9))
        old = await ambient.submit("old")
        await system.wait(2)
        await system.result_of(await ambient.submit("new"))
        status = (await old.record()).status
    expected = ("cancelled", "undo old") if policy is WhenBusy.REPLACE else ("completed", "try old")
    assert (status, log[2]) == expected and log[3:] == ["new", "try new"]


async def test_what_the_handler_has_open_is_still_open_for_its_undos(system):
    log = Log()

    async def handler(trigger):
        send, receive = trio.open_memory_channel(5)
        with send, receive:
            await current_run().step("book", log.do, "book", undo=send.send)
            raise FailRun("no")

    async with system:
        record = await system.end_of(await (await system.start(handler)).submit(None))
    assert (record.status, record.not_undone) == ("dead", ())


@pytest.mark.parametrize("location_or_none", [None])
@pytest.mark.parametrize("how", ["drain", "hard stop"])
async def test_in_memory_a_drain_undoes_and_a_hard_stop_logs_what_it_left(system, how, caplog):
    log = Log()
    async with system:
        ambient = await system.start(booking(log, "a"))
        handle = await ambient.submit(None)
        await system.wait(3)
        await (ambient.drain() if how == "drain" else system.stop(ambient))
    assert log == (["a", "undo a"] if how == "drain" else ["a"])
    assert (f"were not undone: {handle.id}" in caplog.text) == (how == "hard stop")
