"""The journal inside tools, function agents and teams."""

import pytest
import trio

from trio_ambient import (
    Agent,
    Defer,
    FailRun,
    FunctionAgent,
    FunctionCall,
    FunctionTool,
    LlmAgent,
    LoopAgent,
    ParallelAgent,
    Retry,
    Runner,
    SequentialAgent,
    ToolContext,
    Usage,
    current_run,
)
from trio_ambient.agents.metering import find_price
from trio_ambient.testing import ScriptedModel

from .system import Log, race


def calls(*whats):
    return [FunctionCall("book", {"what": what}) for what in whats]


def clerk(book, *replies, name="clerk", **options):
    return LlmAgent(name, model=ScriptedModel(*replies, **options), tools=[FunctionTool(book)])


def booking_tool(log):
    async def book(what: str):
        """Book something."""
        booked = await current_run().step("book", log.do, what, undo=log.undo)
        log.append(f"told of {what}")
        return booked

    return book


def booking_member(log, name):
    async def member(ctx):
        ctx.state[name] = count = ctx.state.get(name, 0) + 1
        booked = await current_run().step("book", log.do, f"{name}{count}", undo=log.undo)
        log.append(f"told of {booked}")
        return booked

    return FunctionAgent(name, member)


def responses_in(request):
    parts = [part for content in request.contents for part in content.parts]
    return [part.function_response.response for part in parts if part.function_response]


async def said_by(agent, message):
    events = Log()
    await Runner(agent, app_name="desk").invoke("u", "s", message, emit=events.do)
    return events[-1].output


async def double(trigger):
    return trigger.payload * 2


async def use_everything(log, what, to):
    run = current_run()
    await run.step("book", log.do, what, undo=log.undo)
    await run.sleep("pause", 10)
    signal = await run.wait_for("go")
    answer = await run.ask("sure?")
    children = [await run.call("one", what, to=to), *await run.map("many", [what], to=to)]
    return " ".join([signal.payload, answer, *children])


def users_of_everything(kind, log, to):
    """An agent that does so for "a" and for "b", and a function that gives what those got."""
    got = {}

    async def book(what: str):
        """Book something."""
        got[what] = await use_everything(log, what, to)
        return got[what]

    async def both(ctx):
        await book("a")
        await book("b")

    async def by_round(ctx):
        return await book("b" if ctx.input else "a")

    members = [FunctionAgent(what, lambda ctx: book(ctx.agent.name)) for what in "ab"]
    agents = {
        "tools": lambda: clerk(book, calls("a", "b"), "done"),
        "function": lambda: FunctionAgent("both", both),
        "sequence": lambda: SequentialAgent("team", members),
        "parallel": lambda: ParallelAgent("team", members),
        "loop": lambda: LoopAgent("team", [FunctionAgent("m", by_round)], max_iterations=2),
        "nested": lambda: ParallelAgent("team", [members[0], clerk(book, calls("b"), "done")]),
    }
    return agents[kind](), got


@pytest.mark.parametrize("kind", ["tools", "function", "sequence", "parallel", "loop", "nested"])
async def test_every_call_works_across_unloads_and_restarts(system, kind):
    log = Log()
    async with system:
        agent, got = users_of_everything(kind, log, await system.start(double))
        ambient = await system.start(agent)
        handle = await ambient.submit(None)
        for _ in "ab":
            await system.wait(12)
            await ambient.signal("go", "went")
            await system.wait(2)
            if system.store is not None:
                await system.stop(ambient)
                ambient = await system.start(agent)
            for approval in await ambient.approvals():
                await approval.approve(answer="yes")
            await system.wait(2)
        await system.result_of(system.store.handle(handle.id) if system.store else handle)
        assert got == {"a": "went yes aa aa", "b": "went yes bb bb"}
        assert sorted(log) == ["a", "b"]


@pytest.mark.parametrize("kind", ["tools", "loop", "nested"])
async def test_a_cancel_while_no_worker_is_up_undoes_every_part(stored, kind):
    log = Log()
    async with stored:
        agent, _ = users_of_everything(kind, log, await stored.start(double))
        ambient = await stored.start(agent)
        handle = await ambient.submit(None)
        await ambient.signal("go", "went")
        await stored.wait(12)
        await (await ambient.approvals())[0].approve(answer="yes")
        await stored.wait(3)
        await stored.stop(ambient)
        await handle.cancel()
        await stored.start(agent)
        record = await stored.end_of(handle, within=2)
    assert (record.status, record.not_undone) == ("cancelled", ())
    assert sorted(log[:2]) == ["a", "b"] and sorted(log[2:]) == ["undo a", "undo b"]


