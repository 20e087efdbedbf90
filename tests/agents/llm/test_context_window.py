"""Requests are made to fit, and what is left out is summarized."""

import json
import re
from itertools import pairwise

import pytest
import trio

from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Blob,
    Content,
    Event,
    Fallback,
    FunctionTool,
    InMemorySessionService,
    LlmAgent,
    Part,
    SequentialAgent,
    Usage,
    open_store,
    wire,
)
from trio_ambient.errors import retry_advice
from trio_ambient.testing import ScriptedModel, sweep_cancellation

from .chat import Chat, answer, assert_well_formed, call, texts, transcript
from .meter import metered, one_request_at_a_time


def shown(request):
    return json.dumps(transcript(request))


class Small:
    """A model with a window of so many characters. It calls `look` when it is told to."""

    name = "small"

    def __init__(self, window=10**9):
        self.window, self.requests, self.refusals = window, [], 0

    async def generate(self, request, emit):
        await trio.lowlevel.checkpoint()
        assert_well_formed(request)
        media = sum(
            len(p.inline_data.data) for c in request.contents for p in c.parts if p.inline_data
        )
        if len(request.instruction + shown(request)) + media > self.window:
            self.refusals += 1
            raise AmbientError("model.context_overflow", "too long")
        self.requests.append(request)
        return await ScriptedModel(self.reply(request), usage=Usage(10, 1)).generate(request, emit)

    def reply(self, request):
        return call("look") if request.contents[-1].text().endswith("look") else "ok"


class Summarizer(Small):
    """It keeps each word that starts with FACT."""

    name = "summarizer"

    def reply(self, request):
        return " ".join(["Known:", *dict.fromkeys(re.findall(r"FACT\w+", shown(request)))])


def looking(size):
    async def look():
        return "start " + "x" * size + " end"

    return [look]


async def summaries(chat):
    return [e for e in (await chat.session()).events if "compaction" in e.actions.extra]


async def talk(chat, turns, start=0):
    for n in range(start, start + turns):
        assert texts(await chat.say(f"turn {n} {'.' * 100} {'look' * (n % 3 == 0)}")) == ["ok"]


@pytest.mark.parametrize(
    ("window", "options"),
    [(6000, {}), (10**9, {"max_context_tokens": 2000}), (10**9, {"max_history": 60})],
    ids=["learned", "given", "messages"],
)
async def test_the_oldest_turns_are_left_out_in_large_steps(window, options):
    model = Small(window)
    chat = Chat(LlmAgent("bot", model, tools=looking(100), **options))
    await talk(chat, 200)
    starts = [re.search(r"turn (\d+)", shown(request))[1] for request in model.requests]
    assert 3 < sum(a != b for a, b in pairwise(starts)) < 40
    assert model.refusals <= 2
    assert all(len(request.contents) > 10 for request in model.requests[50:])
    assert ("left out" in shown(model.requests[-1])) == ("max_history" not in options)


@pytest.mark.parametrize("options", [{}, {"max_context_tokens": 1500}], ids=["learned", "given"])
async def test_a_huge_result_is_cut_and_the_session_keeps_it(options):
    model = Small(6000)
    chat = Chat(LlmAgent("bot", model, tools=looking(1_000_000), **options))
    await chat.say("FACT1")
    _, result, final = await chat.say("look")
    assert final.content_text() == "ok" and len(repr(result)) > 1_000_000
    await chat.say("next")
    for request in model.requests[-2:]:
        assert re.search(r"FACT1.*start x+ \[\d+ characters are cut here.* x+ end", shown(request))


async def test_a_huge_result_is_cut_for_a_teammate_and_when_it_comes_late():
    second = Small(6000)
    first = LlmAgent("first", Small(), tools=looking(100_000))
    await Chat(SequentialAgent("team", [first, LlmAgent("second", second)])).say("look")
    assert "are cut here" in shown(second.requests[0])

    model = Small(6000)
    chat = Chat(LlmAgent("bot", model, tools=[FunctionTool(*looking(1), long_running=True)]))
    [asked] = (await chat.say("look"))[0].function_calls()
    await chat.say("meanwhile")
    assert texts(await chat.say(answer(asked.id, text="y" * 100_000))) == ["ok"]


@pytest.mark.parametrize("options", [{}, {"max_context_tokens": 1500}], ids=["learned", "given"])
async def test_only_a_turn_that_cannot_fit_by_itself_fails(options):
    model = Small(6000)
    chat = Chat(LlmAgent("bot", model, **options))
    await chat.say("FACT1")
    with pytest.raises(AmbientError, match=r"\[model.context_overflow") as caught:
        await chat.say("y" * 100_000)
    assert retry_advice(caught.value).permanent
    assert texts(await chat.say("z" * 2000)) == ["ok"]
    assert "FACT1" in shown(model.requests[-1]) and "z" * 2000 in shown(model.requests[-1])


