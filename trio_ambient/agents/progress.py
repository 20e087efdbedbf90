"""How far a piece of work has got, read from the session's events alone.

Nothing else records where it stood, so a restart loses nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ..errors import AmbientError
from ..events import Event, FunctionCall
from ..run.parts import undo_search
from .approval_events import ApprovalHistory, is_approval_event
from .checkpoint import Checkpoint, GatedCall
from .index import SessionIndex, starts_to_await

_UNDONE = "trio_ambient_undone"


class Undone(NamedTuple):
    """A note of the calls that were undone, and the steps that a retry must do again."""

    steps: list[str]
    calls: list[str]
    has_failed: bool = False  # an undo in those calls

    def stored_on(self, event: Event) -> Event:
        return attrs.evolve(event, custom_metadata={_UNDONE: self._asdict()})

    @staticmethod
    def read(event: Event) -> "Undone | None":
        stored = (event.custom_metadata or {}).get(_UNDONE)
        return None if stored is None else Undone(**stored)


@attrs.define
class StepProgress:
    """What one activation of an agent has done."""

    output: Any = None
    escalated: bool = False
    finished: bool = False
    transfer_to: str | None = None
    answer: Event | None = None  # the event with which a model agent completed its turn
    announced: set[str] = attrs.field(factory=set)  # long-running calls with no response yet
    awaited: set[str] = attrs.field(factory=set)  # the calls that a later turn must answer
    calls: list[FunctionCall] = attrs.field(factory=list)  # of the last reply that had any
    all_calls: list[FunctionCall] = attrs.field(factory=list)
    gated: dict[str, GatedCall] = attrs.field(factory=dict)  # of those, also once they have ended
    checkpoint: Checkpoint | None = None
    branch: str | None = None
    # The positions in the session of its first and its last event.
    first_at: int | None = None
    last_at: int = 0

    @property
    def open_calls(self) -> list[FunctionCall]:
        """The calls that an earlier attempt left for this one to run."""
        ids = self.checkpoint.open_calls if self.checkpoint else ()
        return [call for call in self.calls if call.id in ids]

    def start_over(self, undone: Undone) -> None:
        self.output = self.answer = self.first_at = None
        self.finished = self.escalated = False
        if any(call.id in undone.calls for call in self.all_calls):
            self.transfer_to = None

    def read(self, event: Event, path: str, position: int) -> None:
        self.first_at = position if self.first_at is None else self.first_at
        self.last_at, self.branch = position, event.branch
        checkpoint = Checkpoint.read(event)
        if checkpoint or event.finish_reason or event.error_code or event.function_responses():
            self.checkpoint = checkpoint
        if checkpoint:
            self.gated |= checkpoint.gated
        self.escalated |= event.actions.escalate
        self.transfer_to = event.actions.transfer_to_agent or self.transfer_to
        if event.node_info and path in event.node_info.output_for:
            self.output, self.finished = event.output, True
        elif event.output is not None:
            self.output = event.output
        elif event.is_final_response and not is_rejected(event) and (text := event.content_text()):
            self.output = text
        if event.turn_complete:
            self.answer = event
        if calls := event.function_calls():
            self.calls = calls
            self.all_calls += calls
            self.announced |= event.long_running_tool_ids
        self.announced -= {response.id for response in event.function_responses()}
        self.awaited |= starts_to_await(event)


class Progress:
    """The steps of the work that a turn belongs to. It reads each event of that work once."""

    def __init__(self, index: SessionIndex, events: list[Event], invocation_id: str) -> None:
        self.index = index
        self._events = events  # the session's own list, which grows during the turn
        self._read = 0
        self._steps: defaultdict[str, StepProgress] = defaultdict(StepProgress)
        self._paused: set[str] = set()  # the few steps that can be waiting
        self._activations: Counter[str] = Counter()
        self._new_call_ids: set[str] = set()  # those of this turn, which may not be stored yet
        self.index.catch_up(self._events)
        if fault := self.index.bad_answers.get(invocation_id):
            raise AmbientError("agent.call_not_awaited", fault)
        self.work = self.index.work_of(invocation_id)

    def positions(self) -> Sequence[int]:
        """Where this piece of work's events are in the session."""
        self.index.catch_up(self._events)
        return self.index.positions(self.work)

    def approvals(self) -> ApprovalHistory:
        self.index.catch_up(self._events)
        return self.index.approvals

    def take_call_id(self, call_id: str) -> bool:
        """False if a call in the session already has this id."""
        is_free = call_id not in self.index.call_ids and call_id not in self._new_call_ids
        self._new_call_ids.add(call_id)
        return is_free

    def next_path(self, parent: str, name: str) -> str:
        """Every attempt counts activations alike, so a step keeps its path."""
        stem = f"{parent}/{name}"
        self._activations[stem] += 1
        return f"{stem}@{self._activations[stem]}"

    def step(self, path: str) -> StepProgress:
        self._catch_up()
        return self._steps[path]

    def steps(self) -> Mapping[str, StepProgress]:
        self._catch_up()
        return self._steps

    def is_waiting(self, path: str) -> bool:
        """Whether the step itself awaits an answer that has not come."""
        return not self.step(path).awaited <= self.index.answers.keys()

    def is_waiting_below(self, path: str) -> bool:
        self._catch_up()
        return any(self.is_waiting(each) for each in self._paused if each.startswith(f"{path}/"))

    def _catch_up(self) -> None:
        positions = self.positions()
        for position in positions[self._read :]:
            event = self._events[position]
            if undone := Undone.read(event):
                # A replay for undos must get past these steps, to those that come after.
                for path in undone.steps if undo_search() is None else ():
                    self._steps[path].start_over(undone)
            elif event.author != "user" and not is_approval_event(event):
                path = (event.node_info and event.node_info.path) or f"{event.author}@1"
                self._steps[path].read(event, path, position)
                if event.long_running_tool_ids:
                    self._paused.add(path)
        self._read = len(positions)


def in_line(one: str | None, other: str | None) -> bool:
    """A branch sees those above and below it, and none beside it."""
    if not one or not other:
        return True
    return all(a == b for a, b in zip(one.split("."), other.split("."), strict=False))


def is_rejected(event: Event) -> bool:
    """Whether it is a model's reply that was not whole, or not a valid answer."""
    return bool(event.finish_reason and event.error_code)
