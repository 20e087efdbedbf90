import copy
import pickle
import time
import uuid

import attrs
import pytest

from trio_ambient import (
    CodeExecutionResult,
    Content,
    Event,
    EventActions,
    FunctionCall,
    FunctionResponse,
    NodeInfo,
    Part,
)

TEXT = Part(text="a")
CALL = Part(function_call=FunctionCall("f", {"x": 1}, "c1"))
RESPONSE = Part(function_response=FunctionResponse("f", {"y": 2}, "c1"))
RESULT = Part(code_execution_result=CodeExecutionResult("OUTCOME_OK", "42"))


def saying(*parts, **fields):
    return Event(content=Content("model", parts), **fields)


def test_the_23_fields_and_their_defaults():
    fields = attrs.asdict(Event(id="e", timestamp=5), recurse=False)
    assert fields.pop("extra") == {}
    assert fields == {
        "id": "e",
        "invocation_id": None,
        "author": "",
        "content": None,
        "actions": EventActions(),
        "long_running_tool_ids": set(),
        "partial": False,
        "turn_complete": False,
        "error_code": None,
        "error_message": None,
        "finish_reason": None,
        "usage_metadata": None,
        "avg_log_probs": None,
        "interrupted": False,
        "branch": None,
        "grounding_metadata": None,
        "model_version": None,
        "citation_metadata": None,
        "cache_metadata": None,
        "custom_metadata": None,
        "output": None,
        "node_info": None,
        "timestamp": 5,
    }


def test_ids_are_distinct_version_4_uuids():
    ids = {Event().id for _ in range(200)}
    assert len(ids) == 200
    assert all(str(uuid.UUID(id, version=4)) == id for id in ids)


def test_the_timestamp_is_now_in_integer_milliseconds():
    before = time.time_ns() // 10**6
    timestamp = Event().timestamp
    assert type(timestamp) is int
    assert before <= timestamp <= time.time_ns() // 10**6


def test_events_are_frozen_and_copied_with_evolve():
    event = saying(TEXT, author="a", branch="root.left")
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        event.author = "b"
    other = attrs.evolve(event, author="b")
    assert (other.id, other.branch, other.author, event.author) == (event.id, "root.left", "b", "a")
    assert event == copy.deepcopy(event) == pickle.loads(pickle.dumps(event)) != other


def test_defaults_are_not_shared_between_events():
    Event().actions.state_delta["k"] = 1
    assert Event().actions.state_delta == {}


def test_the_repr_shows_only_what_is_set():
    assert repr(saying(TEXT, id="e", timestamp=5)) == (
        "Event(id='e', content=Content(role='model', parts=(Part(text='a'),)), timestamp=5)"
    )


@pytest.mark.parametrize(
    ("event", "final"),
    [
        (Event(), True),
        (saying(TEXT), True),
        (saying(TEXT, partial=True), False),
        (saying(TEXT, CALL), False),
        (saying(RESPONSE), False),
        (saying(TEXT, RESULT), False),
        (saying(RESULT, TEXT), True),
        (saying(RESPONSE, error_code="FAILED"), False),
        (saying(RESPONSE, actions=EventActions(skip_summarization=True)), True),
        (saying(CALL, long_running_tool_ids={"c1"}), True),
        (saying(CALL, long_running_tool_ids={"c1"}, partial=True), True),
    ],
)
def test_is_final_response(event, final):
    assert event.is_final_response is final


def test_content_text():
    event = saying(Part(text="hm", thought=True), TEXT, CALL, Part(text="b"))
    assert event.content_text() == "ab"
    assert event.content_text(" ") == "a b"
    assert event.content_text("|", include_thoughts=True) == "hm|a|b"
    assert Event().content_text() == ""


def test_calls_and_responses_in_order():
    second = FunctionCall("g")
    event = saying(CALL, RESPONSE, TEXT, Part(function_call=second))
    assert event.function_calls() == [FunctionCall("f", {"x": 1}, "c1"), second]
    assert event.function_responses() == [FunctionResponse("f", {"y": 2}, "c1")]
    assert Event().function_calls() == Event().function_responses() == []


def test_only_the_last_part_is_a_trailing_result():
    assert saying(TEXT, RESULT).has_trailing_code_execution_result()
    for event in saying(RESULT, TEXT), saying(), Event():
        assert not event.has_trailing_code_execution_result()


def test_only_missing_call_ids_are_filled():
    bare = Part(function_call=FunctionCall("g"), thought_signature=b"s")
    event = saying(CALL, bare, TEXT, Part(function_call=FunctionCall("h", id="")))
    filled = event.populate_client_function_call_id()
    kept, first, second = (call.id for call in filled.function_calls())
    assert kept == "c1" and first != second
    assert all(f"adk-{uuid.UUID(id[4:])}" == id for id in (first, second))
    assert (filled.id, filled.content.parts[1].thought_signature) == (event.id, b"s")
    assert event.function_calls()[1].id is None
    assert filled.populate_client_function_call_id() == filled


def test_an_empty_node_info_is_none():
    assert Event(node_info=NodeInfo()).node_info is None
    assert Event(node_info=NodeInfo(message_as_output=True)).node_info is not None


def test_lists_and_tuples_of_parts_are_the_same_content():
    assert Content.from_text("a") == Content("user", [TEXT]) == Content("user", (TEXT,))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Content("user", "hello"),
        lambda: Event(long_running_tool_ids="c1"),
        lambda: EventActions.state_removed("key"),
    ],
)
def test_a_string_is_not_taken_for_a_collection(mistake):
    with pytest.raises(TypeError):
        mistake()
