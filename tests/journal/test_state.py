"""`ctx.state` across replays: each assignment counts once, and each read gives what it gave."""

import pytest
import trio

from trio_ambient import (
    Defer,
    FailRun,
    FunctionAgent,
    FunctionCall,
    LlmAgent,
    ParallelAgent,
    Retry,
    SequentialAgent,
    ToolContext,
    current_run,
)
from trio_ambient.testing import ScriptedModel

from .system import Log


def add_one(ctx, key="n"):
    ctx.state[key] = count = ctx.state.get(key, 0) + 1
    return count


def as_tool(work, times=1):
    async def tool(ctx: ToolContext):
        """Work."""
        return await work(ctx)

    model = ScriptedModel([FunctionCall("tool", {}) for _ in range(times)], "done")
    return LlmAgent("clerk", model=model, tools=[tool])


async def final_state(system, *agents, **options):
    async def report(ctx):
        return f"{sorted(ctx.state.items())}"

    team = SequentialAgent("team", [*agents, FunctionAgent("report", report)])
    async with system:
        ambient = await system.start(team, **options)
        return await system.result_of(await ambient.submit(None))


@pytest.mark.parametrize("wrap", [as_tool, lambda work: FunctionAgent("work", work)])
async def test_a_count_between_waits_is_made_once(system, wrap):
    log = Log()

    async def work(ctx):
        for _ in range(3):
            count = add_one(ctx)
            await ctx.emit(f"round {count}")
            await current_run().step("note", log.do, count)
            await current_run().sleep("pause", 10)
        add_one(ctx)

    assert await final_state(system, wrap(work)) == "[('n', 4)]"
    assert log == [1, 2, 3]


@pytest.mark.parametrize("kind", ["tools", "branches"])
async def test_parts_that_run_at_once_share_a_count(system, kind):
    log = Log()

    async def work(ctx):
        for _ in range(2):
            count = add_one(ctx)
            await current_run().step("note", log.do, count)
            await current_run().sleep("pause", 5 * count)

    branches = ParallelAgent("fork", [FunctionAgent(name, work) for name in "abc"])
    agent = as_tool(work, times=3) if kind == "tools" else branches
    assert await final_state(system, agent) == "[('n', 6)]"
    assert sorted(log) == [1, 2, 3, 4, 5, 6]


