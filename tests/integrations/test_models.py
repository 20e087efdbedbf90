"""What holds for every provider, through its real SDK."""

import gc
import json
import traceback
from contextlib import suppress

import pytest
import trio

from tests.agents.llm.chat import Chat, texts
from trio_ambient import AmbientError, LlmAgent
from trio_ambient.testing import sweep_cancellation

from .formats import ANTHROPIC, APIS, OPENAI, RESPONSES
from .server import Refusal, Stream, open_server


@pytest.fixture(params=APIS, ids=lambda api: api.name)
def api(request):
    return request.param


@pytest.fixture
async def server():
    async with open_server() as server:
        yield server
    gc.collect(1)  # a generator or a socket that was left to the collector warns, and so fails


def chat_with(api, server, *replies, tools=(), **arguments):
    server.replies += [Stream(reply) if isinstance(reply, list) else reply for reply in replies]
    model = api.model(base_url=server.url, **arguments)
    return Chat(LlmAgent("bot", model, instruction="Be brief.", tools=tools))


async def weather(city: str = "here"):
    """Look up the weather."""
    return f"sun in {city}"


async def test_streaming(api, server):
    chat = chat_with(api, server, api.text("Buenos ", "días") + api.end())
    [final] = await chat.say()
    assert texts(chat.events) == ["Buenos ", "días", "Buenos días"]
    assert (len(final.content.parts), final.finish_reason) == (1, "STOP")
    usage = final.usage_metadata
    assert (usage.prompt_token_count, usage.candidates_token_count) == (11, 5)
    assert (usage.total_token_count, final.model_version) == (16, "model-v2")
    with trio.fail_after(5):
        await server.client_left.wait()


async def test_split_tool_arguments(api, server):
    calls = api.calls(
        ("c1", "weather", ['{"ci', 'ty": "São', ' Paulo"}']),
        ("c2", "weather", ['{"city"', ': "Oslo"}']),
        ("c3", "weather", []),
    )
    chat = chat_with(api, server, calls + api.end(), api.text("ok") + api.end(), tools=[weather])
    _, results, final = await chat.say()
    assert [(r.id, r.response["result"]) for r in results.function_responses()] == [
        ("c1", "sun in São Paulo"),
        ("c2", "sun in Oslo"),
        ("c3", "sun in here"),
    ]
    assert final.content_text() == "ok" and "sun in Oslo" in json.dumps(server.bodies[1])


@pytest.mark.parametrize("api", [OPENAI, RESPONSES, ANTHROPIC], ids=lambda api: api.name)
@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', "[1]", '{"city": NaN}', "[" * 100_000], ids=len
)
async def test_malformed_arguments_go_back_to_the_model(api, server, arguments):
    calls = api.calls(("c1", "weather", [arguments])) + api.end("MAX_TOKENS")
    chat = chat_with(api, server, calls, api.text("sorry") + api.end(), tools=[weather])
    [result] = (await chat.say())[1].function_responses()
    assert result.response == {"error": "the arguments are not a JSON object"}


async def test_429_is_retried_and_then_an_error(api, server):
    reply = api.text("ok") + api.end()
    chat = chat_with(api, server, Refusal(429), reply, max_retries=1)
    assert texts(await chat.say()) == ["ok"]
    with pytest.raises(AmbientError, match=r"slow down.*\[model.rate_limited"):
        await chat_with(api, server, Refusal(429, "slow down"), max_retries=0).say()
    assert len(server.bodies) == 3


async def test_a_refused_key_is_not_retried_and_not_shown(api, server):
    chat = chat_with(api, server, Refusal(401, "bad key sk-123"), api_key="sk-" + "123\n")
    with pytest.raises(AmbientError, match=r"bad key <key>.*\[model.request_refused") as caught:
        await chat.say()
    assert any(value.endswith("sk-123") for value in server.headers[0].values())
    shown = traceback.format_exception(caught.value), chat.runner.agent.model
    assert "sk-123" not in repr(shown)


