"""What can be asked of a queue. Each runs in the store's thread, in a ``QueueProcedure``."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...queue.admission import PendingLimits, Refusal
from ...queue.approvals import ApprovalState, Decision, approval_not_found, attempt_has_ended
from ...queue.interface import NOW, Due
from ...queue.journal import Changes, News, Question
from ...queue.records import not_found
from ...queue.signals import SignalLimits, SignalState
from ...queue.states import (
    FINAL,
    INCOMING,
    ON_REQUEST,
    SUSPECT_AFTER,
    Ending,
    Outcome,
    RunState,
    after_crash,
)
from ...usage import Usage
from .. import schedules
from .changes import QueueChange
from .deaths import RUNNING_ROWS, delay_after_crash, is_to_blame

_MAX_CLAIM_BYTES = 32 * 2**20


class Accepted(NamedTuple):
    run_id: str
    is_duplicate: bool


class LeaseTerms(NamedTuple):
    """The terms on which a worker holds runs."""

    worker: str
    lease_seconds: float
    max_attempts: int  # for runs whose worker dies; a live worker asks its own Retry


class Claimed(NamedTuple):
    runs: list[RunState]
    # The triggers as JSON, by run number. They can be read only after the commit.
    bodies: Callable[[], dict[int, list[str]]]
    began: float  # on the monotonic clock, read just before the leases began
    suspect_is_next: bool


def put(
    change: QueueChange,
    runs: list[RunState],
    limits: PendingLimits,
    due: Due,
    classified: bool,
    has_tenants: bool | None = None,
) -> list[Accepted] | Refusal:
    """Accept as many of the first runs as fit, or say why none does."""
    scheduler, now = change.scheduler, change.now
    accept = scheduler.accept if classified else scheduler.accept_unclassified
    if not classified:
        change.table.triggers.unclassified.update(runs)
        change.table.sender_has_tenants = has_tenants
    accepted: list[Accepted] = []
    for run in runs:
        if due is not NOW:
            not_before = now + (due.delay or 0) if due.at is None else due.at.timestamp()
            run.not_before = not_before if not_before > now else None
        if (refusal := scheduler.refusal(run, limits, now)) is not None:
            return accepted or refusal
        original = accept(run, now)
        accepted.append(Accepted(original or (run.joined or run).id, original is not None))
    return accepted


def classify(change: QueueChange, numbers: list[int], labelled: list[RunState | None]) -> None:
    """``labelled`` has a classified copy of each run, or ``None`` for one that is filtered out."""
    table = change.table
    table.load(numbers)
    table.prefetch_for([like for like in labelled if like], ())
    incoming = [
        (run, like)
        for number, like in zip(numbers, labelled, strict=True)
        if (run := change.run(number)) and run.state == INCOMING  # or another worker was first
    ]
    originals = table.originals_of_classified(
        [like for _, like in incoming if like and like.parent is None and like.signal is None]
    )
    for run, like in incoming:
        if (original := originals.get(run.id)) is not None:
            change.scheduler.withdraw(run, change.now)
            table.replace_by_alias(run, original)
        else:
            change.scheduler.classify(run, like, change.now)


def pass_time(change: QueueChange) -> None:
    """Nothing more to do: ``QueueProcedure`` fires the due timers before any operation."""


def claim(
    change: QueueChange,
    terms: LeaseTerms,
    lease: int,
    limit: int,
    suspects: bool,
    only: Sequence[str] = (),
) -> Claimed:
    """``only`` has the ids of the runs to start, out of turn."""
    scheduler, now = change.scheduler, change.now
    runs: list[RunState] = []
    size = 0
    chosen = filter(None, map(change.table.run_by_id, only))
    started = (run for run in chosen if scheduler.start_out_of_turn(run, now))
    while len(runs) < limit and size < _MAX_CLAIM_BYTES:
        run = next(started, None) if only else scheduler.start_next(now, suspects=suspects)
        if run is None:
            break
        run.worker, run.lease, run.lease_until = terms.worker, lease, now + terms.lease_seconds
        runs.append(run)
        size += run.bytes
        if suspects and len(runs) == 1:
            limit = _group_size(run, limit)
    change.needs_bodies += runs
    suspect_is_next = len(runs) < limit and not only and scheduler.suspect_is_next(now)
    return Claimed(runs, lambda: change.bodies(), change.tx.began, suspect_is_next)


def settle(change: QueueChange, number: int, lease: int, ending: Ending | LeaseTerms) -> None:
    """Record an ending, unless its lease has gone. ``LeaseTerms`` stand for a lease that lapsed."""
    if (run := change.run(number)) and run.lease == lease:
        if isinstance(ending, LeaseTerms):
            _take_back(change, run, ending)
        else:
            change.scheduler.finish_attempt(run, ending, change.now)


def note_success(change: QueueChange, source: str) -> None:
    schedules.note_success(change.tx, change.queue.stored, source)


def release(change: QueueChange, lease: int) -> None:
    """Undo a claim whose answer nobody waited for."""
    for run in _running(change, "lease = ?", lease):
        if run.lease == lease:
            change.scheduler.finish_attempt(run, Ending(Outcome.CANCELLED), change.now)


def renew(
    change: QueueChange, terms: LeaseTerms, leases: dict[int, int | None]
) -> tuple[dict[int, str | None], float]:
    """The runs whose leases still hold, each with why it must stop, if it must; and the time."""
    held = [run for run in change.table.load(leases) if run.lease == leases[run.number]]
    for run in held:
        run.lease_until = change.now + terms.lease_seconds
    return {run.number: run.stop for run in held}, change.tx.began


def recover(change: QueueChange, terms: LeaseTerms) -> list[RunState]:
    """Take back what dead workers held."""
    lapsed = [
        run
        for run in _running(change, "lease_until < ?", change.now)
        if run.lease_until is not None and run.lease_until < change.now  # not renewed just now
    ]
    change.table.prefetch_for((), lapsed)
    for run in lapsed:
        _take_back(change, run, terms)
    return lapsed


def add_usage(change: QueueChange, number: int, usage: Usage) -> None:
    if run := change.run(number):
        change.scheduler.add_usage(run, usage)


def request_approval(
    change: QueueChange, number: int, lease: int, asked: ApprovalState
) -> tuple[ApprovalState, float]:
    run = _held(change, number, lease)
    return change.scheduler.request_approval(run, asked, change.now), change.now


def record(change: QueueChange, number: int, lease: int, changes: Changes) -> float:
    change.scheduler.record(_held(change, number, lease), changes, change.now)
    return change.now


def news(change: QueueChange, number: int, lease: int, question: Question) -> News:
    return change.scheduler.news(_held(change, number, lease), question, change.now)


def set_idle(change: QueueChange, number: int, lease: int, is_idle: bool) -> None:
    change.scheduler.set_idle(_held(change, number, lease), is_idle, change.now)


def signal(change: QueueChange, sent: SignalState, limits: SignalLimits) -> bool:
    return change.scheduler.signal(sent, limits, change.now)


def withdraw_approval(change: QueueChange, number: int, lease: int, place: str) -> None:
    if (run := change.run(number)) and run.lease == lease:
        change.scheduler.withdraw_approval(run, place, change.now)


def decide(
    change: QueueChange, number: int, approval_id: str, decision: Decision
) -> tuple[ApprovalState, float]:
    if (run := change.run(number)) is None:
        raise approval_not_found(approval_id)
    return change.scheduler.decide(run, approval_id, decision, change.now), change.now


def cancel(change: QueueChange, number: int) -> bool | None:
    """``None`` if the run has just joined a batch, or expired."""
    run = change.run(number)
    if run is None or run.joined is not None:
        return None
    return change.scheduler.cancel(run, ON_REQUEST, change.now)


def announce_end(change: QueueChange, number: int) -> bool:
    """Have the run's end broadcast. False if it is too late for that."""
    if (run := change.run(number)) is None or run.state in FINAL or run.joined is not None:
        return False
    run.awaited = True
    return True


