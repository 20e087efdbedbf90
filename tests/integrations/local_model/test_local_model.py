"""A webhook drives a real model. docs/integrations.md says how to start one."""

import dataclasses
import os
from typing import Literal

import pytest
import trio

from tests.agents.llm.chat import Chat, call
from tests.agents.llm.meter import metered
from tests.http_client import post
from tests.integrations.formats import OPENAI
from trio_ambient import (
    AmbientAgent,
    Budget,
    LlmAgent,
    Runner,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    Usage,
    WebhookTrigger,
)
from trio_ambient.testing import ScriptedModel

URL = os.environ.get("LOCAL_MODEL_URL")


@pytest.mark.skipif(not URL, reason="opt-in: set LOCAL_MODEL_URL to a server on 127.0.0.1")
async def test_a_webhook_drives_a_real_model_through_a_tool_call(nursery):
    asked = []

    def get_weather(city: str):
        """Get the weather in a city."""
        asked.append(city)
        return {"weather": {"Paris": "sunny", "Tokyo": "snowing"}[city]}

    # A very small model calls a tool only once it has seen that done.
    example = ScriptedModel(call("get_weather", city="Paris"), "It is sunny in Paris.")
    chat = Chat(LlmAgent("bot", example, tools=[get_weather]))
    await chat.say("What is the weather in Paris?")

    model = OPENAI.model(base_url=URL, options={"temperature": 0, "max_tokens": 60})
    agent = LlmAgent("bot", model, tools=[get_weather], max_model_calls=3)
    config = RunnerTriggerConfig(
        "user",
        session_policy=TriggerSessionPolicy.shared("session"),
        prompt=lambda trigger: f"What is the weather in {trigger.payload['city']}?",
    )
    hook = WebhookTrigger(0, "/hook")
    runner = Runner(agent, app_name="app", sessions=chat.runner.sessions)
    ambient = AmbientAgent(agent, hook, invoker=runner, config=config)
    outputs = ambient.take_output(1000)
    await nursery.start(ambient.run)
    started = trio.current_time()
    assert (await post(hook.port, b'{"city": "Tokyo"}')).status == 200
    await ambient.drain(180)

    *events, last = [output async for output in outputs]
    assert last.error is None and ambient.statistics().completed == 1
    whole = [output.event for output in events if not output.event.partial]
    print(*whole, f"{len(events) - len(whole)} partial", trio.current_time() - started, sep="\n")
    assert asked == ["Paris", "Tokyo"]
    assert "snow" in whole[-1].content_text()
    assert "".join(o.event.content_text() for o in events if o.event.partial).endswith(
        whole[-1].content_text()
    )
    assert whole[-1].usage_metadata.total_token_count > 0


@pytest.mark.skipif(not URL, reason="opt-in: set LOCAL_MODEL_URL to a server on 127.0.0.1")
async def test_a_session_outgrows_a_real_models_window_and_goes_on():
    model = OPENAI.model(base_url=URL, options={"temperature": 0, "max_tokens": 60, "stop": "."})
    chat, sizes = Chat(LlmAgent("bot", model)), []
    for day in range(12):
        report = f"On day {day} the harbour was calm, and every boat came home early. " * 16
        [reply] = await chat.say(f"{report}What is the capital of France?")
        sizes.append(reply.usage_metadata.prompt_token_count)
        print(sizes[-1], repr(reply.content_text()))
        assert reply.content_text()
    assert sizes[0] * len(sizes) > 2048 > max(sizes)


@dataclasses.dataclass
class Capital:
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


@pytest.mark.skipif(not URL, reason="opt-in: set LOCAL_MODEL_URL to a server on 127.0.0.1")
async def test_a_real_model_gives_a_typed_answer_and_its_usage():
    model = OPENAI.model(base_url=URL, options={"temperature": 0, "max_tokens": 60})
    chat = Chat(LlmAgent("bot", model, output_type=Capital))
    with metered(Budget(60, usd=1, prices={"model": (1, 2)})) as meter:
        events = await chat.say("What is the capital of France, and on which continent is it?")
    print(events[-1].output, meter.recorded)
    assert Capital(**events[-1].output).city
    read = sum(event.usage_metadata.prompt_token_count for event in events)
    written = sum(event.usage_metadata.candidates_token_count for event in events)
    assert read > 0 and written > 0
    assert meter.total == Usage(read, written, pytest.approx((read + 2 * written) / 1e6))
