"""What a turn needs to know of its session's whole past, kept so that no turn reads it all.

A piece of work starts with a user's message. It goes on in each retry of that turn, and in each
later turn that answers one of its long-running calls. It is known by its first turn's id.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from ..events import Event, FunctionResponse
from ..sessions import Session
from .approval_events import ApprovalHistory, is_approval_event

Id = str | None

_MIN_CACHED_EVENTS = 16  # a shorter session is quick to read again
_MAX_CACHED_EVENTS = 500_000  # of all the sessions of one runner


class SessionIndex:
    """Derived from the events alone, so losing it costs only the time to read them again."""

    def __init__(self) -> None:
        self.length = 0
        self.call_ids: set[Id] = set()
        # Maps each call that has no answer yet to the piece of work that made it.
        self.awaited: dict[Id, Id] = {}
        self.answers: dict[Id, FunctionResponse] = {}  # by the id of the call
        self.bad_answers: dict[Id, str] = {}  # why a turn's answers do not count, by turn
        self.approvals = ApprovalHistory()
        self.compactions: dict[tuple[str, Id], Event] = {}  # the latest, by author and branch
        # Maps each turn that brought answers to the piece of work that it continues.
        self._continues: dict[Id, Id] = {}
        # Maps each piece of work to the positions of its events in the session.
        self._positions: dict[Id, list[int]] = {}
        self._last: Event | None = None

    def work_of(self, turn: Id) -> Id:
        return self._continues.get(turn, turn)

    def positions(self, work: Id) -> Sequence[int]:
        return self._positions.get(work, ())

    def has_turn(self, turn: str) -> bool:
        return turn in self._positions or turn in self._continues

    def describes(self, events: list[Event]) -> bool:
        """Whether ``events`` start with those that were read: a session can be made anew."""
        if self._last is None or len(events) < self.length:
            return self._last is None
        last = events[self.length - 1]
        return (last.id, last.invocation_id) == (self._last.id, self._last.invocation_id)

    def catch_up(self, events: list[Event]) -> None:
        for event in events[self.length :]:
            turn = event.invocation_id
            if "compaction" in event.actions.extra:
                self.compactions[event.author, event.branch] = event
            elif is_approval_event(event):
                self.approvals.read(event)
            elif event.author != "user":
                self.call_ids.update(call.id for call in event.function_calls())
                self.awaited.update(dict.fromkeys(starts_to_await(event), self.work_of(turn)))
            elif responses := {each.id: each for each in event.function_responses()}:
                self._read_answers(turn, responses)
            self._positions.setdefault(self.work_of(turn), []).append(self.length)
            self.length += 1
            self._last = event

    def _read_answers(self, turn: Id, responses: dict[Id, FunctionResponse]) -> None:
        if fault := self._fault_of(list(responses)):
            self.bad_answers[turn] = fault
            return
        for call_id in responses:
            self._continues[turn] = self.awaited.pop(call_id)
        self.answers.update(responses)

    def _fault_of(self, call_ids: list[Id]) -> str | None:
        for call_id in call_ids:
            if call_id in self.awaited:
                continue
            if call_id in self.answers:
                return f"call {call_id!r} already has its answer, and only the first one counts"
            if call_id in self.call_ids:
                return (
                    f"call {call_id!r} takes no answer: its tool is not long-running, "
                    "or it failed or was interrupted before it began to wait"
                )
            return (
                f"this session has no call {call_id!r}: check the id, "
                "and that the answer goes to the session that made the call"
            )
        if len({self.awaited[call_id] for call_id in call_ids}) > 1:
            return (
                f"calls {call_ids!r} were made for different messages, and one message "
                "may answer the calls of only one piece of work"
            )
        return None


def starts_to_await(event: Event) -> frozenset[str]:
    # The call alone does not count: the run may have died before its tool asked anyone.
    return frozenset() if event.function_calls() else event.long_running_tool_ids


class IndexCache:
    """Keeps the indexes of long sessions between their turns, least recently used out first."""

    def __init__(self) -> None:
        self._indexes: OrderedDict[Hashable, SessionIndex] = OrderedDict()
        self._events = 0

    @contextmanager
    def borrow(self, session: Session) -> Iterator[SessionIndex]:
        """The session's index, up to date."""
        key = (session.user_id, session.id)
        index = self._indexes.pop(key, None) or SessionIndex()
        self._events -= index.length
        if not index.describes(session.events):
            index = SessionIndex()
        index.catch_up(session.events)
        try:
            yield index
        finally:
            if index.length >= _MIN_CACHED_EVENTS:
                self._indexes[key] = index
                self._events += index.length
                while self._events > _MAX_CACHED_EVENTS and len(self._indexes) > 1:
                    self._events -= self._indexes.popitem(last=False)[1].length
