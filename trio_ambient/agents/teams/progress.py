"""How far a piece of work has got, read from the session's events alone.

A piece of work starts with a user's message. It goes on in each retry of that turn, and in each
later turn that answers one of its long-running calls. Nothing else records where it stood, so a
restart loses nothing.
"""

from collections import Counter, defaultdict
from typing import Any

import attrs

from ...errors import AmbientError
from ...events import Event, FunctionResponse
from ..context import Context


@attrs.define
class Step:
    """What one activation of an agent has done."""

    output: Any = None
    escalated: bool = False
    finished: bool = False
    transfer_to: str | None = None
    answer: Event | None = None  # the event with which a model agent completed its turn
    announced: set[str] = attrs.field(factory=set)  # long-running calls with no response yet
    awaited: set[str] = attrs.field(factory=set)  # the calls that a later turn must answer

    def read(self, event: Event, path: str) -> None:
        self.escalated |= event.actions.escalate
        self.transfer_to = event.actions.transfer_to_agent or self.transfer_to
        if event.node_info and path in event.node_info.output_for:
            self.output, self.finished = event.output, True
        elif event.output is not None:
            self.output = event.output
        elif event.is_final_response and (text := event.content_text()):
            self.output = text
        if event.turn_complete:
            self.answer = event
        if event.function_calls():
            self.announced |= event.long_running_tool_ids
        self.announced -= {response.id for response in event.function_responses()}
        self.awaited |= _starts_to_await(event)


class Progress:
    """The steps of the work that a turn belongs to. It reads each event of the session once."""

    @staticmethod
    def of(ctx: Context) -> "Progress":
        turn = ctx._turn
        turn.progress = turn.progress or Progress(ctx)
        return turn.progress

    def __init__(self, ctx: Context) -> None:
        self.answers: dict[str | None, FunctionResponse] = {}  # what later turns have brought
        self.call_ids: set[str | None] = set()
        self._events = ctx.session.events
        self._read = 0
        self._steps: defaultdict[str, Step] = defaultdict(Step)
        self._paused: set[str] = set()  # the few steps that can be waiting
        self._activations: Counter[str] = Counter()
        self._continues: dict[str | None, str | None] = {}  # a turn, to the turn its work began in
        self._trace_answers(ctx.invocation_id)
        self._work = self._continues.get(ctx.invocation_id, ctx.invocation_id)

    def includes(self, event: Event) -> bool:
        """Whether the event belongs to this piece of work."""
        return self._continues.get(event.invocation_id, event.invocation_id) == self._work

    def next_path(self, parent: str, name: str) -> str:
        """Every attempt counts activations alike, so a step keeps its path."""
        stem = f"{parent}/{name}"
        self._activations[stem] += 1
        return f"{stem}@{self._activations[stem]}"

    def step(self, path: str) -> Step:
        self._catch_up()
        return self._steps[path]

    def is_waiting(self, path: str) -> bool:
        """Whether the step itself awaits an answer that has not come."""
        return not self.step(path).awaited <= self.answers.keys()

    def is_waiting_below(self, path: str) -> bool:
        self._catch_up()
        return any(self.is_waiting(each) for each in self._paused if each.startswith(f"{path}/"))

    def _catch_up(self) -> None:
        for event in self._events[self._read :]:
            if event.author != "user" and self.includes(event):
                path = (event.node_info and event.node_info.path) or f"{event.author}@1"
                self._steps[path].read(event, path)
                if event.long_running_tool_ids:
                    self._paused.add(path)
        self._read = len(self._events)

    def _trace_answers(self, invocation_id: str) -> None:
        """Link each turn that answers calls to the work that made them. The first answer counts."""
        awaited: dict[str | None, str | None] = {}
        for event in self._events:
            turn = event.invocation_id
            if event.author != "user":
                self.call_ids.update(call.id for call in event.function_calls())
                for call_id in _starts_to_await(event):
                    awaited[call_id] = self._continues.get(turn, turn)
            elif responses := {each.id: each for each in event.function_responses()}:
                works = {awaited.get(call_id) for call_id in responses}
                if len(works) == 1 and None not in works:
                    self._continues[turn] = works.pop()
                    self.answers.update(responses)
                    for answered in responses:
                        del awaited[answered]
                elif turn == invocation_id:
                    raise AmbientError(
                        "agent.call_not_awaited",
                        f"this session is not waiting for {list(responses)!r}: a long-running "
                        "call takes one answer, in the session that made it, and one message "
                        "may answer the calls of only one piece of work",
                    )


def _starts_to_await(event: Event) -> frozenset[str]:
    # The call alone does not count: the run may have died before its tool asked anyone.
    return frozenset() if event.function_calls() else event.long_running_tool_ids
