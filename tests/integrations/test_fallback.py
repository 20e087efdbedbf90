"""`Fallback`, within and across providers."""

import base64
import itertools

import pytest
import trio
import trio.lowlevel

from tests.agents.llm.chat import Chat, texts
from tests.agents.llm.meter import metered
from trio_ambient import AmbientError, Budget, Content, Fallback, LlmAgent, ModelRequest, Usage
from trio_ambient.errors import advise_retry, retry_advice
from trio_ambient.testing import ScriptedModel

from .formats import ANTHROPIC, APIS, GEMINI, OPENAI, RESPONSES
from .server import Refusal, Stream
from .test_model_formats import CALL
from .test_model_history import thinking
from .test_models import api, server, weather
from .test_responses import REASONING

__all__ = ["api", "server"]


def signed_call(api):
    """A call after reasoning that only its own model can take back."""
    if api is ANTHROPIC:
        return thinking("PRIVATE", api.calls(CALL))
    if api is OPENAI:
        deltas = [{"reasoning_content": "PRIVATE"}]
        return Stream([*map(api.chunk, deltas), *api.calls(CALL), *api.end()])
    if api is RESPONSES:
        reasoning = api.item(**REASONING | {"encrypted_content": "PRIVATE"})
        return Stream(reasoning + api.calls(CALL) + api.end())
    call = {"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}
    return Stream([api.chunk(call | {"thoughtSignature": "PRIVATE0"}), *api.end()])


@pytest.mark.parametrize(
    ("first", "second"),
    [*itertools.permutations(APIS, 2), (OPENAI, OPENAI), (RESPONSES, RESPONSES)],
    ids=lambda api: api.name,
)
async def test_another_provider_takes_over_in_the_middle_of_a_turn(server, first, second):
    server.replies += [signed_call(first), Refusal(503), Stream(second.text("ok") + second.end())]
    models = first.model("one", base_url=server.url), second.model("gemini-3", base_url=server.url)
    budget = Budget(60, usd=1, prices={"one": (1e6, 1e6), "gemini-3": (2e6, 2e6)})
    with metered(budget) as meter:
        events = await Chat(LlmAgent("bot", Fallback(*models), tools=[weather])).say()
    assert texts(events) == ["ok"]
    assert meter.recorded == [Usage(11, 5, 16), Usage(11, 5, 32)]
    assert "PRIVATE" in repr(server.bodies[1])
    assert "sun in Oslo" in repr(server.bodies[2]) and "PRIVATE" not in repr(server.bodies[2])
    if second is GEMINI:
        [called] = server.bodies[2]["contents"][1]["parts"]
        stand_in = base64.urlsafe_b64decode(called["thoughtSignature"])
        assert stand_in == b"skip_thought_signature_validator"


@pytest.mark.parametrize(
    ("refusal", "falls_back"),
    [
        (Refusal(429), True),
        (Refusal(529), True),
        (Refusal(402), True),
        (Refusal(400, "You have reached your specified API usage limits."), True),
        (Refusal(400, "the image is not valid"), False),
        (Refusal(401), False),
    ],
    ids=lambda each: getattr(each, "status", each),
)
async def test_what_it_falls_back_on(api, server, refusal, falls_back):
    server.replies.append(refusal)
    chat = Chat(LlmAgent("bot", Fallback(api.model(base_url=server.url), ScriptedModel("ok"))))
    if falls_back:
        assert texts(await chat.say()) == ["ok"]
    else:
        with pytest.raises(AmbientError, match=r"\[model.request_refused"):
            await chat.say()
    assert len(server.bodies) == 1


async def test_a_reader_is_told_that_the_text_starts_again(api, server):
    server.replies.append(Stream(api.text("half"), "reset"))
    chat = Chat(LlmAgent("bot", Fallback(api.model(base_url=server.url), ScriptedModel("ok"))))
    [final] = await chat.say()
    seen = [(event.content_text(), event.interrupted) for event in chat.events if event.partial]
    assert seen == [("half", False), ("", True), ("ok", False)]
    assert final.model_version == "scripted"


def down(code="model.unavailable", **advice):
    return advise_retry(AmbientError(code, "down"), **advice)


@pytest.mark.parametrize(("after", "rest"), [(0, 60), (300, 300)])
async def test_a_failed_model_is_passed_over_for_a_while(autojump_clock, after, rest):
    models = ScriptedModel(down(after=after), "first"), ScriptedModel("second", "second")
    chat = Chat(LlmAgent("bot", Fallback(*models)))
    said = texts(await chat.say())
    for seconds in (rest - 1, 2):
        await trio.sleep(seconds)
        said += texts(await chat.say())
    assert said == ["second", "second", "first"]


async def test_if_all_fail_the_error_is_that_of_the_one_that_is_back_soonest():
    first = ScriptedModel(down(after=5), "first")
    others = (
        ScriptedModel(down(after=50)),
        ScriptedModel(down("model.rate_limited", permanent=True)),
    )
    chat = Chat(LlmAgent("bot", Fallback(first, Fallback(*others))))
    with pytest.raises(AmbientError) as caught:
        await chat.say()
    assert retry_advice(caught.value) == (False, 5)
    assert texts(await chat.say()) == ["first"]


async def test_it_is_a_model_by_itself():
    async def ignore(part): ...

    model = Fallback(ScriptedModel(ConnectionError()), ScriptedModel("ok"))
    request = ModelRequest("", (Content.from_text("hi"),))
    assert (await model.generate(request, ignore)).content_text() == "ok"
    with pytest.raises(TypeError, match="needs `name` and `generate`"):
        Fallback(model, "gpt")
