"""Retries, headers and options."""

import time
from email.utils import formatdate

import pytest

from trio_ambient import AmbientError
from trio_ambient.agents.metering import runtime_retries
from trio_ambient.errors import retry_advice

from .formats import ANTHROPIC, GEMINI, OPENAI, RESPONSES
from .server import Refusal
from .test_models import api, chat_with, server, weather

__all__ = ["api", "server"]


async def failure(api, server, *replies, **arguments):
    with pytest.raises(AmbientError) as caught:
        await chat_with(api, server, *replies, **arguments).say()
    return caught.value


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(400),
        Refusal(401),
        Refusal(402),
        Refusal(429, fields={"type": "insufficient_quota"}),
    ],
    ids=lambda refusal: refusal.status,
)
async def test_a_permanent_error_is_tried_once_and_says_so(api, server, refusal):
    assert retry_advice(await failure(api, server, refusal)).permanent
    assert len(server.bodies) == 1


async def test_a_long_wait_is_left_to_the_queue_in_each_of_its_forms(api, server):
    date = formatdate(time.time() + 300, usegmt=True)
    info = {"details": [{"@type": "google.rpc.RetryInfo", "retryDelay": "300s"}]}
    for refusal in (
        Refusal(429, headers="Retry-After: 300"),
        Refusal(503, headers=f"Retry-After: {date}"),
        Refusal(429, headers="Retry-After: nan", fields=info),
    ):
        permanent, after = retry_advice(await failure(api, server, refusal))
        assert not permanent and 270 < after <= 300
    assert len(server.bodies) == 3


async def test_a_model_does_not_retry_in_a_run_that_does(api, server):
    await failure(api, server, *[Refusal(503)] * 3)
    assert len(server.bodies) == 3
    runtime_retries.set(True)
    try:
        error = await failure(api, server, Refusal(503))
    finally:
        runtime_retries.set(False)
    assert len(server.bodies) == 4 and not retry_advice(error).permanent


@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected:ResourceWarning")
@pytest.mark.parametrize(
    ("api", "event"),
    [
        (OPENAI, {"error": {"message": "no credit", "code": 402}}),
        (ANTHROPIC, {"type": "error", "error": {"type": "billing_error", "message": "no credit"}}),
    ],
    ids=["openai", "anthropic"],
)
async def test_a_permanent_error_inside_the_stream(api, server, event):
    assert retry_advice(await failure(api, server, [*api.text("half"), event])).permanent


async def test_the_environments_headers_go_to_no_other_server(api, server, monkeypatch):
    lines = "X-Gateway: private\nauthorization: Bearer private\nX-Api-Key: private"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", lines)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", lines)
    monkeypatch.setenv("OPENAI_ORG_ID", "private")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private")
    given = {"api_key": "our-key", "headers": {"X-Ours": "Token our-" + "token"}}
    error = await failure(api, server, Refusal(401, "bad our-token"), **given)
    [sent] = server.headers
    assert "private" not in repr(sent) and "our-key" in repr(sent)
    assert sent["x-ours"] == "Token our-token" and "our-token" not in repr(error)


async def test_gemini_is_given_no_deadline_for_the_whole_reply(server):
    await chat_with(GEMINI, server, GEMINI.end(), timeout=5).say()
    assert "x-server-timeout" not in server.headers[0]


async def test_tools_in_the_options_are_added_to_the_agents_own(api, server):
    theirs = {
        OPENAI: {"type": "function", "function": {"name": "search"}},
        RESPONSES: {"type": "web_search"},
        ANTHROPIC: {"type": "web_search_20250305", "name": "web_search"},
        GEMINI: {"google_search": {}},
    }[api]
    reply = api.text("ok") + api.end()
    chat = chat_with(api, server, reply, reply, tools=[weather], options={"tools": [theirs]})
    for _ in range(2):
        await chat.say()
        tools = server.bodies[-1]["tools"]
        assert len(tools) == 2 and "weather" in repr(tools) and "earch" in repr(tools)


async def test_stream_options_keep_usage_unless_they_are_turned_off(server):
    for given in ({"other": 1}, None):
        await chat_with(OPENAI, server, OPENAI.end(), options={"stream_options": given}).say()
    assert server.bodies[0]["stream_options"] == {"include_usage": True, "other": 1}
    assert "stream_options" not in server.bodies[1]
