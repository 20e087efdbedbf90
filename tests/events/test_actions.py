import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_ambient import Event, EventActions, wire

from .strategies import RESERVED_KEYS, any_text, keys, seeded, states


def replayed(actions, state, dialect="native"):
    """A copy of ``state`` after ``actions`` have crossed the wire and been applied."""
    state = dict(state)
    wire.loads(wire.dumps(Event(actions=actions), dialect), dialect).actions.apply_to(state)
    return state


def test_constants_and_defaults():
    assert EventActions.REMOVED_KEYS == "adk:removed"
    assert EventActions.FORMAT == "adk:format"
    assert EventActions.FORMAT_VERSION == "gemini-adk/state-delta/1"
    assert attrs.astuple(EventActions()) == ({}, False, False, None, {})


def test_transfer_sets_nothing_else():
    assert EventActions.transfer("billing") == EventActions(transfer_to_agent="billing")


def test_removals_ride_inside_a_marked_delta():
    actions = EventActions.state_removed(iter(["a", "adk:format"]))
    assert actions.state_delta == {
        "adk:removed": ["a", "adk:format"],  # names in the list are not escaped
        "adk:format": "gemini-adk/state-delta/1",
    }
    assert actions.removed_keys() == ["a", "adk:format"]


def test_none_is_a_value():
    assert replayed(EventActions.state_change({"a": None}, ["b"]), {"a": 0, "b": 1}) == {"a": None}


def test_a_key_both_set_and_removed_is_removed():
    actions = EventActions.state_change({"a": 1, "b": 2}, ["a", "absent"])
    assert actions.state_changes() == ({"b": 2}, ["a", "absent"])
    assert replayed(actions, {"a": 0}) == {"b": 2}


def test_a_set_replaces_the_whole_value():
    assert replayed(EventActions.state_change({"a": {"y": 2}}), {"a": {"x": 1}}) == {"a": {"y": 2}}


def test_mark_format_returns_a_marked_copy():
    plain = EventActions(escalate=True, state_delta={"adk:removed": ["a", 7, None]})
    marked = plain.mark_format()
    assert (plain.is_format_marked(), plain.removed_keys()) == (False, [])
    assert (marked.is_format_marked(), marked.removed_keys(), marked.escalate) == (
        True,
        ["a"],
        True,
    )


@pytest.mark.parametrize("entry", ["a", {"a": 1}, None, 3])
def test_a_removal_entry_that_is_no_array_removes_nothing(entry):
    actions = EventActions(state_delta={"adk:removed": entry}).mark_format()
    assert replayed(actions, {"a": 1}) == {"a": 1}


@pytest.mark.parametrize("key", RESERVED_KEYS)
def test_reserved_keys_climb_the_ladder(key):
    assert EventActions.encode_key(key) == key + ":literal"
    assert EventActions.decode_key(key + ":literal") == key


@pytest.mark.parametrize("key", ["a", "a:literal", "adk:removedx", "adk:format\n", "x adk:format"])
def test_ordinary_keys_pass_through(key):
    assert EventActions.encode_key(key) == EventActions.decode_key(key) == key


@seeded
@given(keys | any_text)
def test_encoding_is_reversible_and_never_gives_a_reserved_name(key):
    encoded = EventActions.encode_key(key)
    assert encoded not in (EventActions.FORMAT, EventActions.REMOVED_KEYS)
    assert EventActions.decode_key(encoded) == key


@seeded
@given(st.lists(states, min_size=1, max_size=3))
def test_any_history_of_states_survives_delta_wire_and_replay(history):
    state = {}
    for wanted in history:
        state = replayed(EventActions.state_change(wanted, state.keys() - wanted.keys()), state)
        assert state == wanted


@seeded
@given(states, states, st.sampled_from([..., "gemini-adk/state-delta/2", 1, None]))
def test_unmarked_and_newer_deltas_replay_literally(before, delta, marker):
    delta.pop("adk:format", None)
    delta["adk:removed"] = list(before)
    if marker is not ...:
        delta["adk:format"] = marker
    assert replayed(EventActions(state_delta=delta), before) == before | delta


@pytest.mark.parametrize("dialect", ["adk-python", "adk-kotlin", "gemini-rs"])
def test_reserved_keys_survive_every_dialect(dialect):
    state = dict.fromkeys(RESERVED_KEYS, ["a"])  # noqa: RUF024
    state["adk:format"] = EventActions.FORMAT_VERSION
    assert replayed(EventActions.state_change(state), {"a": 1}, dialect) == state | {"a": 1}


@pytest.mark.parametrize("dialect", ["adk-kotlin", "gemini-rs"])
def test_deletions_survive_the_dialects_that_have_them(dialect):
    actions = EventActions.state_change({"c": [None]}, ["a", "adk:removed"])
    assert replayed(actions, {"a": 1, "b": 2, "adk:removed": 3}, dialect) == {"b": 2, "c": [None]}
