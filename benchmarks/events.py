"""Events encoded and decoded per second: a text, a tool call with usage, and a state change."""

import time
from functools import partial

from trio_ambient import Content, Event, EventActions, FunctionCall, Part, UsageMetadata, wire

from .measure import ROUNDS, Ratio, apart, in_turns, scaled
from .servers import keep_google_adk_offline

REPEATS = scaled(15_000)


def _events():
    stamps = {"author": "triage", "invocation_id": "e-6f1c1b0e-52f6-4f5e-9a53-0d4b1f0c7a11"}
    call = FunctionCall("add_label", {"issue": 42, "labels": ["bug", "p1"]}, id="adk-1")
    usage = UsageMetadata(prompt_token_count=812, candidates_token_count=24, total_token_count=836)
    return [
        Event(content=Content.from_text("The disk on db-1 is 93% full. " * 6, "model"), **stamps),
        Event(content=Content("model", [Part(function_call=call)]), usage_metadata=usage, **stamps),
        Event(actions=EventActions(state_delta={"count": 3, "seen": ["a", "b"]}), **stamps),
    ]


def _rate(events, round_trip):
    for event in events:
        assert round_trip(event) == event
    began = time.perf_counter()
    for event in events * REPEATS:
        round_trip(event)
    return {"rate": len(events) * REPEATS / (time.perf_counter() - began)}


def ours():
    return _rate(_events(), lambda event: wire.loads(wire.dumps(event)))


def google_adk():
    keep_google_adk_offline()
    from google.adk.events import Event as AdkEvent

    def round_trip(event):
        return AdkEvent.model_validate_json(event.model_dump_json(by_alias=True, exclude_none=True))

    same = [AdkEvent.model_validate_json(wire.dumps(event, "adk-python")) for event in _events()]
    return _rate(same, round_trip)


def run():
    turns = {"ours": partial(apart, ours), "google-adk": partial(apart, google_adk)}
    got = in_turns(turns, 3 * ROUNDS)
    yield Ratio("event encode plus decode", got["ours"], "google-adk", got["google-adk"], 1.2)