async def test_undos_are_found_in_tools_that_changed_state_below_a_function(system):
    log = Log()

    async def book(what: str, ctx: ToolContext):
        """Book something."""
        ctx.state["count"] = count = ctx.state.get("count", 0) + 1
        await current_run().step("book", log.do, f"{what}{count}", undo=log.undo)

    async def boss(ctx):
        await inner.run(ctx)
        await current_run().step("file", log.do, f"file {ctx.state['count']}", undo=log.undo)
        await give_up(ctx)

    inner = clerk(book, calls("a"), calls("b"), "done")
    async with system:
        ambient = await system.start(FunctionAgent("boss", boss))
        assert (await system.end_of(await ambient.submit(None))).not_undone == ()
    assert log == ["a1", "b2", "file 2", "undo file 2", "undo b2", "undo a1"]


async def test_a_member_whose_code_has_changed_does_not_hide_the_undos_after_it(stored):
    log = Log()

    async def changed(ctx):
        await current_run().step("new", log.do, "new")

    def team(first):
        last = FunctionAgent("last", lambda ctx: current_run().wait_for("go"))
        return SequentialAgent("team", [first, booking_member(log, "b"), last])

    async with stored:
        ambient = await stored.start(team(booking_member(log, "a")))
        handle = await ambient.submit(None)
        await stored.wait(2)
        await stored.stop(ambient)
        await stored.start(team(FunctionAgent("a", changed)))
        await handle.cancel()
        assert len((await stored.end_of(handle, within=1)).not_undone) == 1
    assert log[4:] == ["undo b1"]


async def test_a_cancel_undoes_the_steps_of_tools_that_have_long_since_returned(system):
    log = Log()
    book_at_once = booking_tool(log)

    async def book(what: str):
        """Book something."""
        return await (current_run().wait_for("go") if what == "wait" else book_at_once(what))

    agent = clerk(book, calls("a"), calls("b"), calls("wait"))
    async with system:
        handle = await (await system.start(agent)).submit(None)
        await system.wait(5)
        await handle.cancel()
        record = await system.end_of(handle, within=1)
    assert (record.status, record.not_undone) == ("cancelled", ())
    assert log == ["a", "told of a", "b", "told of b", "undo b", "undo a"]
    assert len(agent.model.requests) == 3


async def give_up(ctx):
    raise FailRun("no", retry=False)


async def test_a_dead_team_undoes_members_that_had_finished_whatever_its_state_is_by_now(system):
    log = Log()
    helper = clerk(booking_tool(log), calls("t"), "booked", name="helper")
    transfer = FunctionCall("transfer_to_agent", {"agent_name": "helper"})
    model = ScriptedModel(calls("l"), transfer)
    lead = LlmAgent("lead", model=model, tools=[booking_tool(log)], sub_agents=[helper])
    rounds = LoopAgent("rounds", [booking_member(log, "r")], max_iterations=2)
    fork = ParallelAgent("fork", [booking_member(log, "p")])
    team = SequentialAgent("team", [lead, rounds, fork, FunctionAgent("last", give_up)])
    async with system:
        record = await system.end_of(await (await system.start(team)).submit(None), within=1)
    assert (record.status, record.not_undone) == ("dead", ())
    booked = ["l", "t", "r1", "r2", "p1"]
    assert log[:10] == [line for what in booked for line in (what, f"told of {what}")]
    assert log[10:] == [f"undo {what}" for what in reversed(booked)]
    assert (len(model.requests), len(helper.model.requests)) == (2, 2)


async def test_what_a_tool_has_open_is_still_open_for_its_undos(system):
    log, is_open = Log(), {}

    async def book(what: str):
        """Book something."""

        async def undo(_):
            log.append(f"undo {what}: {is_open[what]}")

        is_open[what] = True
        try:
            await current_run().step("book", log.do, what, undo=undo)
        finally:
            is_open[what] = False

    async with system:
        ambient = await system.start(clerk(book, calls("a"), calls("b"), OSError("down")))
        await system.error_of(await ambient.submit(None))
    assert log == ["a", "b", "undo b: True", "undo a: True"]


