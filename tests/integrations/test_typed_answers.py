"""How each provider is told of an answer's type."""

import dataclasses

import pytest

from tests.agents.llm.chat import Chat
from tests.agents.llm.test_output_type import GOOD, VERDICT, AsAttrs, Task
from trio_ambient import LlmAgent, Tool

from .formats import ANTHROPIC, GEMINI, OPENAI
from .server import Refusal, Stream
from .test_model_formats import CALL
from .test_models import api, chat_with, server, weather

__all__ = ["api", "server"]


def schema_in(body):
    return (
        body.get("response_format", {}).get("json_schema", {}).get("schema")
        or body.get("text", {}).get("format", {}).get("schema")
        or body.get("output_config", {}).get("format", {}).get("schema")
        or body.get("generationConfig", {}).get("responseJsonSchema")
    )


async def output_of(api, server, *replies, cls=AsAttrs, tools=(), **arguments):
    replies = [api.text(each) if isinstance(each, str) else each for each in replies]
    server.replies += [Stream(each + api.end()) for each in replies]
    model = api.model(base_url=server.url, **arguments)
    return (await Chat(LlmAgent("bot", model, output_type=cls, tools=tools)).say())[-1].output


async def test_the_schema_is_sent_natively_and_a_bad_answer_is_still_corrected(api, server):
    assert await output_of(api, server, '{"label": "bug"}', GOOD) == VERDICT
    assert schema_in(server.bodies[0])["required"] == ["label", "score"]
    assert "score: Field required" in repr(server.bodies[1])


@pytest.mark.parametrize(
    ("api", "arguments", "together"),
    [
        (ANTHROPIC, {}, True),
        (GEMINI, {"name": "gemini-3-pro"}, True),
        (OPENAI, {"schema_with_tools": True}, True),
        (GEMINI, {"name": "gemini-2.5-flash"}, False),
        (OPENAI, {}, False),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
async def test_with_tools_the_schema_waits_where_it_would_block_them(
    api, server, arguments, together
):
    replies = api.calls(CALL), "It is a bug.", GOOD
    assert await output_of(api, server, *replies, tools=[weather], **arguments) == VERDICT
    sent = [("tools" in body, bool(schema_in(body))) for body in server.bodies]
    assert sent == ([(True, True)] * 3 if together else [(True, False)] * 2 + [(False, True)])


@dataclasses.dataclass
class Counts:
    by_label: dict[str, int]


@pytest.mark.parametrize(
    ("cls", "answer", "enforceable"),
    [
        (AsAttrs, GOOD, True),
        (Counts, '{"by_label": {"bug": 1}}', False),
        (Task, '{"due": "2027-01-02"}', False),
    ],
)
async def test_a_schema_is_enforced_only_if_the_provider_can(server, cls, answer, enforceable):
    await output_of(OPENAI, server, answer, cls=cls)
    assert server.bodies[0]["response_format"]["json_schema"]["strict"] == enforceable
    assert schema_in(server.bodies[0])["additionalProperties"] is False
    await output_of(
        ANTHROPIC, server, answer, cls=cls, options={"output_config": {"effort": "low"}}
    )
    assert bool(schema_in(server.bodies[1])) == enforceable
    assert server.bodies[1]["output_config"]["effort"] == "low"


@pytest.mark.parametrize(
    ("api", "options"),
    [
        (OPENAI, {"response_format": {"type": "json_object"}}),
        (ANTHROPIC, {"output_config": {"format": None}}),
    ],
    ids=["openai", "anthropic"],
)
async def test_options_can_turn_the_native_schema_off(api, server, options):
    assert await output_of(api, server, GOOD, options=options) == VERDICT
    assert not schema_in(server.bodies[0]) and "JSON Schema" in repr(server.bodies[0])


def record(count, kind, default):
    return dataclasses.make_dataclass("Wide", [(f"f{n}", kind, default) for n in range(count)])


NINE = record(9, str | None, None)


@pytest.mark.parametrize(
    ("cls", "is_enforced"),
    [
        (record(16, str | None, None), True),
        (record(17, str | None, None), False),
        (record(24, str, ""), True),
        (record(25, str, ""), False),
        (record(2, NINE | None, None), False),
    ],
)
async def test_a_schema_beyond_anthropics_limits_is_still_validated(server, cls, is_enforced):
    assert await output_of(ANTHROPIC, server, '{"f0": 1}', "{}", cls=cls)
    assert bool(schema_in(server.bodies[0])) == is_enforced and len(server.bodies) == 2


async def test_a_schema_that_is_refused_is_sent_only_in_the_instruction(api, server):
    server.replies.append(Refusal(400, "The compiled grammar is too large."))
    assert await output_of(api, server, GOOD) == VERDICT
    assert [bool(schema_in(body)) for body in server.bodies] == [True, False]


@pytest.mark.parametrize(
    "before", ["<think>a {b}</think>\n\n", "a {b}</think>", "[THINK]a[/THINK]"]
)
async def test_thinking_in_the_text_before_an_answer(api, server, before):
    assert await output_of(api, server, before + GOOD) == VERDICT


@pytest.mark.parametrize(
    ("text", "thought", "said"),
    [
        ("\n<think>a < b</think>\n\nYes <think>", "a < b", "Yes <think>"),
        ("<thin air", "", "<thin air"),
        ("<", "", "<"),
    ],
)
async def test_think_tags_in_a_chat_stream_become_a_thought(server, text, thought, said):
    for pieces in ([text], text):
        chat = chat_with(OPENAI, server, OPENAI.text(*pieces) + OPENAI.end())
        [final] = await chat.say()
        assert final.content_text(include_thoughts=True) == thought + said
        assert final.content_text() == "".join(e.content_text() for e in chat.events[:-1]) == said


class Attach(Tool):
    async def call(self, args, ctx):
        return {}


TEXT, URL = ({"properties": {n: {"type": "string"}, "id": {}}, "required": [n, "id"]} for n in "tu")


@pytest.mark.parametrize(
    ("schema", "required"),
    [
        ({"anyOf": [TEXT, URL]}, ["id"]),
        ({"type": "object", "oneOf": [TEXT, {"$ref": "#/$defs/u"}], "$defs": {"u": URL}}, ["id"]),
        ({"allOf": [TEXT, URL, {"$ref": "#"}]}, ["id", "t", "u"]),
    ],
)
async def test_a_tools_schema_has_a_plain_object_at_its_root(api, server, schema, required):
    tool = Attach("attach", "", schema | {"properties": {"tags": {"type": "array"}}})
    await chat_with(api, server, api.text("ok") + api.end(), tools=[tool]).say()
    [sent] = server.bodies[0]["tools"]
    [sent] = sent.get("functionDeclarations") or [sent.get("function", sent)]
    [sent] = [value for value in sent.values() if isinstance(value, dict)]
    assert sent.keys() - {"$defs"} == {"type", "properties", "required", "description"}
    assert sent["properties"].keys() == {"t", "u", "id", "tags"} and sent["required"] == required
    assert sent["properties"]["tags"]["items"] == {} and "Of" in sent["description"]
    assert tool.parameters["properties"] == {"tags": {"type": "array"}}
