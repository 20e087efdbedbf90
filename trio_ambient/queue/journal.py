"""A run's journal as its queue keeps it, and what an attempt and a queue say to each other of it.

An attempt writes its own entries. The queue writes those of kind ``CHILD``, one for each child run,
as it hears what became of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from .approvals import ApprovalState
from .signals import SignalQuery, SignalState
from .states import RunState

# The kinds of entry. The first six are the calls of a run's own code, which count against a limit.
STEP: Final = "step"
SLEEP: Final = "sleep"
SIGNAL: Final = "signal"
CALL: Final = "call"
MAP: Final = "map"
ASK: Final = "ask"
UNDO: Final = "undo"
CHILD: Final = "child"
FOLLOW_UP: Final = "follow-up"
ROUND: Final = "round"  # counts the times that `Defer` has started some code over
UNDONE_PART: Final = "undone part"  # a tool call or a team member, whose session has yet to say so
DEFAULTS: Final = "defaults"  # those that were generated for the fields of a value
OWN_CALLS: Final = frozenset({STEP, SLEEP, SIGNAL, CALL, MAP, ASK})

STARTED: Final = "started"
DONE: Final = "completed"
FAILED: Final = "failed"
FORGOTTEN: Final = "forgotten"  # as if it had never been made


class Entry(NamedTuple):
    """One step or wait. It is immutable, since an attempt and a store's thread both hold it."""

    key: str  # its scope, its name, and which use of that name it is
    kind: str
    name: str = ""
    status: str = STARTED
    digest: str = ""  # of its arguments
    fields: Mapping[str, str] | None = None  # a digest of each field of the classes in those
    value: str | None = None  # as JSON
    error_type: str | None = None
    error: str | None = None
    origin: str = ""  # the module and the name of that error's class
    permanent: bool = False  # no retry can cure that error
    started_at: float = 0.0
    finished_at: float | None = None

    scope: str = ""
    order: int = 0  # of its outcome or its cancel, among all of the run's
    concurrent: bool = False  # other tasks could race it, so a replay keeps to `order`
    cancelled: bool = False  # its task was cancelled before it had the outcome
    optional: bool = False  # a replay may never come to it, or may not cancel it again
    may_change: bool = False  # its run is a retried dead letter: other arguments run anew

    repeatable: bool = True
    has_undo: bool = False
    undone: bool = False
    generation: int = 0  # how often it has been undone or replaced

    seconds: float | None = None  # how long a wait lasts, from when it is written
    until: float | None = None
    names: Sequence[str] = ()  # of the signals that it waits for
    since: float = 0.0
    approval: str | None = None
    size: int = 0  # how many children

    run_id: str | None = None  # a child's, or a follow-up's
    queue: Any = None  # the address of a child's queue
    usage: Sequence[Any] = ()  # of a child, as far as it has been added to its parent's
    revision: int = 0  # of the run, when the queue last wrote this child's entry

    @property
    def has_outcome(self) -> bool:
        return self.status in (DONE, FAILED)

    @property
    def needs_undo(self) -> bool:
        return self.has_undo and not self.undone and self.status != FORGOTTEN

    @property
    def stands(self) -> bool:
        """Whether it is a step or a child that has taken effect, or may have, and is not undone."""
        is_work = self.kind in (STEP, CHILD) and self.status != FORGOTTEN and not self.undone
        return is_work and (self.status == DONE or not self.repeatable)

    def written_at(self, now: float) -> "Entry":
        """A wait's length becomes a time, on the queue's clock."""
        if self.seconds is None or self.until is not None:
            return self
        return self._replace(until=now + self.seconds)

    def forgotten(self, *, anew: bool = False) -> "Entry":
        """``anew`` gives its next use another idempotency key."""
        return Entry(self.key, self.kind, status=FORGOTTEN, generation=self.generation + anew)


def child_key(call: str, index: int) -> str:
    return f"{call}/{index}"


def call_of(child: str) -> tuple[str, int]:
    call, _, index = child.rpartition("/")
    return call, int(index)


def after_dead_letter(entry: Entry) -> Entry:
    """What a dead letter that is retried keeps of an entry."""
    if entry.kind in (FOLLOW_UP, ROUND, UNDONE_PART, DEFAULTS) or entry.status == FORGOTTEN:
        return entry
    if entry.kind == CHILD:
        if entry.stands:
            return entry
        return entry._replace(status=FAILED, cancelled=True, has_undo=False)
    timed_out = entry.kind == SIGNAL and entry.value is None
    # A call is put together again from its children, some of which may have been undone.
    if entry.status != DONE or entry.undone or timed_out or entry.kind in (CALL, MAP, UNDO):
        return entry.forgotten(anew=entry.undone)
    return entry._replace(cancelled=False, optional=True, may_change=True)


class NewChild(NamedTuple):
    key: str  # of its entry
    queue: Any  # the address of its queue
    run: RunState
    body: str  # its trigger as JSON, for a store
    digest: str  # of its call's payloads


class Changes(NamedTuple):
    """What an attempt commits in one go. Children are named by the keys of their entries."""

    entries: Sequence[Entry] = ()
    start: Sequence[NewChild] = ()
    cancel: Sequence[str] = ()
    undo: Sequence[str] = ()


class Question(NamedTuple):
    """What an attempt wants to know of its run."""

    since: int | None  # the revision that it has seen, or `None` for the whole journal
    signals: Sequence[SignalQuery] = ()
    approvals: bool = False


class News(NamedTuple):
    """The answer to a ``Question``."""

    now: float
    revision: int
    entries: Sequence[Entry]
    signals: Mapping[SignalQuery, Sequence[SignalState]]
    approvals: Sequence[ApprovalState]
