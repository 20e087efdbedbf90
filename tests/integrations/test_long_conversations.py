"""A session outgrows a server's window, through each real SDK."""

import json
import os
import re

import pytest

from tests.agents.llm.chat import Chat, texts
from trio_ambient import AmbientError, LlmAgent

from .formats import ANTHROPIC, GEMINI, OPENAI, RESPONSES
from .server import Refusal, Stream
from .test_models import api, chat_with, server, weather

__all__ = ["api", "server"]

TURNS = int(os.environ.get("CONVERSATION_TURNS", 80))
WINDOW = 1000  # tokens, of four characters each


def too_long(api, size):
    if api is RESPONSES:  # it says so in the stream, and gives no numbers
        error = {"code": "context_length_exceeded", "message": "Your input is too long."}
        failed = {"type": "response.failed", "response": {"status": "failed", "error": error}}
        return Stream([{"type": "response.created"}, failed])
    return Refusal(
        400,
        {
            OPENAI: f"This model's maximum context length is {WINDOW} tokens. However, your "
            f"messages resulted in {size} tokens.",
            ANTHROPIC: f"prompt is too long: {size} tokens > {WINDOW} maximum",
            GEMINI: f"The input token count ({size}) exceeds the maximum number of tokens "
            f"allowed ({WINDOW}).",
        }[api],
    )


@pytest.mark.parametrize("summarize", [False, True], ids=["plain", "summarized"])
async def test_every_turn_completes(api, server, summarize):
    refused, summarized, answered = [], [], []

    def respond(body):
        text = json.dumps(body)
        if len(text) // 4 > WINDOW:
            refused.append(turn)
            return too_long(api, len(text) // 4)
        if "The summary so far" in text:
            summarized.append(turn)
            return Stream(api.text("Known: ", *set(re.findall(r"FACT\d", text))) + api.end())
        answered.append(text)
        if turn % 10 == 5 and f"sun in {turn}." not in text:
            return Stream(
                api.calls((f"c{turn}", "weather", [f'{{"city": "{turn}."}}'])) + api.end()
            )
        return Stream(api.text("ok") + api.end())

    server.respond, model = respond, api.model(base_url=server.url)
    chat = Chat(LlmAgent("bot", model, tools=[weather], summarize=model if summarize else None))
    for turn in range(TURNS):
        assert texts(await chat.say("FACT1" if turn == 0 else "words " * 30)) == ["ok"]
    assert ("FACT1" in answered[-1]) == summarize
    assert 1 <= len(refused) <= 4 and len(summarized) < TURNS / 3


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(400, "Input tokens exceed the configured limit of 272000 tokens."),
        Refusal(
            400,
            "This endpoint's maximum context length is 4096 tokens. "
            "However, you requested about 5000 tokens",
        ),
        Refusal(
            400,
            "'max_tokens' is too large: 2000. This model's maximum context length is "
            "4096 tokens and your request has 2104 input tokens",
        ),
        Refusal(
            400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."
        ),
        Refusal(400, "request (2100 tokens) exceeds the available context size (2048 tokens)"),
        Refusal(500, "Context size has been exceeded."),
        Refusal(400, "prompt too long; exceeded max context length by 52 tokens"),
        Refusal(400, "Provider returned error", fields={"metadata": {"raw": "prompt is too long"}}),
        Refusal(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000"),
        Refusal(413),
    ],
    ids=[
        "openai",
        "openrouter",
        "vllm",
        "vllm prompt",
        "llama.cpp",
        "llama.cpp 500",
        "ollama",
        "gateway",
        "per minute",
        "bytes",
    ],
)
async def test_each_server_s_way_of_saying_too_long(server, refusal):
    ok = OPENAI.text("ok") + OPENAI.end()
    chat = chat_with(OPENAI, server, ok, refusal, ok)
    await chat.say("old " * 1000)
    assert texts(await chat.say("new")) == ["ok"]
    assert len(repr(server.bodies[2])) < len(repr(server.bodies[1])) / 2


def cut_off_at(total):
    usage = {"prompt_tokens": total - 9, "completion_tokens": 9, "total_tokens": total}
    return [*OPENAI.text("half"), OPENAI.chunk({}, "length") | {"usage": usage}]


@pytest.mark.parametrize(
    ("api", "cut_off"),
    [
        (OPENAI, cut_off_at(2048)),
        (ANTHROPIC, ANTHROPIC.text("half") + ANTHROPIC.end("model_context_window_exceeded")),
    ],
    ids=["llama.cpp", "anthropic"],
)
async def test_a_reply_that_runs_out_of_window_is_asked_for_again_with_less(api, server, cut_off):
    ok = api.text("ok") + api.end()
    chat = chat_with(api, server, ok, cut_off, ok)
    await chat.say("old " * 1000)
    assert texts(await chat.say("new")) == ["ok"]
    assert [(e.content_text(), e.interrupted) for e in chat.events[:2]] == [
        ("half", False),
        ("", True),
    ]


async def test_a_reply_that_meets_its_own_limit_costs_no_history(server):
    chat = chat_with(OPENAI, server, OPENAI.text("ok") + OPENAI.end(), cut_off_at(1900))
    await chat.say("old " * 1000)
    with pytest.raises(AmbientError, match=r"\[model.incomplete_reply"):
        await chat.say("new")
