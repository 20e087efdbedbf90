"""Follow-ups, questions and `Defer`: none is dropped or repeated, and none blocks for ever."""

import pytest
import trio

from trio_ambient import (
    Defer,
    FunctionAgent,
    Retry,
    WhenBusy,
    current_run,
    drain_all,
)

from .system import Log


@pytest.mark.parametrize(
    ("location_or_none", "stop"),
    [
        (queue, stop)
        for queue in ("memory", "sqlite", "postgres")
        for stop in ("retry", "ask", "restart")
        if (queue, stop) != ("memory", "restart")
    ],
    indirect=["location_or_none"],
)
async def test_a_new_follow_up_is_not_taken_for_the_one_that_was_in_its_place(system, stop):
    log, pages = Log(), [["b", "a"], ["a"]]

    async def work(trigger):
        if trigger.payload is not None:
            return await log.do(trigger.payload)
        run = current_run()
        handles = [await run.submit(page) for page in pages.pop()]
        if stop == "ask":
            await run.ask("go on?")
        elif pages:
            await log.slow("stop", 1)
            raise ConnectionError
        return [await handle.result() for handle in handles]

    async with system:
        ambient = await system.start(work, retry=Retry(2, 0))
        handle = await ambient.submit(None)
        await system.settle()
        if stop == "restart":
            await system.stop(ambient)
            ambient = await system.start(work)
        for approval in await ambient.approvals():
            await approval.approve()
        assert await system.result_of(ambient.handle(handle.id)) == ["b", "a"]
    assert [line for line in log if line != "stop"] == ["a", "b"]


async def test_more_follow_ups_than_a_queue_remembers_are_not_repeated(system):
    stops, ids = [Defer(5)], []

    async def fan_out(trigger):
        ids.append([handle.id for handle in await pages.submit_many(range(1100))])
        if stops:
            raise stops.pop()

    async def page(trigger):
        pass

    async with system:
        pages = await system.start(page, max_concurrent_triggers=200)
        await system.result_of(await (await system.start(fan_out)).submit(None))
    assert ids[0] == ids[1] and len(set(ids[0])) == 1100


async def test_runs_that_await_follow_ups_leave_them_their_slots(system):
    async def work(trigger):
        if (depth := trigger.payload) == 0:
            return 0
        await trio.sleep(1)  # so that all four slots are taken
        return 1 + await (await current_run().submit(depth - 1)).result()

    async with system:
        handles = await (await system.start(work)).submit_many([2] * 5)
        assert [await system.result_of(handle) for handle in handles] == [2] * 5


async def test_two_full_queues_whose_runs_submit_to_each_other_finish(system):
    replies = []

    async def front(trigger):
        await (back.submit(trigger.payload) if trigger.payload >= 0 else Log.do(replies, "reply"))

    async def worker(trigger):
        await trio.sleep(1)
        await desk.submit(-1)

    async def send():
        for number in range(24):
            await desk.submit(number)

    async with system:
        desk, back = [await system.start(each, max_pending=2) for each in (front, worker)]
        system.start_soon(send)
        await system.wait(20)
    assert len(replies) == 24


@pytest.mark.parametrize("is_own", [True, False])
async def test_a_drain_runs_the_follow_up_that_a_run_awaits(system, is_own):
    async def work(trigger):
        await trio.sleep(1)
        if trigger.payload == "child":
            return "done"
        return await (await ambients[0 if is_own else 1].submit("child")).result()

    async with system:
        ambients = [await system.start(work, name) for name in ("parents", "children")]
        handle = await ambients[0].submit("parent")
        await system.settle()
        system.start_soon(drain_all, ambients, 60)
        await system.wait(5)
        assert [each.status for each in ambients] == ["stopped"] * 2
        assert await system.result_of(handle, within=0) == "done"


@pytest.mark.parametrize("when_busy", WhenBusy)
async def test_a_follow_up_is_not_skipped_for_its_parent_and_does_not_replace_it(system, when_busy):
    log = Log()

    async def work(trigger):
        if trigger.payload == 1:
            await current_run().submit(2)
        await log.slow(trigger.payload, 1)

    async with system:
        await (await system.start(work, key=lambda t: "same", when_busy=when_busy)).submit(1)
        await system.wait(3)
    assert log == [1, 2]


async def test_waiting_for_a_follow_up_behind_ones_own_key_fails_at_once(system):
    async def work(trigger):
        if trigger.payload == 1:
            await (await current_run().submit(2)).result()

    async with system:
        handle = await (await system.start(work, key=lambda t: "same")).submit(1)
        assert "run.deadlock" in await system.error_of(handle, within=0)


async def test_each_round_of_a_defer_loop_needs_its_own_approval(system):
    restarts = []

    async def watch(trigger):
        restarts.append(await current_run().ask("restart it?"))
        raise Defer(1)

    async with system:
        ambient = await system.start(watch)
        await ambient.submit(None)
        for count in (1, 2):
            await system.wait(3)
            [approval] = await ambient.approvals()
            await approval.approve(answer=count)
        await system.wait(5)
    assert restarts == [1, 2]


async def test_state_that_was_assigned_just_before_a_defer_is_kept(system):
    async def poll(ctx):
        ctx.state["polls"] = polls = ctx.state.get("polls", 0) + 1
        if polls < 3:
            raise Defer(1)
        return f"{polls} polls"

    async with system:
        handle = await (await system.start(FunctionAgent("poll", poll))).submit(None)
        assert await system.result_of(handle, within=5) == "3 polls"