def take_dead_letter(change: QueueChange, hold: float) -> int | None:
    run = change.scheduler.take_dead_letter(hold, change.now)
    return None if run is None else run.number


def put_off_report(change: QueueChange, number: int, seconds: float | None) -> None:
    if run := change.run(number):
        change.scheduler.put_off_report(run, seconds, change.now)


def retry(change: QueueChange, number: int) -> int:
    change.scheduler.retry(_existing(change, number), change.now)
    return number


def discard(change: QueueChange, number: int) -> None:
    change.scheduler.discard(_existing(change, number), change.now)


def _group_size(suspect: RunState, slots: int) -> int:
    """Each further crash quarters the group that it hit, so few runs ever have to go alone."""
    crashes = max(suspect.attempts_lost_to_crashes - SUSPECT_AFTER + 1, 0)
    return max(slots >> 2 * crashes, 1)


def _held(change: QueueChange, number: int, lease: int) -> RunState:
    if (run := change.run(number)) is None or run.lease != lease:
        raise attempt_has_ended()
    return run


def _existing(change: QueueChange, number: int) -> RunState:
    if (run := change.run(number)) is None:
        raise not_found(number)
    return run


def _running(change: QueueChange, condition: str, value: object) -> Sequence[RunState]:
    select = f"SELECT number {RUNNING_ROWS} AND {condition} ORDER BY number + 0 LIMIT 256"
    return change.table.load([n for (n,) in change.tx.all(select, change.queue.stored, value)])


def _take_back(change: QueueChange, run: RunState, terms: LeaseTerms) -> None:
    delay = delay_after_crash(change, run, terms.lease_seconds)
    to_blame = is_to_blame(change, run)
    ending = after_crash(run, to_blame=to_blame, max_attempts=terms.max_attempts, delay=delay)
    change.scheduler.finish_attempt(run, ending, change.now)
