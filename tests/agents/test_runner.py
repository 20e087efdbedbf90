import logging

import pytest
import trio
import trio.testing

from trio_ambient import AmbientError, Content, Event, EventActions, FunctionAgent, Runner

HELLO = Content.from_text("hello")


def runner_of(fn, **options):
    return Runner(FunctionAgent("bot", fn), app_name="app", **options)


async def invoke(runner, session="s", content=HELLO, **options):
    events = []

    async def emit(event):
        events.append(event)

    await runner.invoke("ann", session, content, emit=emit, **options)
    return events


async def history(runner, session="s"):
    stored = await runner.sessions.get("app", "ann", session)
    return [event.content_text() for event in stored.events]


async def test_returned_yielded_and_emitted_are_alike():
    async def returns(ctx):
        await ctx.emit("one")
        return Event(content=Content.from_text("two", role="model"))

    async def yields(ctx):
        yield "one"
        yield "two"

    for fn in (returns, yields):
        runner = runner_of(fn)
        events = await invoke(runner, invocation_id="i")
        assert {(event.author, event.invocation_id) for event in events} == {("bot", "i")}
        assert await history(runner) == ["hello", "one", "two"]


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda ctx: "text", "async def"), (lambda ctx: ctx.emit({"a": 1}), "not dict")],
)
async def test_a_wrong_kind_of_function_or_item_is_named(fn, message):
    with pytest.raises(TypeError, match=message):
        await invoke(runner_of(fn))


async def test_state_rides_on_the_next_stored_event_or_a_closing_one():
    async def fn(ctx):
        ctx.state.update({"a": None, "b": 1, "temp:t": 2, "c": "overridden"})
        yield Event(partial=True)
        yield Event(actions=EventActions(state_delta={"c": "own", "temp:u": 3}))
        assert dict(ctx.state) == {"a": None, "b": 1, "c": "own", "temp:t": 2, "temp:u": 3}
        del ctx.state["b"]
        assert "b" not in ctx.state

    runner = runner_of(fn)
    partial, carrier, closing = await invoke(runner)
    assert not partial.actions.state_delta
    assert carrier.actions.state_changes() == ({"a": None, "b": 1, "c": "own"}, [])
    assert list(closing.actions.removed_keys()) == ["b"]
    assert (await runner.sessions.get("app", "ann", "s")).state == {"a": None, "c": "own"}


async def test_the_user_s_message_is_stored_once_for_each_invocation():
    runner = runner_of(lambda ctx: ctx.emit("hi"))
    for invocation in ("first", "first", "second"):
        await invoke(runner, invocation_id=invocation)
    assert await history(runner) == ["hello", "hi", "hi", "hello", "hi"]


async def test_turns_on_one_session_go_in_order_and_others_alongside(autojump_clock):
    async def fn(ctx):
        await trio.sleep(1)
        yield "done"

    runner = runner_of(fn)
    other_runner = runner_of(fn, sessions=runner.sessions)
    async with trio.open_nursery() as nursery:
        for who, session, text in [
            (runner, "s", "1"),
            (other_runner, "s", "2"),
            (runner, "s", "3"),
        ]:
            nursery.start_soon(invoke, who, session, text)
            await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(invoke, runner, "other")
    assert await history(runner) == ["1", "done", "2", "done", "3", "done"]
    assert trio.current_time() == 3


async def test_run_raises_not_found_from_its_stream():
    async with runner_of(None).run("ann", "missing", HELLO) as events:
        with pytest.raises(AmbientError) as raised:
            await events.receive()
    assert raised.value.code == "session.not_found"


async def test_run_gives_the_events_and_then_the_error_unwrapped():
    async def fn(ctx):
        yield "one"
        raise KeyError("lost")

    runner, seen = runner_of(fn), []
    await runner.sessions.create("app", "ann", "s")
    with pytest.raises(KeyError):
        async with runner.run("ann", "s", HELLO) as events:
            async for event in events:
                seen.append(event.content_text())
    assert seen == ["one"]
    with pytest.raises(KeyError):  # even if the reader never asks for it
        async with runner.run("ann", "s", HELLO) as events:
            await events.receive()
            await trio.testing.wait_all_tasks_blocked()


async def test_a_consumer_that_leaves_early_frees_everything(caplog):
    caplog.set_level(logging.DEBUG, "trio_ambient")
    tasks = []

    async def fn(ctx):
        tasks.append(trio.lowlevel.current_task())
        try:
            for number in range(3):
                yield str(number)
        finally:
            tasks.append(trio.lowlevel.current_task())

    runner = runner_of(fn)
    await runner.sessions.create("app", "ann", "s")
    async with runner.run("ann", "s", HELLO) as events:
        await events.receive()
    assert tasks == [tasks[0]] * 2
    assert len(await invoke(runner)) == 3
    assert not caplog.records