async def test_neither_a_long_instruction_nor_an_attachment_costs_the_history_for_good():
    model = Small(30_000)
    chat = Chat(LlmAgent("bot", model, instruction="i" * 25_000, tools=looking(1)))
    await talk(chat, 60)
    assert len(model.requests[-1].contents) > 10

    chat = Chat(LlmAgent("bot", model, max_history=16, tools=looking(1)))
    await chat.say(Content("user", [Part(inline_data=Blob("application/pdf", b"p" * 29_900))]))
    for _ in range(12):
        await chat.say("w" * 2000)
    assert len(model.requests[-1].contents) == 17


@pytest.mark.parametrize(
    ("window", "small", "options"),
    [(6000, 10**9, {}), (10**9, 10**9, {"max_history": 30}), (12_000, 2500, {})],
    ids=["tokens", "messages", "the summarizer's window is smaller"],
)
async def test_a_summary_keeps_every_fact_and_is_seldom_made(window, small, options):
    model, summarizer = Small(window), Summarizer(small)
    chat = Chat(LlmAgent("bot", model, tools=looking(100), summarize=summarizer, **options))
    with metered() as meter:
        for n in range(10):
            await chat.say(f"FACT{n}")
            await talk(chat, 15)
            assert all(f"FACT{m}" in shown(model.requests[-1]) for m in range(n + 1))
            assert "Known" not in repr(chat.events)
    assert 3 < len(await summaries(chat)) == len(summarizer.requests) < 50
    assert meter.total.input_tokens == 10 * len(model.requests + summarizer.requests)
    assert "[bot] called look with {}" in shown(summarizer.requests[0])
    said = [e for e in (await chat.session()).events if e.author == "user"]
    assert len(said) == 160


@pytest.mark.parametrize(
    "failure",
    [RuntimeError("down"), "", Event(finish_reason="OTHER")],
    ids=["error", "empty", "ended"],
)
async def test_a_turn_runs_if_its_summary_fails_and_the_next_catches_up(failure, caplog):
    async def summarize(request):
        return Summarizer().reply(request)

    model, summarizer = Small(), ScriptedModel(failure, summarize)
    chat = Chat(LlmAgent("bot", model, tools=looking(1), summarize=summarizer, max_history=6))
    for message in ("FACT1", "two", "three", "four"):
        await chat.say(message)
    assert texts(await chat.say("look")) == ["ok"]
    assert len(summarizer.requests) == 1 and "without a new summary" in caplog.text
    await chat.say()
    assert "Known: FACT1" in shown(model.requests[-1])


async def test_messages_that_the_summarizer_refuses_do_not_stop_the_summary():
    model, summarizer = Small(), ScriptedModel("FACT1", Event(finish_reason="SAFETY"), "again")
    chat = Chat(LlmAgent("bot", model, summarize=summarizer, max_history=4))
    for n in range(8):
        await chat.say(f"turn {n}")
    last = shown(summarizer.requests[2])
    assert "FACT1" in last and "could not be summarized" in last and "turn 2" not in last


async def test_a_long_session_that_gains_a_summarizer_catches_up():
    sessions = InMemorySessionService()
    session = await sessions.create("app", "user", "session")
    for n in range(10_000):
        said = Content.from_text(f"FACT{n}" if n % 2500 == 0 else "hi")
        await sessions.append(session, Event(author="user", invocation_id=str(n), content=said))
    model = Small()
    chat = Chat(LlmAgent("bot", model, summarize=Summarizer()), sessions)
    await chat.say()
    await chat.say()
    assert "FACT0 FACT2500 FACT5000 FACT7500" in shown(model.requests[-1])


async def test_a_summary_is_not_paid_for_again_after_a_restart_or_a_deferral(tmp_path):
    summarizer = Summarizer()

    async def take_turns(model, *messages):
        async with open_store(tmp_path / "ambient.db") as store:
            chat = Chat(LlmAgent("bot", model, summarize=summarizer, max_history=4), store.sessions)
            for message in messages:
                with metered() as meter:
                    await one_request_at_a_time(meter, lambda m=message: chat.say(m, turn=m))

    async def kill(request):
        scope.cancel()
        await trio.sleep_forever()

    with trio.CancelScope() as scope:
        await take_turns(ScriptedModel("ok", "ok", "ok", kill), "FACT1", "two", "three", "four")
    await take_turns(model := Small(), "four")
    assert scope.cancelled_caught and len(summarizer.requests) == 1
    assert "Known: FACT1" in shown(model.requests[0])


