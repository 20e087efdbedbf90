"""A run's states, and what the end of an attempt means for it.

Users see seven statuses. A queue tells six kinds of ``pending`` apart::

    INCOMING ─▶ DELAYED ─▶ BLOCKED ─▶ SLEEPING ─▶ READY ─▶ RUNNING ─▶ COMPLETED or DEAD

A run passes over those that do not apply. From RUNNING it can also go back::

    after a failure or a Defer    ─▶ SLEEPING
    at a shutdown                 ─▶ READY
    when unloaded during a wait   ─▶ SUSPENDED ─▶ RESUMED ─▶ RUNNING

Any open run can become CANCELLED, and one that waits can become SKIPPED. A run that has children
or steps to undo passes through SUSPENDED and RESUMED on its way to any end: see ``trees.py``.
"""

import enum
from collections.abc import Sequence
from operator import attrgetter
from sys import getsizeof
from typing import Any, Final, Literal, NamedTuple

import attrs

from ..events import TriggerEvent
from ..events.ids import new_run_id
from ..values import fields_of
from .signals import SignalState

# Plain strings, not an enum: they are compared and hashed a dozen times for every run.
NEW: Final = "new"  # not in a queue yet
INCOMING: Final = "incoming"  # submitted to a bare queue: no worker has given it a key yet
DELAYED: Final = "delayed"  # submitted for later: it stands in no line yet
BLOCKED: Final = "blocked"  # behind another run of its key or its session
SLEEPING: Final = "sleeping"  # first in its lines, until `not_before`
READY: Final = "ready"  # waits for a slot, a throttle or its tenant's turn
RESUMED: Final = "resumed"  # what it waited for has come: it waits for a slot and nothing else
RUNNING: Final = "running"
SUSPENDED: Final = "suspended"  # unloaded, until `not_before` at the latest, which may be infinite
COMPLETED: Final = "completed"
DEAD: Final = "dead"
CANCELLED: Final = "cancelled"
SKIPPED: Final = "skipped"

Status = Literal["pending", "running", "suspended", "completed", "dead", "cancelled", "skipped"]

STATES_BY_STATUS: Final[dict[Status, tuple[str, ...]]] = {
    "pending": (INCOMING, DELAYED, BLOCKED, SLEEPING, READY, RESUMED),
    "running": (RUNNING,),
    "suspended": (SUSPENDED,),
    "completed": (COMPLETED,),
    "dead": (DEAD,),
    "cancelled": (CANCELLED,),
    "skipped": (SKIPPED,),
}
STATUS_OF: Final = {state: name for name, states in STATES_BY_STATUS.items() for state in states}
FINAL: Final = frozenset({COMPLETED, DEAD, CANCELLED, SKIPPED})
OPEN: Final = tuple(state for state in STATUS_OF if state not in FINAL)
HAS_TIMER: Final = frozenset({DELAYED, SLEEPING, SUSPENDED})
IN_PROGRESS: Final = frozenset({RUNNING, SUSPENDED, RESUMED})
BACKLOG: Final = frozenset({INCOMING, BLOCKED, SLEEPING, READY})
"""The states that count against ``max_pending``."""

# Why a run was skipped, cancelled or stopped. These are stored, and shown to users.
SIGNALLED: Final = "its trigger was a signal"
FILTERED: Final = "it was filtered out"
KEY_BUSY: Final = "its key was busy"
MERGED: Final = "it gave way to a newer trigger"
REPLACED: Final = "replaced by a newer trigger"
ON_REQUEST: Final = "cancelled on request"
BY_WRAPPER: Final = "cancelled by a wrap_runs scope"
DISCARDED: Final = "discarded as a dead letter"
SHUTDOWN: Final = "its ambient agent stopped"
LEASE_LOST: Final = "its lease was lost"
UNLOADED: Final = "unloaded while it waits"
PARENT_CANCELLED: Final = "the call that started it was cancelled"
PARENT_UNDONE: Final = "undone with its parent"
DEADLOCK: Final = "it stood in line behind a run that waits for it"

SUBMITTED: Final = "submit"
"""The source of every submitted trigger."""

SUSPECT_AFTER: Final = 3
"""After this many crashes of its worker, a run is kept from others, to see if it causes them."""
MAX_FREE_CRASHES: Final = 10
"""After this many, a crash counts as a failed attempt even if the run was never alone."""
MAX_CRASHES_OF_AN_UNDO: Final = 20
"""After this many in a row with nothing more undone, a run's remaining undos are given up."""


