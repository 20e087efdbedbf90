"""Cancel at every scheduler step. The sweep itself fails on any leak or swallowed Cancelled."""

import time

import trio

from trio_ambient import FunctionTool, LlmAgent, ToolContext
from trio_ambient.testing import ScriptedModel, sweep_cancellation

from .chat import Chat, assert_well_formed, call, texts


def test_the_model_loop_leaves_a_history_that_any_provider_accepts(record_property):
    async def look(ctx: ToolContext):
        await ctx.emit("looking")
        await trio.lowlevel.checkpoint()

    tool = FunctionTool(look)

    async def scenario(cancellable):
        model = ScriptedModel(["let me look", call("look", "c1")], call("look", "c2"), "all done")
        chat = Chat(LlmAgent("bot", model, tools=[tool], output_key="out"))
        with cancellable:
            await chat.say()
        if session := await chat.session():
            assert (
                texts(session.events)
                == ["hello", "let me look", "all done"][: len(texts(session.events))]
            )
            assert ("out" in session.state) == ("all done" in texts(session.events))
        chat.runner.agent.model = model = ScriptedModel("again")
        await chat.say()
        assert_well_formed(model.requests[0])

    report = sweep_cancellation(scenario)
    record_property("points", report.points)
    assert report.points > 50


def test_every_tool_that_started_has_ended_and_none_is_reported_as_failed(record_property):
    started, ended = [], []

    async def waits(n: int):
        started.append(n)
        try:
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        finally:
            ended.append(n)

    def blocks(n: int, ctx: ToolContext):
        started.append(n)
        try:
            ctx.state["n"] = n
            time.sleep(0.001)
        finally:
            ended.append(n)

    tools = [FunctionTool(waits), FunctionTool(blocks)]

    async def scenario(cancellable):
        model = ScriptedModel([call("waits", n=1), call("waits", n=2), call("blocks", n=3)], "done")
        chat = Chat(LlmAgent("bot", model, tools=tools))
        with cancellable:
            await chat.say()
        assert sorted(started) == sorted(ended)
        responses = [r.response for event in chat.events for r in event.function_responses()]
        assert responses in ([], [{"result": None}] * 3)

    report = sweep_cancellation(scenario)
    record_property("points", report.points)
    assert report.points > 50
