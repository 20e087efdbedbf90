"""What goes back to a provider in later requests, and what must not."""

import json

import pytest

from tests.agents.llm.chat import Chat, texts
from trio_ambient import AmbientError, Blob, Content, LlmAgent, Part, open_store, wire
from trio_ambient.errors import retry_advice

from .formats import ANTHROPIC, GEMINI, OPENAI
from .server import Refusal, Stream
from .test_model_formats import CALL
from .test_models import api, chat_with, server, weather

__all__ = ["api", "server"]


def ok(api):
    return api.text("ok") + api.end()


@pytest.mark.parametrize("api", [OPENAI, ANTHROPIC], ids=lambda api: api.name)
@pytest.mark.parametrize("kind", ["text/csv", "image/svg+xml"])
async def test_an_unsendable_attachment_fails_only_its_own_turn(api, server, kind):
    chat = chat_with(api, server, ok(api))
    with pytest.raises(AmbientError, match=r"\[model.unsupported_content") as caught:
        await chat.say(Content("user", [Part(text="see this"), Part(inline_data=Blob(kind, b"x"))]))
    assert retry_advice(caught.value).permanent
    assert texts(await chat.say()) == ["ok"]
    assert "see this" in repr(server.bodies) and f"{kind} is left out" in repr(server.bodies)


@pytest.mark.parametrize("how", ["status", "finish reason"])
async def test_a_message_that_was_refused_is_left_out_of_later_turns(api, server, how):
    refusal = Refusal(400) if how == "status" else api.text() + api.end("SAFETY")
    chat = chat_with(api, server, ok(api), refusal, ok(api), ok(api), ok(api))
    await chat.say("first")
    with pytest.raises(AmbientError):
        await chat.say("poison", turn="t")
    await chat.say("next")
    assert "first" in repr(server.bodies[2]) and "poison" not in repr(server.bodies[2])
    await chat.say("poison", turn="t")  # a retry sends it again, and this time it is taken
    await chat.say("last")
    assert "poison" in repr(server.bodies[3]) and "poison" in repr(server.bodies[4])


async def test_a_tools_result_that_was_refused_is_left_out_and_its_call_is_not(api, server):
    chat = chat_with(
        api, server, api.calls(CALL) + api.end(), Refusal(415), ok(api), tools=[weather]
    )
    with pytest.raises(AmbientError):
        await chat.say("first")
    await chat.say()
    sent = repr(server.bodies[2])
    assert "first" in sent and "the call ran" in sent and "sun in Oslo" not in sent


async def test_a_bad_key_is_not_blamed_on_the_message(api, server):
    chat = chat_with(api, server, Refusal(401), ok(api))
    with pytest.raises(AmbientError):
        await chat.say("first")
    await chat.say()
    assert "first" in repr(server.bodies[1])


async def test_anthropic_is_sent_nothing_blank(server):
    chat = chat_with(ANTHROPIC, server, ANTHROPIC.text("\n\n") + ANTHROPIC.end(), ok(ANTHROPIC))
    await chat.say(" ")
    await chat.say("next")
    [message] = server.bodies[1]["messages"]
    assert [block["text"] for block in message["content"]] == ["[An empty message.]", "next"]


def thinking(signature, then):
    start = {"type": "thinking", "thinking": "", "signature": ""}
    block = ANTHROPIC.block(5, start, {"type": "signature_delta", "signature": signature})
    return Stream(ANTHROPIC.start() + block + then[2:] + ANTHROPIC.end())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["", "A", "AB", "ABC"]),
        ({"max_history": 0}, ["", "", "", "C"]),
        ({"max_history": 2}, ["", "A", "", "C"]),
        ({"instruction": lambda ctx: ctx.user_content.text()}, ["", "", "", "C"]),
    ],
    ids=["unchanged", "no history", "the window slides", "the instruction changes"],
)
async def test_signed_thinking_goes_back_only_behind_its_own_prefix(
    server, tmp_path, options, expected
):
    said = ANTHROPIC.text("ok")
    server.replies += map(thinking, "ABCD", [said, said, ANTHROPIC.calls(CALL), said])
    agent = LlmAgent("bot", ANTHROPIC.model(base_url=server.url), tools=[weather], **options)
    for message in ("one", "two \ud83d", "three"):
        async with open_store(tmp_path / "ambient.db") as store:
            await Chat(agent, store.sessions).say(message)
    assert expected == [
        "".join(block.get("signature", "") for m in body["messages"] for block in m["content"])
        for body in server.bodies
    ]


