import json

import pytest

import trio_ambient as ta
from trio_ambient import AmbientError, Content, Event, EventActions, Part, wire


def written(event):
    return json.loads(wire.dumps(event, "gemini-rs"))


def test_every_field_is_written_and_read():
    event = Event(id="e", author="a", timestamp=1_790_000_000_000, extra={"new": 1})
    tree = {
        "id": "e",
        "invocation_id": "",
        "author": "a",
        "content": None,
        "actions": {
            "escalate": False,
            "skip_summarization": False,
            "transfer_to_agent": None,
            "state_delta": {},
        },
        "timestamp": 1_790_000_000,
        "new": 1,
    }
    assert written(event) == tree
    assert wire.loads(json.dumps(tree), "gemini-rs") == event


def test_the_timestamp_is_whole_seconds():
    timestamp = written(Event(timestamp=1_790_000_000_999))["timestamp"]
    assert (timestamp, type(timestamp)) == (1_790_000_000, int)


@pytest.mark.parametrize(("author", "role"), [("user", "user"), ("triage", "model")])
def test_content_is_one_string_whose_role_follows_the_author(author, role):
    event = Event(author=author, content=Content(role, [Part(text="a"), Part(text="b")]))
    assert written(event)["content"] == "ab"
    again = wire.loads(wire.dumps(event, "gemini-rs"), "gemini-rs")
    assert again.content == Content.from_text("ab", role)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"partial": True}, "partial"),
        ({"output": 0}, "output"),
        ({"usage_metadata": ta.UsageMetadata()}, "usage_metadata"),
        (
            {"content": Content("model", [Part(function_call=ta.FunctionCall("f"))])},
            "content.parts[0].function_call",
        ),
        ({"content": Content("model", [Part(text="a", thought=True)])}, "content.parts[0].thought"),
        ({"content": Content("model", [Part(extra={"x": 1})])}, "content.parts[0].extra.x"),
        ({"content": Content.from_text("\ud83d")}, "content"),
        ({"actions": EventActions(state_delta={"n": 2**64})}, "actions.state_delta.n"),
        ({"timestamp": -1}, "timestamp"),
    ],
)
def test_what_it_cannot_express_is_an_error(fields, field):
    with pytest.raises(AmbientError) as caught:
        written(Event(**fields))
    assert f": {field} " in str(caught.value)


@pytest.mark.parametrize(
    ("data", "complaint"), [(b'{"content": {}}', "content must be a string"), (b"1", "an object")]
)
def test_a_decode_error_names_the_field(data, complaint):
    with pytest.raises(AmbientError, match=complaint):
        wire.loads(data, "gemini-rs")
