"""``adk-python-events.jsonl`` holds events that google-adk 2.17.1 wrote, with its own answers."""

import json
import warnings
from pathlib import Path

import pytest
from hypothesis import given

import trio_ambient as ta
from trio_ambient import AmbientError, Content, Event, EventActions, Part, wire

from .strategies import events, seeded, whole_text

LINES = Path(__file__).with_name("adk-python-events.jsonl").read_text("utf-8").splitlines()
SAMPLES = {sample["name"]: sample for sample in map(json.loads, LINES)}
# ADK Python calls these final because they have an error code. We follow ADK Kotlin.
FINAL_TO_ADK_ONLY = ("built/error_with_response@", "built/error_with_trailing_code_result@")


def read(tree):
    return wire.loads(json.dumps(tree), "adk-python")


@pytest.fixture(scope="module")
def adk_event():
    with warnings.catch_warnings(action="ignore"):  # its imports warn about each other
        return pytest.importorskip("google.adk.events").Event


@pytest.mark.parametrize("name", SAMPLES)
def test_we_give_adks_answers(name):
    sample = SAMPLES[name]
    event = read(sample["wire"])
    assert [call.name or None for call in event.function_calls()] == sample["function_calls"]
    assert [each.name for each in event.function_responses()] == sample["function_responses"]
    assert event.content_text() == sample["text"]
    differs = name.startswith(FINAL_TO_ADK_ONLY)
    assert event.is_final_response == (sample["is_final_response"] != differs)
    assert wire.loads(wire.dumps(event)) == event


@pytest.mark.parametrize("name", SAMPLES)
def test_written_back_it_is_the_same_event_to_adk(name, adk_event):
    tree = SAMPLES[name]["wire"]
    theirs = adk_event.model_validate_json(json.dumps(tree))
    ours = adk_event.model_validate_json(wire.dumps(read(tree), "adk-python"))
    assert ours.timestamp == pytest.approx(theirs.timestamp, abs=0.000501, rel=0)
    assert ours.model_dump(exclude={"timestamp"}) == theirs.model_dump(exclude={"timestamp"})


def test_adks_four_spellings_of_an_event_are_one_event():
    first = {}
    for name, sample in SAMPLES.items():
        event = read(sample["wire"])
        assert first.setdefault(name.partition("@")[0], event) == event, name
    assert len(first) < len(SAMPLES)


@seeded
@given(event=events(whole_text, with_extra=False))
def test_any_event_survives_a_trip_through_adk(event, adk_event):
    theirs = adk_event.model_validate_json(wire.dumps(event, "adk-python"))
    assert wire.loads(theirs.model_dump_json(), "adk-python") == event


def test_an_empty_event_is_written_as_adk_writes_it():
    tree = SAMPLES["built/empty@camel-compact"]["wire"]
    event = Event(id=tree["id"], timestamp=1_790_000_000_000)
    assert json.loads(wire.dumps(event, "adk-python")) == tree
    assert read(tree) == event


def test_bytes_are_url_safe():
    event = Event(content=Content("model", [Part(thought_signature=b"\xfb\xff")]))
    assert b'"-_8="' in wire.dumps(event, "adk-python")


def test_a_marked_delta_is_written_as_plain_state():
    event = Event(actions=EventActions.state_change({"a": None, "adk:removed": 1}))
    delta = json.loads(wire.dumps(event, "adk-python"))["actions"]["stateDelta"]
    assert delta == {"a": None, "adk:removed": 1}


def test_unknown_fields_survive_where_adk_ignores_them():
    event = read({"new_field": [1], "nodeInfo": {"path": "a", "other": 2}})
    tree = json.loads(wire.dumps(event, "adk-python"))
    assert (tree["new_field"], tree["nodeInfo"]) == ([1], {"path": "a", "other": 2})


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"actions": EventActions.state_removed(["k"])}, "actions.state_delta.k"),
        ({"actions": EventActions(extra={"new": None})}, "actions.extra.new"),
        ({"content": Content("user", [Part(extra={"new": 1})])}, "content.parts[0].extra.new"),
        ({"extra": {"message": "hi"}}, "extra.message"),
        ({"content": Content.from_text("\ud83d")}, "content.parts[0].text"),
        (
            {"cache_metadata": ta.CacheMetadata(fingerprint="f", contents_count=1, cache_name="c")},
            "cache_metadata",
        ),
    ],
)
def test_what_adk_cannot_express_is_an_error(fields, field):
    with pytest.raises(AmbientError) as caught:
        wire.dumps(Event(**fields), "adk-python")
    assert f": {field} " in str(caught.value)
