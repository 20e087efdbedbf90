import asyncio
import functools
import threading

import pytest
import trio
import trio.lowlevel

from tests.agents.llm.meter import metered, one_request_at_a_time
from tests.harness import running, until
from trio_ambient import (
    AmbientError,
    Budget,
    Content,
    Defer,
    FunctionResponse,
    Part,
    Retry,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    Usage,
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


async def attempt(invoker):
    async def drop(event): ...

    await invoker.invoke("u", "s", "go", emit=drop, invocation_id="t")


@pytest.mark.filterwarnings("ignore:SequentialAgent is deprecated")
@pytest.mark.parametrize("resumable", [True, False])
async def test_a_retry_resumes_a_team_or_warns_that_it_cannot(adk, resumable, caplog):
    invoker, runner = adk.team(["a1", "a2"], [ConnectionError(), "b"], resumable=resumable)
    with pytest.raises(ConnectionError):
        await attempt(invoker)
    await attempt(invoker)
    events = await events_of(runner, "s")
    said = [e.content.parts[0].text for e in events if e.content and e.author != "user"]
    assert said == (["a1", "b"] if resumable else ["a1", "a2", "b"])
    assert ("repeats its finished steps" in caplog.text) != resumable


async def test_requests_are_charged_and_a_deferred_turn_repeats_no_tool(adk):
    ran = []

    async def work() -> None:
        ran.append("work")

    invoker, _ = adk.invoker([{"name": "work"}, "done"], tools=[work])
    with metered(Budget(60, usd=1, prices={"scripted": (1e6, 1e6)}), allows=1) as meter:
        with pytest.raises(Defer):
            await attempt(invoker)
        assert meter.recorded == [Usage(3, 6, 9.0)]
        await one_request_at_a_time(meter, lambda: attempt(invoker))
    assert (ran, meter.total) == (["work"], Usage(6, 12, 18.0))


@pytest.mark.filterwarnings("ignore:SequentialAgent is deprecated")
@pytest.mark.parametrize("resumable", [True, False])
async def test_a_team_under_a_budget_ends_and_repeats_no_step(adk, resumable):
    invoker, _ = adk.team(["a"], ["b"], resumable=resumable)
    with metered(Budget(60, tokens=1, prices={"scripted": (0, 0)}), allows=0) as meter:
        with pytest.raises(Defer):
            await attempt(invoker)
        await one_request_at_a_time(meter, lambda: attempt(invoker))
    assert len(meter.recorded) == 2


@pytest.mark.parametrize(
    "compaction",
    [
        {"compaction_interval": 2, "overlap_size": 0},
        {"token_threshold": 1, "event_retention_size": 1},
    ],
    ids=["after a turn", "by tokens"],
)
async def test_the_requests_for_adks_summaries_are_charged(adk, compaction):
    invoker, runner = adk.invoker(["words " * 50, "ok"] * 10, **compaction)
    with metered(Budget(60, usd=1, prices={"scripted": (1e6, 1e6)})) as meter:
        for _ in range(4):
            await invoker.invoke("u", "s", "go " * 500, emit=trio.open_memory_channel(9)[0].send)
    requests = 20 - len(runner.agent.model.replies)
    assert requests > 4 and meter.recorded == [Usage(3, 6, 9.0)] * requests


async def test_no_request_is_made_at_an_unknown_price(adk):
    invoker, runner = adk.invoker(["done"])
    with metered(Budget(60, usd=1, prices={"other": (1, 1)})):
        with pytest.raises(AmbientError, match=r"\[model.unknown_price"):
            await attempt(invoker)
    assert runner.agent.model.replies == ["done"]


@pytest.mark.parametrize("error", [Defer(5), SystemExit(2)], ids=repr)
async def test_what_a_tool_raises_reaches_the_run_and_the_next_turn_works(adk, error):
    async def leave() -> None:
        raise error

    invoker, runner = adk.invoker([{"name": "leave"}, "done"], tools=[leave])
    async with invoker.serving():
        with pytest.raises(type(error)):
            await attempt(invoker)
        await invoker.invoke("u", "other", "go", emit=trio.open_memory_channel(9)[0].send)
    assert runner.agent.model.replies == []
