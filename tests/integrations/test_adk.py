import asyncio
import functools
import threading

import pytest
import trio

from tests.harness import running, until
from trio_ambient import (
    Content,
    FunctionResponse,
    Part,
    Retry,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    current_run,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]:UserWarning")


@pytest.fixture
def adk():
    """Imported late, so that `loopback_only` has set the environment."""
    pytest.importorskip("google.adk", reason="needs the extra: pip install '.[adk]'")
    from . import adk_agents

    return adk_agents


async def events_of(runner, session_id):
    service = runner.session_service
    return (await service.get_session(app_name="app", user_id="u", session_id=session_id)).events


def shared(**options):
    return RunnerTriggerConfig("u", session_policy=TriggerSessionPolicy.shared("s"), **options)


async def test_an_adk_agent_runs_under_our_triggers_on_one_loop(adk):
    threads = set()

    async def weather(tool_context) -> dict:
        await asyncio.sleep(0)
        threads.add(threading.current_thread())
        tool_context.state["city"] = current_run().trigger.payload
        return {"sky": "sun"}

    invoker, runner = adk.invoker([{"name": "weather"}, "sunny"] * 2, tools=[weather])
    async with running(invoker=invoker, config=shared(), outputs=True) as ambient:
        await ambient.send("Oslo", "Lima")
        await ambient.drain()
    events = [output.event async for output in ambient.outputs if output.event]
    called, result, final = events[:3]
    assert called.function_calls()[0].id == result.function_responses()[0].id
    assert result.actions.state_delta == {"city": "Oslo"}
    assert (final.author, final.content_text(), final.is_final_response) == ("bot", "sunny", True)
    stored = [event.id for event in await events_of(runner, "s") if event.author != "user"]
    assert [event.id for event in events] == stored and len(stored) == 6
    [thread] = threads
    assert not thread.is_alive() and ambient.name == "bot"


async def test_cancellation_reaches_the_tool_and_waits_for_its_clean_up(adk):
    log = []

    async def slow() -> None:
        log.append("started")
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(0.05)
            log.append("ended")

    invoker, _ = adk.invoker([{"name": "slow"}], tools=[slow])
    async with invoker.serving():
        async with running(invoker=invoker) as ambient:
            await ambient.send("go")
            await until(lambda: log)
        assert log == ["started", "ended"]


async def test_a_retry_does_not_repeat_the_users_message(adk):
    invoker, runner = adk.invoker([ConnectionError("down"), "done"])
    retry = Retry(attempts=2, initial_delay=0.001)
    async with running(invoker=invoker, config=shared(), retry=retry) as ambient:
        await ambient.send("go")
        await ambient.drain()
    assert (ambient.statistics().retries, ambient.statistics().completed) == (1, 1)
    events = await events_of(runner, "s")
    assert [event.content.role for event in events if event.content] == ["user", "model"]


@pytest.mark.filterwarnings("ignore:SequentialAgent is deprecated")
async def test_a_resumable_app_starts_a_fresh_turn(adk):
    invoker, _ = adk.invoker(["done"], resumable_team=True)
    async with running(invoker=invoker) as ambient:
        await ambient.send("go")
        await ambient.drain()
    assert ambient.statistics().completed == 1


async def test_a_later_turn_answers_a_long_running_call(adk):
    def ask() -> None: ...

    invoker, _ = adk.invoker([{"name": "ask"}, "paid"], tools=[adk.LongRunningFunctionTool(ask)])
    send, events = trio.open_memory_channel(9)
    invoke = functools.partial(invoker.invoke, "u", "s", emit=send.send)
    await invoke("pay", invocation_id="one")
    [call_id] = events.receive_nowait().long_running_tool_ids
    response = FunctionResponse("ask", {"approved": True}, call_id)
    await invoke(Content("user", [Part(function_response=response)]), invocation_id="two")
    assert events.receive_nowait().content_text() == "paid"


async def test_per_trigger_sessions_stay_bounded(adk):
    invoker, runner = adk.invoker(["ok"] * 5)
    config = RunnerTriggerConfig("u", session_policy=TriggerSessionPolicy.per_trigger(keep=2))
    async with running(invoker=invoker, config=config, max_concurrent_triggers=1) as ambient:
        await ambient.send(*range(5))
        await ambient.drain()
    listed = await runner.session_service.list_sessions(app_name="app", user_id="u")
    assert (ambient.statistics().completed, len(listed.sessions)) == (5, 2)