class Parent(NamedTuple):
    """Where a child belongs. A queue's address is its name in a store, or itself in memory."""

    queue: Any
    run_id: str
    key: str  # of the parent's entry for this child
    ancestors: Sequence[str] = ()  # their ids, from the root to the parent
    # The keys and sessions that they hold, each as its queue, kind, name and holder.
    held: Sequence[Sequence[Any]] = ()
    # Maps "kind:name" to its holder, for those of them that are in the child's own queue.
    lent: dict[str, str] | None = None


@attrs.define(eq=False)
class RunState:
    """All that a queue knows of one run. Times are seconds on that queue's clock."""

    id: str
    rerun_failed: bool = True  # once it is dead, its triggers' ids may be delivered again
    bytes: int = 0  # an estimate of the memory that its triggers take
    number: int = 0
    state: str = NEW
    size: int = 1  # how many triggers: more than one in a batch

    # What the user's functions said of its trigger. See `classifier.py`.
    key: str | None = None
    session: str | None = None  # only one that other runs may use too
    tenant: str | None = None
    user: str | None = None  # unless it is the default user
    head_start: float | None = None
    version: str | None = None  # as JSON
    is_answer: bool = False  # it answers a long-running call, so flow control never drops it
    has_computed_priority: bool = False  # `head_start` is not one that `submit` was given
    is_mislabelled: bool = False  # the options changed while it was running
    unclassified: bool = False  # one of those functions raised: `note` has the error

    position: int | None = None  # its place in its key's and its session's line, while in them
    rank: float | None = None  # with `ticket`, its place among the ready runs
    ticket: int | None = None
    not_before: float | None = None
    reason: str | None = None  # why it last had to wait until `not_before`
    is_set_aside: bool = False  # it waits, but does not count against the queue's `max_pending`
    gathering_since: float | None = None  # when its burst or batch began, until that closes

    attempts: int = 0
    attempts_lost_to_crashes: int = 0  # their worker crashed, perhaps for another run's fault
    times_retried: int = 0  # as a dead letter
    worker: str | None = None
    lease: int | None = None
    lease_until: float | None = None
    stop: str | None = None  # it is running, and has been asked to stop for this reason
    asked: bool = False  # it has approvals
    causes: Sequence[str] = ()  # the traces of the latest decisions on those
    idle: bool = False  # it is running, but has given up its slot to wait
    awaited: bool = False  # a process waits for its result, so a store announces its end

    has_journal: bool = False
    has_entries: bool = False  # its code has made a step or a wait
    has_undo: bool = False  # a step of it, or of a completed child, would have to be undone
    revision: int = 0  # counts what the queue has had to tell its code
    woken_at_revision: int = 0  # the latest that its code may have been waiting for
    signals_since: float | None = None  # in place of `accepted_at`
    # Set once a deploy gives it another tenant. See `heard_tenants`.
    signal_tenants: Sequence[Sequence[Any]] = ()
    awaits_signals: bool = False
    awaits_budget: bool = False
    submitted_by: Sequence[str] = ()  # the run that submitted it, and that run's ancestors

    # See `trees.py`.
    parent: Parent | None = None
    open_children: int = 0
    open_in_maps: dict[str, int] | None = None  # by the key of each `map`
    ending: str | None = None  # the state that it takes once it has closed
    not_undone: Sequence[str] = ()
    crashes_while_undoing: int = 0  # since it last got further
    last_error: str | None = None  # of a child, for its parent
    probed_for: str | None = None  # the last call whose child, blocked by this run, sent a probe

    accepted_at: float = 0.0
    started_at: float | None = None
    finished_at: float | None = None
    note: str | None = None  # why it was skipped or cancelled, or why its result was not kept
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    result: str | None = None  # as JSON

    # A store has these in other tables, and fills them in only when they are needed.
    triggers: tuple[TriggerEvent, ...] = ()
    failures: "tuple[FailedAttempt, ...]" = ()
    signal: SignalState | None = None  # what its trigger is instead of a run
    joined: "RunState | None" = None  # the batch that took this run's trigger over

    @property
    def attempts_that_count(self) -> int:
        return self.attempts - self.attempts_lost_to_crashes

    @property
    def first_signal_time(self) -> float:
        return self.accepted_at if self.signals_since is None else self.signals_since

    @property
    def heard_tenants(self) -> Sequence[Sequence[Any]]:
        """Those whose signals it is given, each with the time until which, and the present last."""
        return self.signal_tenants or [(self.tenant, None)]

    def take_labels(self, other: "RunState") -> None:
        self.key, self.session, self.tenant = other.key, other.session, other.tenant
        self.head_start, self.version, self.user = other.head_start, other.version, other.user
        self.has_computed_priority = other.has_computed_priority
        self.is_answer, self.unclassified, self.note = (
            other.is_answer,
            other.unclassified,
            other.note,
        )


labels_of = attrgetter("key", "session", "tenant", "user", "head_start", "version", "unclassified")


