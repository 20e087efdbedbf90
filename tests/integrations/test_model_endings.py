"""Only a whole reply runs a tool or is an answer."""

import typing

import pytest

from tests.agents.llm.chat import texts
from trio_ambient import AmbientError
from trio_ambient.agents.llm.model import is_listed
from trio_ambient.errors import retry_advice

from .formats import ANTHROPIC, GEMINI, OPENAI
from .test_models import api, chat_with, server

__all__ = ["api", "server"]

PURGE = ("c1", "purge", [])


class Purge:
    __name__ = "purge"
    runs = 0

    async def __call__(self, folder: str = "ALL"):
        self.runs += 1


def test_the_table_has_every_reason_that_an_sdk_knows():
    choice = pytest.importorskip("openai.types.chat.chat_completion_chunk").Choice
    literal, _ = typing.get_args(choice.model_fields["finish_reason"].annotation)
    reasons = [
        *typing.get_args(literal),
        *typing.get_args(pytest.importorskip("anthropic.types").StopReason),
        *(each.value for each in pytest.importorskip("google.genai.types").FinishReason),
    ]
    assert len(reasons) > 30 and [each for each in reasons if not is_listed(each)] == []


@pytest.mark.parametrize(
    ("api", "reason", "permanent"),
    [
        (OPENAI, "content_filter", True),
        (OPENAI, "abort", False),
        (OPENAI, "error", False),
        (OPENAI, "never_heard_of", False),
        (ANTHROPIC, "refusal", True),
        (ANTHROPIC, "schema_enforcement_failed", False),
        (ANTHROPIC, "never_heard_of", False),
        (GEMINI, "PROHIBITED_CONTENT", True),
        (GEMINI, "MALFORMED_FUNCTION_CALL", False),
        (GEMINI, "FINISH_REASON_UNSPECIFIED", False),
    ],
    ids=lambda value: getattr(value, "name", value),
)
async def test_a_reply_that_is_not_whole_fails_and_is_not_shown_again(
    api, server, reason, permanent
):
    replies = api.calls(PURGE) + api.end(reason), api.text("The total is 1") + api.end(reason)
    chat = chat_with(api, server, *replies, api.text("ok") + api.end(), tools=[purge := Purge()])
    for _ in replies:
        with pytest.raises(AmbientError, match=r"\[model.incomplete_reply") as caught:
            await chat.say(turn="t")
        assert retry_advice(caught.value).permanent == permanent
        assert chat.events[-1].error_code and not chat.events[-1].turn_complete
    assert texts(await chat.say(turn="t")) == ["ok"]
    assert purge.runs == 0 and server.bodies[2] == server.bodies[0]


async def test_text_that_was_cut_off_is_no_answer(api, server):
    with pytest.raises(AmbientError, match=r"cut off: MAX_TOKENS \[model.incomplete_reply"):
        await chat_with(api, server, api.text("The total is 1") + api.end("MAX_TOKENS")).say()


async def test_calls_that_were_cut_off_are_not_run_and_the_model_is_told_twice(api, server):
    replies = [api.calls(PURGE) + api.end("MAX_TOKENS")] * 3
    with pytest.raises(AmbientError, match=r"\[model.incomplete_reply"):
        await chat_with(api, server, *replies, tools=[purge := Purge()]).say()
    assert purge.runs == 0 and repr(server.bodies[2]).count("reached its token limit") == 2


def with_native(reason):
    chunk = OPENAI.chunk({}, "stop")
    chunk["choices"][0]["native_finish_reason"] = reason
    return chunk


@pytest.mark.parametrize(
    "reply",
    [
        [OPENAI.chunk({"refusal": "I can't."}), *OPENAI.end()],
        [*OPENAI.text("half"), OPENAI.chunk({}, "length"), *OPENAI.end()],
        [*OPENAI.text("I will purge."), with_native("MALFORMED_FUNCTION_CALL")],
        OPENAI.end("tool_calls"),
    ],
    ids=["refusal", "length then stop", "native reason", "calls that never came"],
)
async def test_a_failure_that_is_reported_as_a_normal_end(server, reply):
    with pytest.raises(AmbientError, match=r"\[model.(incomplete|no)_reply"):
        await chat_with(OPENAI, server, reply).say()


async def test_a_call_at_the_token_limit_is_not_run_whatever_the_server_says(server):
    replies = OPENAI.calls(PURGE) + OPENAI.end("tool_calls"), OPENAI.text("ok") + OPENAI.end()
    purge = Purge()
    await chat_with(OPENAI, server, *replies, tools=[purge], options={"max_tokens": 5}).say()
    assert purge.runs == 0
    await chat_with(OPENAI, server, *replies, tools=[purge], options={"max_tokens": 6}).say()
    assert purge.runs == 1


async def test_other_spellings_of_a_normal_end(server):
    replies = [*OPENAI.text("a"), *OPENAI.end("eos")], [*OPENAI.text("b"), with_native("completed")]
    chat = chat_with(OPENAI, server, *replies)
    assert texts(await chat.say()) + texts(await chat.say()) == ["a", "b"]


SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
PAUSED = [
    *ANTHROPIC.text("Let me search."),
    *ANTHROPIC.block(1, SEARCH, {"type": "input_json_delta", "partial_json": '{"query": "q"}'}),
    *ANTHROPIC.end("pause_turn"),
]


async def test_a_paused_turn_is_sent_back_as_it_is_and_goes_on(server):
    result = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    rest = ANTHROPIC.text("Found.") + ANTHROPIC.block(1, result) + ANTHROPIC.end()
    chat = chat_with(ANTHROPIC, server, PAUSED, rest, ANTHROPIC.text("ok") + ANTHROPIC.end())
    paused, final = await chat.say()
    assert (paused.turn_complete, final.turn_complete) == (False, True)
    so_far = [{"type": "text", "text": "Let me search."}, SEARCH | {"input": {"query": "q"}}]
    assert server.bodies[1]["messages"][-1] == {"role": "assistant", "content": so_far}
    await chat.say()
    found = {"type": "text", "text": "Found."}
    assert server.bodies[2]["messages"][1]["content"] == [*so_far, found, result]


async def test_a_paused_turn_that_failed_leaves_no_open_call_for_the_next(server):
    chat = chat_with(ANTHROPIC, server, PAUSED, [], ANTHROPIC.text("ok") + ANTHROPIC.end())
    with pytest.raises(AmbientError, match="stream_cut"):
        await chat.say()
    await chat.say()
    assert "server_tool_use" not in repr(server.bodies[2])