async def test_the_providers_key_goes_to_no_other_server(api, server, monkeypatch):
    monkeypatch.setenv(api.key_variable, "sk-private")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "sk-private")
    monkeypatch.setenv("GOOGLE_API_KEY", "sk-private")
    await chat_with(api, server, api.text("ok") + api.end()).say()
    assert "sk-private" not in repr(server.headers)


async def test_the_key_and_address_can_come_from_the_environment(api, server, monkeypatch):
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.setenv(name, server.url)
    with pytest.raises(ValueError, match=api.key_variable):
        api.model()
    monkeypatch.setenv(api.key_variable, "sk-env")
    server.replies.append(Stream(api.text("ok") + api.end()))
    await Chat(LlmAgent("bot", api.model())).say()
    assert any(value.endswith("sk-env") for value in server.headers[0].values())


async def test_an_empty_reply(api, server):
    chat = chat_with(api, server, api.text() + api.end(), api.text() + api.end("SAFETY"))
    [final] = await chat.say()
    assert final.is_final_response and final.content is None
    with pytest.raises(AmbientError, match=r"SAFETY \[model.no_reply"):
        await chat.say()


@pytest.mark.parametrize(
    ("then", "code"),
    [("end", "model.stream_cut"), ("reset", "model.unavailable"), ("stall", "model.unavailable")],
)
async def test_a_stream_cut_off_is_an_error_and_nothing_is_stored(api, server, then, code):
    timeout = 0.3 if then == "stall" else 10
    chat = chat_with(api, server, Stream(api.text("half "), then), timeout=timeout, max_retries=0)
    with pytest.raises(AmbientError) as caught:
        await chat.say()
    assert caught.value.code == code
    assert texts((await chat.session()).events) == ["hello"]


# Here the SDKs drop generators of their own. The connection is closed all the same.
@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected:ResourceWarning")
async def test_an_error_inside_the_stream(api, server):
    chat = chat_with(api, server, Stream(api.text("half ") + api.error(), "stall"))
    with pytest.raises(AmbientError, match=r"overloaded.*\[model.unavailable"):
        await chat.say()
    with trio.fail_after(5):
        await server.client_left.wait()
    gc.collect()


@pytest.mark.parametrize("how", ["while reading", "while emitting", "emit fails"])
async def test_leaving_mid_stream_closes_the_connection(api, server, how):
    chat = chat_with(api, server, Stream(api.text("one ", "two "), "stall"))

    async def emit(event):
        await server.stalled.wait()
        if how == "emit fails":
            raise BrokenPipeError
        if how == "while emitting":
            scope.cancel()
            await trio.sleep_forever()
        if event.content_text() == "two ":
            scope.relative_deadline = 0.02

    with trio.CancelScope() as scope, suppress(BrokenPipeError):
        await chat.runner.invoke("user", "session", "hello", emit=emit)
    assert scope.cancelled_caught == (how != "emit fails")
    with trio.fail_after(5):
        await server.client_left.wait()
    assert texts((await chat.session()).events) == ["hello"]


async def test_a_lone_surrogate_does_not_poison_the_session(api, server):
    await chat_with(api, server, api.text("ok") + api.end()).say("cut \ud83d emoji")
    assert "cut ? emoji" in json.dumps(server.bodies[0])


def test_no_socket_or_task_outlives_a_cancelled_request(api, record_property):
    api.model(base_url="http://127.0.0.1")  # skips here if the SDK is missing

    async def scenario(cancellable):
        async with open_server() as server:
            chat = chat_with(api, server, api.text("one ", "two") + api.end())
            with cancellable:
                await chat.say()
        assert texts(chat.events) == ["one ", "two", "one two"][: len(chat.events)]

    report = sweep_cancellation(scenario, seeds=[0], max_points=12)
    record_property("points", report.points)
    assert report.points > 5
