"""What is particular to OpenAI's Responses API. The tests of every provider cover it too."""

import pytest

from tests.agents.llm.chat import texts
from trio_ambient import AmbientError, Blob, Content, Part
from trio_ambient.errors import retry_advice

from .formats import OPENAI, RESPONSES
from .server import Stream
from .test_model_formats import CALL
from .test_model_history import reasoned_call
from .test_models import chat_with, server, weather

__all__ = ["server"]

OK = RESPONSES.text("ok") + RESPONSES.end()
REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "hm"}],
    "encrypted_content": "sealed",
}


@pytest.mark.parametrize(
    ("arguments", "api"),
    [
        ({}, "responses"),
        ({"base_url": "https://eu.api.openai.com/v1"}, "responses"),
        ({"options": {"max_tokens": 9}}, "responses"),
        ({"options": {"seed": 1}}, "chat"),
        ({"api": "chat"}, "chat"),
        ({"base_url": "http://127.0.0.1/v1"}, "chat"),
    ],
)
def test_which_api_is_the_default(arguments, api):
    assert OPENAI.model(api_key="key", **arguments).api == api


async def test_items_go_back_as_they_came_and_nothing_is_stored(server):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    reply = [
        *RESPONSES.item(**REASONING),
        *RESPONSES.item(**search),
        *RESPONSES.text("Looking.", phase="commentary"),
        *RESPONSES.calls(CALL),
        *RESPONSES.end(),
    ]
    options = {"max_tokens": 99, "reasoning_effort": "low"}
    chat = chat_with(RESPONSES, server, reply, OK, OK, tools=[weather], options=options)
    called, *_ = await chat.say()
    assert called.content.parts[0].text == "hm" and called.content.parts[0].thought
    await chat.say()
    body = server.bodies[2]
    came = [event["item"] for event in reply + OK if "item" in event]
    result = {
        "type": "function_call_output",
        "call_id": CALL[0],
        "output": '{"result": "sun in Oslo"}',
    }
    assert body["input"][1:-1] == [*came[:-1], result, came[-1]]
    assert server.paths == ["/responses"] * 3 and body["instructions"] == "Be brief."
    assert body["store"] is False and body["include"] == ["reasoning.encrypted_content"]
    assert body["tools"][0]["name"] == "weather" and body["tools"][0]["strict"] is False
    assert (body["max_output_tokens"], body["reasoning"]) == (99, {"effort": "low"})


async def test_a_session_that_began_on_chat_completions_goes_on_and_back(server):
    said = OPENAI.text("sunny") + OPENAI.end()
    chat = chat_with(OPENAI, server, reasoned_call("reasoning"), said, tools=[weather])
    await chat.say()
    chat.runner.agent.model = RESPONSES.model(base_url=server.url)
    server.replies += [Stream(RESPONSES.item(**REASONING) + OK), Stream(said)]
    media = [Part(inline_data=Blob(kind, b"x")) for kind in ("image/png", "application/pdf")]
    assert texts(await chat.say(Content("user", media))) == ["ok"]
    *before, last = server.bodies[2]["input"]
    assert [item.get("type") or item["role"] for item in before] == [
        *("user", "function_call", "function_call_output", "assistant")
    ]
    assert [block["type"] for block in last["content"]] == ["input_image", "input_file"]
    chat.runner.agent.model = OPENAI.model(base_url=server.url)
    assert texts(await chat.say()) == ["sunny"] and "sealed" not in repr(server.bodies[3])


def failed(code):
    error = {"code": code, "message": "no"}
    return [{"type": "response.failed", "response": {"status": "failed", "error": error}}]


REFUSAL = RESPONSES.item(type="message", content=[{"type": "refusal", "refusal": "No."}])


@pytest.mark.parametrize(
    ("ending", "code", "permanent"),
    [
        (RESPONSES.end("max_output_tokens"), "incomplete_reply", False),
        (RESPONSES.end("content_filter"), "incomplete_reply", True),
        (RESPONSES.end("max_messages"), "incomplete_reply", False),
        (RESPONSES.end("reasoning_deadline_exceeded"), "incomplete_reply", False),
        (RESPONSES.end("steered", incomplete_details=None), "incomplete_reply", False),
        (RESPONSES.end(status="cancelled"), "incomplete_reply", False),
        (REFUSAL + RESPONSES.end(), "incomplete_reply", True),
        (failed("server_error"), "unavailable", False),
        (failed("rate_limit_exceeded"), "rate_limited", False),
        (failed("insufficient_quota"), "rate_limited", True),
        (failed("invalid_prompt"), "request_refused", True),
        (failed("invalid_image"), "request_refused", True),
        (failed("bio_policy"), "request_refused", True),
        ([{"type": "error", "code": "server_error", "message": "no"}], "unavailable", False),
        ([], "stream_cut", False),
    ],
)
async def test_every_way_of_ending_badly(server, ending, code, permanent):
    with pytest.raises(AmbientError) as caught:
        await chat_with(RESPONSES, server, RESPONSES.text("half") + ending).say()
    assert (caught.value.code, retry_advice(caught.value).permanent) == (f"model.{code}", permanent)
