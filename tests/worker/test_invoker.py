import pytest
import trio
import trio.testing

from tests.harness import first_letter, running
from trio_ambient import (
    AmbientAgent,
    Content,
    Event,
    FunctionAgent,
    Retry,
    Runner,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    current_run,
)
from trio_ambient.testing import run_once


async def two_steps(ctx):
    yield f"{ctx.trigger.payload} begins"
    await trio.sleep(1)
    yield f"{ctx.trigger.payload} ends"


async def sessions_after(payloads, fn=two_steps, *, retry=None, **config):
    runner = Runner(FunctionAgent("bot", fn), app_name="app")
    options = {"config": RunnerTriggerConfig("system", **config), "retry": retry}
    async with running(invoker=runner, **options) as ambient:
        await ambient.send(*payloads)
        await ambient.drain(1000)
    found = await runner.sessions.list("app", "system")
    return {each.id: [event.content_text() for event in each.events] for each in found}


async def test_by_default_each_trigger_has_a_session_and_a_prompt(autojump_clock):
    found = await sessions_after([{"é": "\ud83d"}, 2])
    assert sorted(events[0] for events in found.values()) == [
        "Trigger from manual:\n2",
        'Trigger from manual:\n{"é": "\\ud83d"}',
    ]
    assert trio.current_time() == 1


async def test_per_trigger_sessions_are_kept_to_their_bound(autojump_clock):
    found = await sessions_after(range(20), session_policy=TriggerSessionPolicy.per_trigger(keep=8))
    assert {events[-1] for events in found.values()} == {f"{n} ends" for n in range(12, 20)}


async def test_a_shared_session_has_all_of_one_turn_and_then_the_next(autojump_clock):
    policy = TriggerSessionPolicy.shared("log")
    found = await sessions_after("ab", session_policy=policy, prompt="go")
    assert found == {"log": ["go", "a begins", "a ends", "go", "b begins", "b ends"]}


async def test_a_keyed_session_is_the_default_key_and_its_line_holds_no_slot(autojump_clock):
    async def fn(ctx):
        await trio.sleep(1)
        yield f"{current_run().key} at {trio.current_time():g}"

    policy = TriggerSessionPolicy.keyed(first_letter)
    found = await sessions_after(["a"] * 8 + ["b"], fn, session_policy=policy, prompt=first_letter)
    assert (len(found["a"]), found["b"]) == (16, ["b", "b at 1"])


async def test_a_retry_is_the_same_invocation_in_the_same_session(autojump_clock):
    async def fn(ctx):
        yield ctx.invocation_id
        assert current_run().attempt == 2

    [[prompt, first, second]] = (
        await sessions_after([1], fn, retry=Retry(2), prompt="go")
    ).values()
    assert (prompt, first) == ("go", second)


async def test_any_invoker_will_do():
    calls = []

    class Invoker:
        async def invoke(self, user_id, session_id, content, *, emit, trigger, invocation_id):
            calls.append((user_id, trigger.payload))

    async with running(invoker=Invoker()) as ambient:
        await ambient.send(1)
        await ambient.drain(10)
    assert calls == [("system", 1)]


def test_an_invoker_s_agent_replaces_the_one_given():
    given, real = FunctionAgent("given", two_steps), FunctionAgent("real", two_steps)
    assert AmbientAgent(given, invoker=Runner(real, app_name="app")).agent is real


async def test_a_session_that_waits_for_its_retry_is_spared(autojump_clock):
    async def fn(ctx):
        yield f"attempt {current_run().attempt}"
        assert ctx.trigger.payload or current_run().attempt == 2

    policy = TriggerSessionPolicy.per_trigger(keep=2)
    found = await sessions_after(range(20), fn, retry=Retry(2), session_policy=policy, prompt="go")
    assert ["go", "attempt 1", "attempt 2"] in found.values()


@pytest.mark.parametrize("partial", [False, True])
async def test_an_agents_emit_in_a_run_is_a_checkpoint(partial):
    async def speak(ctx):
        with trio.testing.assert_checkpoints():
            await ctx.emit(Event(content=Content.from_text("hello"), partial=partial))
        return "done"

    ambient = AmbientAgent.from_agent(FunctionAgent("speaker", speak))
    assert await run_once(ambient, None) == "done"
