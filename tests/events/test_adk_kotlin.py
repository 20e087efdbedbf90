import json

import pytest

import trio_ambient as ta
from trio_ambient import AmbientError, Content, Event, EventActions, Part, wire

from .test_adk_python import SAMPLES

REMOVED = {"__ADK_SENTINEL_REMOVED__": True}


def read(tree):
    return wire.loads(json.dumps(tree), "adk-kotlin")


def written(event, dialect="adk-kotlin"):
    return json.loads(wire.dumps(event, dialect))


def from_python(name):
    return wire.loads(json.dumps(SAMPLES[name]["wire"]), "adk-python")


def test_kotlins_spelling_both_ways():
    tree = {
        "id": "e",
        "author": "a",
        "content": {
            "parts": [
                {"functionCall": {"name": "f", "args": {}}},
                {"functionResponse": {"name": ""}},
                {"thoughtSignature": "+/8="},
            ]
        },
        "actions": {"stateDelta": {"a": [None], "b": REMOVED}, "route": ["x"]},
        "citationMetadata": {"citationSources": [{"uri": "u"}]},
        "cacheMetadata": {"fingerprint": "f", "contentsCount": 0, "createdAt": 1_790_000_000_250},
        "timestamp": 1_790_000_000_123,
    }
    delta = EventActions.state_change({"a": [None]}, ["b"]).state_delta
    event = Event(
        id="e",
        author="a",
        content=Content(
            parts=[
                Part(function_call=ta.FunctionCall("f")),
                Part(function_response=ta.FunctionResponse()),
                Part(thought_signature=b"\xfb\xff"),
            ]
        ),
        actions=EventActions(state_delta=delta, extra={"route": ["x"]}),
        citation_metadata=ta.CitationMetadata(citations=[ta.Citation(uri="u")]),
        cache_metadata=ta.CacheMetadata(
            fingerprint="f", contents_count=0, created_at=1_790_000_000_250
        ),
        timestamp=1_790_000_000_123,
    )
    assert written(event) == tree
    assert read(tree) == event


def test_only_a_one_key_object_is_the_sentinel():
    kept = {"b": "__ADK_SENTINEL_REMOVED__", "c": {**REMOVED, "x": 1}}
    event = read({"actions": {"stateDelta": {"a": {"__ADK_SENTINEL_REMOVED__": 0}, **kept}}})
    assert event.actions.state_changes() == (kept, ["a"])


def test_pythons_unmodelled_fields_lose_their_snake_case_and_nulls():
    event = wire.loads(json.dumps(SAMPLES["built/compaction@snake-full"]["wire"]))
    assert written(event)["actions"] == {
        "compaction": {
            "startTimestamp": 1789999000.125,
            "endTimestamp": 1789999900.5,
            "compactedContent": {"parts": [{"text": "Summary."}], "role": "model"},
        }
    }


def test_kotlins_compaction_bounds_reach_python_as_seconds():
    event = read({"actions": {"compaction": {"startTimestamp": 1_790_000_000_250}}})
    assert written(event, "adk-python")["actions"]["compaction"] == {
        "startTimestamp": 1_790_000_000.25
    }
    assert written(event)["actions"]["compaction"] == {"startTimestamp": 1_790_000_000_250}


def test_agent_state_goes_back_only_to_the_adk_that_wrote_it():
    actions = {"agentState": {"type": "int", "value": 1}}
    kotlins = wire.loads(wire.dumps(read({"actions": actions})))
    assert written(kotlins)["actions"] == actions
    with pytest.raises(AmbientError, match="AgentState"):
        written(kotlins, "adk-python")
    with pytest.raises(AmbientError, match=r"actions\.agentState"):
        written(from_python("run/loop_resumable/09@camel-full"))


@pytest.mark.parametrize("value", [None, REMOVED])
def test_state_that_kotlin_would_misread_is_an_error(value):
    with pytest.raises(AmbientError, match=r"actions\.state_delta\.k "):
        written(Event(actions=EventActions.state_change({"k": value})))