async def test_the_tasks_of_one_part_share_a_count(system):
    async def count(ctx, name, seconds):
        for _ in range(2):
            add_one(ctx)
            await current_run().sleep(name, seconds)

    async def work(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(count, ctx, "quick", 5)
            nursery.start_soon(count, ctx, "slow", 12)

    assert await final_state(system, FunctionAgent("work", work)) == "[('n', 4)]"


async def test_code_above_an_agent_that_waits_counts_once(system):
    inner = as_tool(lambda ctx: current_run().sleep("pause", 10))

    async def boss(ctx):
        add_one(ctx)
        await inner.run(ctx)

    assert await final_state(system, FunctionAgent("boss", boss)) == "[('n', 1)]"


async def test_what_a_step_assigned_is_kept_though_a_replay_skips_the_step(system):
    async def work(ctx):
        async def count():
            add_one(ctx)

        await current_run().step("count", count)
        if current_run().attempt == 1:
            raise OSError("the network is down")

    agent = FunctionAgent("work", work)
    assert await final_state(system, agent, retry=Retry(2)) == "[('n', 1)]"


async def test_deletions_listings_and_changes_in_place_replay_alike(system):
    log = Log()

    async def prepare(ctx):
        ctx.state.update(items=["a"], draft="x")

    async def work(ctx):
        ctx.state["temp:seen"] = sorted(ctx.state)
        (items := ctx.state["items"]).append(ctx.state.pop("draft"))
        ctx.state["items"] = items
        await current_run().step("note", log.do, [ctx.state["temp:seen"], items])
        await current_run().sleep("pause", 10)
        log.append(ctx.state.pop("temp:seen"))

    agents = FunctionAgent("prepare", prepare), FunctionAgent("work", work)
    assert await final_state(system, *agents) == "[('items', ['a', 'x'])]"
    assert log == [[["draft", "items"], ["a", "x"]], ["draft", "items"]]


async def test_shared_state_is_as_it_was_before_a_wait_and_current_after_it(system):
    log = Log()

    async def work(ctx):
        if ctx.trigger.payload != "quote":
            ctx.state["app:price"] = ctx.trigger.payload
            return None
        await current_run().step("quote", log.do, quoted := ctx.state["app:price"])
        await current_run().sleep("pause", 10)
        return f"{quoted} then {ctx.state['app:price']}"

    async with system:
        ambient = await system.start(FunctionAgent("work", work))
        await system.end_of(await ambient.submit(5))
        quote = await ambient.submit("quote")
        await system.wait(2)
        await ambient.submit(7)
        assert await system.result_of(quote) == "5 then 7"


async def test_each_round_of_a_defer_reads_afresh(system):
    async def poll(ctx):
        count = add_one(ctx)
        await current_run().ask(f"round {count}?")
        if count < 3:
            raise Defer(1)
        return f"{count} rounds"

    async with system:
        ambient = await system.start(FunctionAgent("poll", poll))
        handle = await ambient.submit(None)
        for count in (1, 2, 3):
            await system.wait(3)
            [approval] = await ambient.approvals()
            assert approval.question == f"round {count}?"
            await approval.approve()
        assert await system.result_of(handle) == "3 rounds"


async def test_a_retried_dead_letter_sees_state_that_was_mended(stored):
    async def work(ctx):
        if ctx.trigger.payload == "mend":
            ctx.state["app:address"] = "right"
            return None
        address = ctx.state.get("app:address", "wrong")
        await current_run().sleep("pause", 2)
        if address == "wrong":
            raise FailRun("no such address", retry=False)
        return address

    async with stored:
        ambient = await stored.start(FunctionAgent("work", work))
        handle = await ambient.submit("send")
        dead = await stored.end_of(handle)
        await stored.end_of(await ambient.submit("mend"))
        await stored.store.retry(dead.number)
        assert await stored.result_of(handle) == "right"


async def test_a_deploy_that_reads_less_before_a_wait_loses_nothing_after_it(stored):
    def agent(reads):
        async def work(ctx):
            for _ in range(reads):
                ctx.state.get("n")
            add_one(ctx)
            await current_run().sleep("pause", 10)
            add_one(ctx)
            await ctx.emit("counted")
            return f"{ctx.session.state}"

        return FunctionAgent("work", work)

    async with stored:
        old = await stored.start(agent(reads=5))
        handle = await old.submit(None)
        await stored.wait(2)
        await stored.stop(old)
        await stored.start(agent(reads=0))
        assert await stored.result_of(handle) == "{'n': 2}"


@pytest.mark.parametrize("kind", ["in place", "equal"])
async def test_a_change_by_a_step_is_read_alike_in_a_replay(system, kind):
    log = Log()

    async def prepare(ctx):
        ctx.state["value"] = ["old"] if kind == "in place" else 1

    async def work(ctx):
        async def change():
            if kind == "in place":
                ctx.state["value"].append("new")
            ctx.state["value"] = ctx.state["value"] if kind == "in place" else True

        assert ctx.state["value"]
        await current_run().step("change", change)
        seen = repr(ctx.state["value"])
        await current_run().sleep("pause", 10)
        log.append(seen)

    await final_state(system, FunctionAgent("prepare", prepare), FunctionAgent("work", work))
    assert log == ["['old', 'new']" if kind == "in place" else "True"]


async def test_a_retried_dead_letter_keeps_the_number_that_it_took(stored):
    log = Log()

    async def work(ctx):
        await current_run().step("charge", log.do, add_one(ctx, "app:invoice"))
        await current_run().step("mail", log.fail, "mail", 2)
        return f"{ctx.state['app:invoice']}"

    async with stored:
        ambient = await stored.start(FunctionAgent("work", work))
        handle = await ambient.submit(None)
        for _ in range(2):
            await stored.store.retry((await stored.end_of(handle)).number)
        assert await stored.result_of(handle) == "1"
    assert log == [1, "mail", "mail", "mail"]


async def test_a_step_that_is_cancelled_as_it_returns_is_kept_with_its_state(system):
    async def work(ctx):
        async def count():
            add_one(ctx)
            scope.cancel()

        with trio.CancelScope() as scope:
            await current_run().step("count", count)
        return f"{ctx.session.state}"

    async with system:
        handle = await (await system.start(FunctionAgent("work", work))).submit(None)
        assert await system.result_of(handle) == "{'n': 1}"
        assert [step.status for step in await handle.steps()] == ["completed"]


async def test_what_tools_read_is_stored_once_and_shown_to_no_reader(system):
    sessions, shown = [], []

    async def look_up(ctx):
        sessions.append(ctx.session)
        await trio.sleep(len(sessions) / 10)
        await current_run().step("note", Log().do, len(ctx.state["app:catalog"]))

    async def work(ctx):
        if ctx.trigger.payload == "fill":
            ctx.state["app:catalog"] = "tea and jam"
        else:
            await as_tool(look_up, times=5).run(ctx)

    async def read(handle):
        async with handle.events() as events:
            shown.append([event async for event in events])

    async with system:
        ambient = await system.start(FunctionAgent("work", work))
        await system.end_of(await ambient.submit("fill"))
        system.start_soon(read, handle := await ambient.submit("look"))
        await system.end_of(handle)
        system.start_soon(read, handle)
        await system.wait(2)
    live, afterwards = shown
    assert [e.id for e in live if not e.partial] == [e.id for e in afterwards]
    assert "tea and jam" not in str([event.custom_metadata for event in live + afterwards])
    assert str([event.custom_metadata for event in sessions[0].events]).count("tea and jam") == 1