SIGNED = {"google": {"thought_signature": "c2ln"}}


def reasoned_call(field):
    details = [
        {"type": "reasoning.text", "index": 0, "text": "h"},
        {"type": "reasoning.text", "index": 0, "text": "m", "signature": "sig"},
    ]
    call = {"id": "c1", "function": {"name": "weather"}, "extra_content": SIGNED}
    deltas = [{field: each["text"], "reasoning_details": [each]} for each in details]
    return [*map(OPENAI.chunk, [*deltas, {"tool_calls": [call]}]), *OPENAI.end()]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_and_signatures_go_back_as_they_came(server, field):
    await chat_with(OPENAI, server, reasoned_call(field), ok(OPENAI), tools=[weather]).say()
    said = server.bodies[1]["messages"][2]
    assert said.keys() == {"role", "content", "tool_calls", "reasoning_details", field}
    assert said[field] == "hm" and said["tool_calls"][0]["extra_content"] == SIGNED
    whole = {"type": "reasoning.text", "index": 0, "text": "hm", "signature": "sig"}
    assert said["reasoning_details"] == [whole]


async def test_a_session_with_those_still_reads_in_adk_and_moves_between_providers(server):
    types = pytest.importorskip("google.genai.types")
    chat = chat_with(OPENAI, server, reasoned_call("reasoning"), ok(OPENAI), tools=[weather])
    called, *_ = await chat.say()
    exported = json.dumps(json.loads(wire.dumps(called, "adk-python"))["content"])
    assert types.Content.model_validate_json(exported).parts[1].function_call.name == "weather"
    for other, reply in [
        (ANTHROPIC, thinking("sig", ANTHROPIC.text("ok"))),
        (GEMINI, Stream(ok(GEMINI))),
    ]:
        server.replies.append(reply)
        chat.runner.agent.model = other.model(base_url=server.url)
        await chat.say()
        sent = repr(server.bodies[-1])
        assert "sun in here" in sent and "ignature" not in sent and "trio_ambient" not in sent


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(400, "You have reached your specified API usage limits."),
        Refusal(400, "Your credit balance is too low to access the API."),
        Refusal(429, "cap", fields={"details": {"error_code": "enforced_spend_limit_reached"}}),
        Refusal(400, "API key not valid. Please pass a valid API key."),
        Refusal(400, "Unsupported value: 'temperature' does not support 0 with this model."),
        Refusal(400, "tools.0.input_schema: JSON schema is invalid"),
        Refusal(400, "Something that no table knows."),
    ],
    ids=lambda refusal: refusal.message[:20],
)
async def test_a_refusal_for_another_cause_is_not_retried_and_hides_nothing(api, server, refusal):
    chat = chat_with(api, server, refusal, ok(api))
    with pytest.raises(AmbientError) as caught:
        await chat.say("first")
    await chat.say()
    assert retry_advice(caught.value).permanent and "first" in repr(server.bodies[1])


async def test_a_message_is_left_out_once_it_proves_to_be_the_cause(api, server):
    sent = []

    def respond(body):
        sent.append("poison" in repr(body))
        return Refusal(400, "No.") if sent[-1] else Stream(ok(api))

    server.respond, chat = respond, chat_with(api, server)
    with pytest.raises(AmbientError):
        await chat.say("poison")
    for _ in range(2):
        assert texts(await chat.say()) == ["ok"]
    assert sent == [True, True, False, False]