@pytest.mark.parametrize("by_child", [False, True])
async def test_a_retried_dead_team_does_not_build_on_what_was_undone(stored, by_child):
    log = Log()

    async def reserve(trigger):
        async def number():
            return await log.do(f"room {len(log)}")

        return await current_run().step("book", number, undo=log.undo)

    async def room(ctx):
        return await (current_run().call("room", None, to=rooms) if by_child else reserve(None))

    async def before(ctx):
        log.append("before")

    async def confirm(ctx):
        return f"you have {ctx.input}"

    async def send(ctx):
        await log.fail("send", times=1)
        return ctx.input

    members = [FunctionAgent(fn.__name__, fn) for fn in (before, room, confirm, send)]
    inner = SequentialAgent("inner", members[2:3])
    team = SequentialAgent("team", [*members[:2], inner, members[3]])
    async with stored:
        rooms = await stored.start(reserve)
        handle = await (await stored.start(team)).submit(None)
        await stored.error_of(handle)
        await stored.store.retry(handle.id)
        assert await stored.result_of(handle) == "you have room 4"
    assert log == ["before", "room 1", "send", "undo room 1", "room 4", "send"]


async def test_the_model_of_a_retried_dead_letter_is_told_which_calls_were_undone(stored):
    log = Log()
    book_at_once = booking_tool(log)

    async def book(what: str):
        """Book something."""
        return "looked" if what == "nothing" else await book_at_once(what)

    agent = clerk(book, calls("a", "nothing"), OSError("down"), calls("a"), "done")
    async with stored:
        handle = await (await stored.start(agent)).submit(None)
        await stored.error_of(handle)
        await stored.store.retry(handle.id)
        assert await stored.result_of(handle) == "done"
    assert [line for line in log if "told" not in line] == ["a", "undo a", "a"]
    for request in agent.model.requests[2:]:
        undone, looked, *_ = responses_in(request)
        assert "was undone" in undone["error"] and looked == {"result": "looked"}


async def test_a_defer_or_a_failure_from_a_tool_keeps_its_journal(system):
    log, stops = Log(), [FailRun("again"), Defer(5)]

    async def book(what: str):
        """Book something."""
        await current_run().step("book", log.do, what, undo=log.undo)
        await current_run().sleep("pause", 3)
        if what == "a" and stops:
            raise stops.pop()
        return what

    agent = clerk(book, calls("a", "b"), "done")
    async with system:
        ambient = await system.start(agent, retry=Retry(2, 0))
        assert await system.result_of(await ambient.submit(None)) == "done"
    assert (sorted(log), stops) == (["a", "b"], [])
    assert sorted(each["result"] for each in responses_in(agent.model.requests[1])) == ["a", "b"]


async def test_one_members_failure_does_not_disturb_anothers_sleep(system):
    log = Log()

    async def sleeper(ctx):
        await current_run().step("book", log.do, "a")
        await current_run().sleep("pause", 10)
        return "slept"

    async def flaky(ctx):
        await current_run().sleep("pause", 5)
        return await log.fail("flaky", times=1)

    team = ParallelAgent("team", [FunctionAgent("a", sleeper), FunctionAgent("b", flaky)])
    async with system:
        handle = await (await system.start(team, retry=Retry(2, 0))).submit(None)
        assert await system.result_of(handle, within=11) == {"a": "slept", "b": "flaky"}
    assert log == ["a", "flaky", "flaky"]


async def test_a_step_and_its_undo_may_use_a_runner_submit_and_signal(system):
    log, model = Log(), ScriptedModel("booked", "sorry")
    writer = SequentialAgent("desk", [LlmAgent("writer", model=model)])

    async def work(what):
        said = await said_by(writer, what)
        log.append(await (await doubler.submit(said)).result())
        await listener.signal("news", said)
        return said

    async def book(what: str):
        """Book something."""
        await current_run().step("book", work, what, undo=work)
        await current_run().sleep("pause", 10)
        raise FailRun("no", retry=False)

    async def listen(trigger):
        return [(await current_run().wait_for("news")).payload for _ in range(2)]

    async with system:
        doubler, listener = await system.start(double), await system.start(listen)
        heard = await listener.submit(None)
        handle = await (await system.start(clerk(book, calls("a")))).submit(None)
        assert (await system.end_of(handle)).not_undone == ()
        assert await system.result_of(heard) == ["booked", "sorry"]
    assert log == ["bookedbooked", "sorrysorry"]


class Greeter(Agent):
    async def run(self, ctx):
        await ctx.emit("hello")
        await current_run().sleep("pause", 10)
        await ctx.emit(f"said {[event.content_text() for event in ctx.session.events[1:]]}")


