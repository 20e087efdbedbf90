"""Promises of the journal that combine it with timeouts, flow control and retention."""

from contextlib import suppress
from datetime import timedelta

import pytest
import trio

from trio_ambient import (
    AmbientAgent,
    AmbientError,
    FailRun,
    FunctionAgent,
    Retry,
    Runner,
    RunnerTriggerConfig,
    SequentialAgent,
    StepFailed,
    Throttle,
    TriggerSessionPolicy,
    current_run,
)

from .system import Log

DAY = 86_400


async def echo(trigger):
    return trigger.payload


async def test_the_timeout_counts_work_and_not_waiting(system):
    log = Log()

    async def work(trigger):
        for _ in range(trigger.payload):
            await current_run().step("work", log.slow, "work", 0.4)
            await current_run().sleep("rest", 0.9)

    async with system:
        ambient = await system.start(work, timeout=1)
        await system.result_of(await ambient.submit(2))
        assert "run_timeout" in await system.error_of(await ambient.submit(3))


async def test_a_steps_retry_sees_the_cause_and_a_client_is_not_compared(system):
    log = Log()

    async def use(client, what):
        return await log.fail(what, times=1)

    async def work(trigger):
        run = current_run()
        await run.step("a", use, object(), "a", retry=Retry(2, 0, on=ConnectionError))
        with pytest.raises(StepFailed):
            await run.step("b", use, object(), "b", retry=Retry(2, 0, on=KeyError))
        await run.sleep("unload", 10)

    async with system:
        await system.result_of(await (await system.start(work)).submit(None))
    assert log == ["a", "a", "b"]


async def test_a_retried_dead_letter_forgets_timeouts_rejections_and_starts(stored):
    log = Log()

    async def work(trigger):
        run = current_run()
        signal = await run.wait_for("go", timeout=5)
        with suppress(StepFailed):
            await run.step("once", log.fail, "once", 1, repeatable=False)
        return [signal and signal.payload, await run.ask("sure?")]

    async with stored:
        ambient = await stored.start(work)
        handle = await ambient.submit(None)
        await stored.wait(6)
        await (await ambient.approvals())[0].reject()
        await stored.error_of(handle)
        await stored.store.retry(handle.id)
        await ambient.signal("go", "went")
        await stored.wait(2)
        await (await ambient.approvals())[0].approve(answer="yes")
        assert await stored.result_of(handle) == ["went", "yes"]
    assert log == ["once", "once"]


async def test_children_are_throttled_and_not_debounced(system):
    async def work(trigger):
        return await current_run().map("all", range(3), to=children)

    async with system:
        children = await system.start(echo, throttle=Throttle(1, 10), debounce=100)
        handle, began = await (await system.start(work)).submit(None), trio.current_time()
        assert await system.result_of(handle) == [0, 1, 2]
        assert 20 <= trio.current_time() - began < 25


async def test_children_and_signals_outlast_the_retention_while_their_run_is_open(stored):
    async def work(trigger):
        run = current_run()
        await run.call("child", 1, to=children)
        await run.sleep("long", timedelta(days=20))
        return (await run.wait_for("early", timeout=0)).payload

    async def pass_days(days):
        await stored.leap(days * DAY)
        for _ in range(2):  # a round of pruning, and one for what that has let go
            await stored.leap(61)

    async with stored:
        children, ambient = await stored.start(echo), await stored.start(work)
        handle = await ambient.submit(None)
        await ambient.signal("early", "kept")
        await stored.wait(2)
        [child_id] = (await handle.steps())[0].child_ids
        await pass_days(10)
        await pass_days(10)
        assert await stored.result_of(handle) == "kept"
        assert await children.handle(child_id).result() == 1
        await pass_days(8)
        with pytest.raises(AmbientError, match="not_found"):
            await children.handle(child_id).record()


async def test_follow_ups_are_no_entries_and_outlive_a_cancel(system):
    async def work(trigger):
        if trigger.payload is not None:
            return trigger.payload
        follow_ups.append(await current_run().submit("later", delay=10))
        return await current_run().wait_for("never")

    follow_ups = []
    async with system:
        handle = await (await system.start(work)).submit(None)
        await system.wait(2)
        await handle.cancel()
        assert [step.kind for step in await handle.steps()] == ["signal"]
        assert await system.result_of(follow_ups[0]) == "later"


async def test_more_child_teams_are_undone_than_there_are_sessions_kept(system):
    log = Log()

    async def pick(ctx):
        return await log.do(f"room {len(log)}")

    async def book(ctx):
        await current_run().step("book", log.do, f"book {ctx.input}", undo=log.undo)

    async def work(trigger):
        for number in range(3):
            await current_run().call("child", number, to=teams)
        raise FailRun("no", retry=False)

    team = SequentialAgent("team", [FunctionAgent("pick", pick), FunctionAgent("book", book)])
    async with system:
        config = RunnerTriggerConfig("u", session_policy=TriggerSessionPolicy.per_trigger(keep=1))
        invoker = Runner(team, app_name="teams")
        teams = AmbientAgent(team, invoker=invoker, config=config, store=system.store)
        system.start_soon(teams.run)
        record = await system.end_of(await (await system.start(work)).submit(None))
    assert record.not_undone == ()
    assert log[6:] == [f"undo book room {number}" for number in (4, 2, 0)]