async def test_a_summary_is_charged_to_its_run(nursery):
    agent = LlmAgent("bot", Small(), summarize=Summarizer(), max_history=2)
    ambient = AmbientAgent.from_agent(agent, session=lambda trigger: "one")
    await nursery.start(ambient.run)
    for _ in range(3):
        handle = await ambient.submit("hi")
        assert await handle.result() == "ok"
    assert (await handle.record()).usage == Usage(20, 2)


async def test_an_exported_session_reads_correctly_in_adk():
    pytest.importorskip("google.adk")
    from google.adk.agents import LlmAgent as AdkAgent
    from google.adk.events import Event as AdkEvent
    from google.adk.models.base_llm import BaseLlm
    from google.adk.models.llm_response import LlmResponse
    from google.adk.runners import InMemoryRunner

    from trio_ambient.integrations.asyncio_bridge import AsyncioBridge

    class Slow(Small):
        async def generate(self, request, emit):
            await trio.sleep(0.003)  # ADK tells events apart by their time
            return await super().generate(request, emit)

    model, seen = Slow(), []
    chat = Chat(LlmAgent("bot", model, summarize=Summarizer(), max_history=8))
    for message in ("FACT1", *(f"turn {n}" for n in range(10))):
        await chat.say(message)
        await trio.sleep(0.003)
    exported = [wire.dumps(event, "adk-python") for event in (await chat.session()).events]

    class Listener(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            seen.extend(part.text for content in llm_request.contents for part in content.parts)
            yield LlmResponse(content={"role": "model", "parts": [{"text": "ok"}]})

    async def go_on_in_adk():
        runner = InMemoryRunner(AdkAgent(name="bot", model=Listener(model="m")), app_name="app")
        session = await runner.session_service.create_session(app_name="app", user_id="user")
        for line in exported:
            await runner.session_service.append_event(session, AdkEvent.model_validate_json(line))
        await runner.run_debug("last", user_id="user", session_id=session.id, quiet=True)

    await AsyncioBridge().run(go_on_in_adk)
    _, *ours = [part.text for content in model.requests[-1].contents for part in content.parts]
    assert len(await summaries(chat)) == 2
    assert seen == ["Known: FACT1", *ours, "ok", "last"]


def test_a_cancel_at_any_point_of_a_summary_and_a_fallback_loses_and_repeats_nothing():
    class Down:
        name = "down"

        async def generate(self, request, emit):
            await emit(Part(text="half"))
            raise AmbientError("model.unavailable", "down")

    async def scenario(cancellable):
        model, summarizer = Small(), Summarizer()
        both = {"model": Fallback(Down(), model), "summarize": Fallback(Down(), summarizer)}
        chat = Chat(LlmAgent("bot", Small()))
        for message in ("FACT1", "two", "three"):
            await chat.say(message)
        chat = Chat(LlmAgent("bot", **both, tools=looking(1), max_history=4), chat.runner.sessions)
        with cancellable:
            await chat.say("look", turn="t")
        was_stored, asked = bool(await summaries(chat)), len(summarizer.requests)
        await chat.say("look", turn="t")
        assert len(await summaries(chat)) == 1
        assert len(summarizer.requests) == asked + (not was_stored)
        assert "Known: FACT1" in shown(model.requests[-1])
        assert texts(chat.events)[-1] == "ok" and "half" not in repr((await chat.session()).events)

    assert sweep_cancellation(scenario, seeds=[0]).points > 10


@pytest.mark.parametrize("summarize", [None, Summarizer()], ids=["plain", "summarized"])
async def test_a_turn_after_10_000_events_reads_only_the_newest(summarize):
    touched = set()

    class Watched(Event):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    sessions = InMemorySessionService()
    session = await sessions.create("app", "user", "session")
    for n in range(10_000):
        said = Watched(author="user", invocation_id=str(n), content=Content.from_text("hi " * 30))
        await sessions.append(session, said)
    chat = Chat(LlmAgent("bot", Small(), summarize=summarize, max_context_tokens=3000), sessions)
    for _ in range(3):
        await chat.say()
    touched.clear()
    await chat.say()
    assert 0 < len(touched) <= 101


async def test_an_async_instruction_is_awaited():
    async def instruction(ctx):
        await trio.lowlevel.checkpoint()
        return f"Answer {ctx.user_content.text()}."

    model = Small()
    for given in (instruction, lambda ctx: instruction(ctx)):
        await Chat(LlmAgent("bot", model, instruction=given)).say("this")
        assert model.requests[-1].instruction == "Answer this."