async def test_a_replay_of_an_agent_of_your_own_class_stores_no_event_twice(system):
    async with system:
        handle = await (await system.start(Greeter("greeter"))).submit(None)
        assert await system.result_of(handle) == "said ['hello']"


async def test_one_members_replay_does_not_lose_the_state_that_another_assigns(system):
    async def talker(ctx):
        await trio.sleep(0.1)
        await ctx.emit("hello")
        await current_run().sleep("pause", 10)

    async def writer(ctx):
        await current_run().sleep("pause", 10)
        ctx.state["note"] = "kept"
        await trio.sleep(0.5)

    async def reader(ctx):
        return ctx.state.get("note", "lost")

    async def talk_late(ctx):
        await current_run().sleep("first", 0)
        await talker(ctx)

    fork = ParallelAgent("fork", [FunctionAgent("a", talk_late), FunctionAgent("b", writer)])
    async with system:
        ambient = await system.start(SequentialAgent("team", [fork, FunctionAgent("c", reader)]))
        assert await system.result_of(await ambient.submit(None)) == "kept"


async def test_a_child_shares_its_parents_session_and_adds_to_its_usage(system):
    async def book(what: str):
        """Book something."""
        return await current_run().map("helpers", [1, 2])

    agent = clerk(book, calls("a"), "one", "two", "done", usage=Usage(10, 1))
    await find_price(agent.model.name, None, ())  # in a thread, which no mock clock waits for
    async with system:
        ambient = await system.start(agent, session=lambda trigger: "shared")
        handle = await ambient.submit(0)
        assert await system.result_of(handle) == "done"
        usage = (await handle.record()).usage
    assert (usage.input_tokens, usage.output_tokens) == (40, 4)
    last = agent.model.requests[-1]
    assert responses_in(last) == [{"result": ["one", "two"]}]
    assert last.contents[-1].role == "user"


async def test_a_parent_that_polls_beside_its_child_still_lends_it_the_session(system):
    async def work(ctx):
        run = current_run()

        async def poll():
            while True:
                await run.sleep("poll", 0.4)

        if ctx.trigger.payload == "child":
            ctx.state["from child"] = "hello"
        else:
            await race(poll, lambda: run.call("child", "child"))
        return ctx.state["from child"]

    async with system:
        ambient = await system.start(FunctionAgent("work", work), session=lambda t: "shared")
        assert await system.result_of(await ambient.submit("parent"), within=3) == "hello"


async def cancel_and_ask_again(system, agent):
    """Gives the record of the cancelled run, once its session has had another turn."""
    ambient = await system.start(agent, session="shared")
    handle = await ambient.submit("book")
    await system.wait(5)
    await handle.cancel()
    record = await system.end_of(handle)
    await system.result_of(await ambient.submit("what is booked?"))
    return record


@pytest.mark.parametrize("booked_by", ["step", "child"])
async def test_a_later_turn_is_told_of_the_calls_that_a_cancel_undid(system, booked_by):
    log = Log()

    async def desk(trigger):
        return await booking_tool(log)(trigger.payload)

    async def book(what: str):
        """Book something."""
        if what == "wait":
            return await current_run().wait_for("go")
        if booked_by == "child":
            return await current_run().call("book", what, to=other)
        return await booking_tool(log)(what)

    agent = clerk(book, calls("a"), calls("wait"), "nothing is booked")
    async with system:
        other = await system.start(desk)
        assert (await cancel_and_ask_again(system, agent)).not_undone == ()
    assert log[-1] == "undo a"
    assert "was undone" in responses_in(agent.model.requests[-1])[0]["error"]


@pytest.mark.parametrize("charged_by", ["step", "child"])
async def test_a_later_turn_is_told_of_a_call_whose_undo_failed(system, charged_by):
    log = Log()

    async def refuse(charge):
        raise OSError("the refund was refused")

    async def desk(trigger):
        return await current_run().step("charge", log.do, "charge", undo=refuse)

    async def book(what: str):
        """Book something."""
        if what == "wait":
            return await current_run().wait_for("go")
        await (desk(None) if charged_by == "step" else current_run().call("pay", what, to=other))
        return await booking_tool(log)(what)

    agent = clerk(book, calls("a"), calls("wait"), "it is still paid")
    async with system:
        other = await system.start(desk)
        assert len((await cancel_and_ask_again(system, agent)).not_undone) == 1
    assert "undoing the call failed" in responses_in(agent.model.requests[-1])[0]["error"]