def why_no_result(
    run_id: str, status: str, note: str | None, last_error: str | None
) -> tuple[str, str] | None:
    """The code and the message of the error that waiting for a finished run raises, if any."""
    if status != COMPLETED:
        why = note or last_error or ""
        return f"run.{status}", f"run {run_id} is {status}: {why}".removesuffix(": ")
    return None if note is None else ("run.bad_result", f"run {run_id} completed, but {note}")


def has_lost_worker(run: RunState, now: float) -> bool:
    """Such a run is still RUNNING until another worker takes it back."""
    return run.lease_until is not None and run.lease_until < now


class FailedAttempt(NamedTuple):
    attempt: int
    at: float
    error: str
    traceback: str


class Outcome(enum.StrEnum):
    """How an attempt ended."""

    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DEFERRED = "deferred"
    SUSPENDED = "suspended"


@attrs.frozen
class Ending:
    """The end of an attempt as plain data, which a store's thread can safely read."""

    outcome: Outcome
    result: str | None = None  # as JSON
    wait: float | None = None  # seconds until the retry, the deferral's end or the first timeout
    reason: str | None = None  # what a deferred or suspended run waits for
    note: str | None = None  # why a cancel is final, or why the result was not kept
    error: str | None = None
    traceback: str = ""
    lost_to_crash: bool = False
    revision: int = 0  # of a suspended run, as its attempt last saw it
    awaits_budget: bool = False  # perhaps beside what `reason` says
    not_undone: Sequence[str] = ()  # from the attempt that undid its steps


class Transition(NamedTuple):
    state: str
    costs_attempt: bool = True
    reason: str | None = None


_TO_COMPLETED = Transition(COMPLETED)


def after_attempt(run: RunState, ending: Ending) -> Transition:
    """Where a running run goes. Work that was completed stays so, even if a stop was on its way."""
    outcome = ending.outcome
    if outcome == "completed":
        return _TO_COMPLETED
    if run.stop is not None or ending.note is not None:
        return Transition(CANCELLED)
    if outcome is Outcome.FAILED:
        return Transition(DEAD) if ending.wait is None else Transition(SLEEPING, reason="retry")
    if outcome is Outcome.DEFERRED:
        return Transition(SLEEPING, costs_attempt=False, reason=ending.reason)
    if outcome is Outcome.SUSPENDED:
        has_news = run.woken_at_revision > ending.revision
        return Transition(RESUMED if has_news else SUSPENDED, False, ending.reason)
    return Transition(READY, costs_attempt=False)  # interrupted by a shutdown


def after_crash(run: RunState, *, to_blame: bool, max_attempts: int, delay: float) -> Ending:
    """The ending of an attempt whose lease ran out.

    A crash counts as a failed attempt only if no other run was on that worker. Undoing has a limit
    of its own, since the run may have no attempt left.
    """
    if run.ending is not None:
        is_free, may_retry = True, run.crashes_while_undoing < MAX_CRASHES_OF_AN_UNDO
    else:
        is_free = not to_blame and run.attempts_lost_to_crashes < MAX_FREE_CRASHES
        may_retry = is_free or run.attempts_that_count < max_attempts
    error = "its worker died, stalled or lost the database: the lease ran out"
    return Ending(
        Outcome.FAILED, wait=delay if may_retry else None, error=error, lost_to_crash=is_free
    )


SMALLEST = 1024
"""About the bytes of a run and its trigger. One that has no more has only a number as payload."""

_SMALL = frozenset({int, float, bool, type(None)})


def new_run(trigger: TriggerEvent, rerun_failed: bool) -> RunState:
    size = SMALLEST
    if type(trigger.payload) not in _SMALL:
        size += size_in_memory(trigger.payload)
    if trigger.headers:
        size += 128 * len(trigger.headers) + sum(map(getsizeof, trigger.headers.values()))
    run = RunState(new_run_id(), rerun_failed, size)
    run.triggers = (trigger,)
    return run


def size_in_memory(value: object) -> int:
    """Bytes, looking inside containers and records. Parsed JSON can be 25 times its text."""
    size, seen = 0, set()
    found: list[Any] = [value]
    for item in found:  # grows as we go
        kind = type(item)
        if kind is str:
            size += 50 + len(item) if item.isascii() else getsizeof(item)
        elif kind in _SMALL:
            size += 28
        elif not isinstance(item, (dict, list, tuple)):
            size += getsizeof(item, 64)
            if id(item) not in seen:
                seen.add(id(item))
                found += fields_of(item)
        elif not item:
            size += 64
        elif id(item) not in seen:
            seen.add(id(item))
            size += getsizeof(item)
            if isinstance(item, dict):
                size += sum(map(getsizeof, item))
                found += item.values()
            else:
                found += item
    return size
