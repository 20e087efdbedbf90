"""The one interface to a queue, which memory, SQLite and PostgreSQL all implement.

Anyone may hold a ``Queue``: a sender, a run's handle, the command or the console. A worker also
calls ``consume``, and gets a ``Consumer`` through which it claims runs and settles them.
"""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from typing import ClassVar, NamedTuple, Protocol

import attrs
import trio

from ..errors import AmbientError, IntakeClosed, TenantFull
from ..events import Event, TriggerEvent
from ..usage import Usage
from .admission import Refusal
from .approvals import ApprovalState, Decision, FoundApproval
from .budgets import Account
from .classifier import Classifier
from .journal import Changes, News, Question
from .records import QueueStatistics, RunPage, RunRecord, Search, Spending, Step, Throughput
from .signals import SignalState
from .states import Ending, RunState
from .statistics import Counters

RunRef = str | int | RunState
"""A run's id or number. The in-memory queue also gives out, and takes, the run itself."""

Commit = Callable[[], Awaitable[object]]


@attrs.define(eq=False)
class Sender:
    """Who puts a run in. That decides what happens when there is no room."""

    can_refuse: bool = False
    is_own_run: bool = False  # were it to wait for room, it might be waiting for itself
    closed: bool = False
    timeout: float | None = None  # how long it waits before it gets `trio.TooSlowError`
    # For another agent's runs: entered while one waits for room, to give up its slot.
    while_full: Callable[[], AbstractAsyncContextManager[object]] = nullcontext

    def waiting(self) -> AbstractContextManager[object]:
        return nullcontext() if self.timeout is None else trio.fail_after(self.timeout)

    def raise_unless_it_may_wait(self, refusal: Refusal) -> None:
        if self.closed:
            raise IntakeClosed
        if refusal == "tenant" and self.can_refuse:
            raise TenantFull
        if self.is_own_run:
            raise AmbientError(
                "agent.ambient.queue_full",
                "this run's follow-ups have filled its queue to twice `max_pending_bytes`",
            )


def too_many_bytes() -> IntakeClosed:
    return IntakeClosed("agent.ambient.queue_full", "the queue is past `max_pending_bytes`")


class Due(NamedTuple):
    """When a submitted run is due: one of the two, or neither for now."""

    delay: float | None = None
    at: datetime | None = None


NOW = Due()


@attrs.define(eq=False)
class Attempt:
    """A run in the hands of a worker, from its claim until it is settled."""

    run: RunState  # with a store, as it was when claimed
    number: int
    consumer: "Consumer"
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)  # for this attempt and no other
    stopped: str | None = None  # why that scope was cancelled
    outcome: str | None = None  # set once it is settled
    error: Exception | None = None  # one that the attempt must raise instead of working
    on_news: Callable[[], object] | None = None  # called when `Consumer.news` may have some
    slot: "Slot | None" = None

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        self.scope.cancel(reason)


class Slot(Protocol):
    """An attempt's share of its worker's limiter, which it can do without while it waits."""

    def release(self) -> bool:
        """False if it must be kept, because too many attempts are waiting without one."""

    async def acquire(self) -> None:
        """Returns at once if it is held. Several tasks may call it together."""


class Inlet(Protocol):
    """Where runs go in: a ``Queue``, or a ``Consumer``, which applies flow control at once."""

    async def put(
        self, runs: Sequence[RunState], sender: Sender, due: Due = NOW
    ) -> Sequence[RunRef]:
        """Wait until the first run is accepted, and accept as many of the rest as then fit.

        Gives the run that now has each accepted trigger, which for a duplicate is the original.
        If cancelled, it accepted none; with a store it may have.
        """


class Queue(Inlet, ABC):
    """Each async method is a checkpoint. A cancelled one has had its whole effect or none.

    Those that take a run raise ``run.not_found`` for an unknown one.
    """

    name: str
    durable: ClassVar[bool]

    @property
    @abstractmethod
    def address(self) -> object:
        """How the messages of parents and children name this queue."""

    @abstractmethod
    async def can_reach(self, other: "Queue") -> bool:
        """Whether a run of this queue can have children in ``other``."""

    def text_of(self, trigger: TriggerEvent) -> str:
        """A child's trigger as this queue's messages carry it, if they do so as text."""
        return ""

    @abstractmethod
    async def put_signal(self, signal: SignalState) -> None:
        """Keep it for the runs that wait for it, or will. A repeated id changes nothing."""

    @abstractmethod
    async def steps_of(self, run: RunRef, brief: bool) -> list[Step]:
        """The run's journal."""

    @abstractmethod
    async def get_run(self, run: RunRef) -> RunRecord:
        """The run as it is now."""

    @abstractmethod
    async def wait_for_end(self, run: RunRef) -> RunRecord:
        """The run, once it has ended."""

    @abstractmethod
    async def cancel(self, run: RunRef) -> bool:
        """False if the run had already ended."""

    @abstractmethod
    async def retry(self, run: RunRef) -> int:
        """Queue a dead letter again, with fresh attempts. Returns its number, which it keeps."""

    @abstractmethod
    async def discard(self, run: RunRef) -> None:
        """Give up on a dead letter, which then counts as cancelled."""

    @abstractmethod
    async def search(self, search: Search) -> RunPage:
        """A page of the runs that pass every filter, newest first."""

    @abstractmethod
    async def events_of(self, run: RunRecord, skip: int = 0) -> list[Event]:
        """The run's events past the first ``skip``, if its sessions are kept with this queue."""

    @abstractmethod
    async def statistics(self) -> QueueStatistics:
        """How many runs the queue has of each status, in all processes."""

    @abstractmethod
    async def last_successes(self, sources: Sequence[str]) -> dict[str, datetime | None]:
        """For each schedule's source, when one of its ticks' runs last completed."""

    @abstractmethod
    async def throughput(self, seconds: float | timedelta = 900.0) -> Throughput:
        """The runs that completed in the last ``seconds``.

        Only the latest 5,000 to end are read: on a busier queue, the period is as short as theirs.
        """

    @abstractmethod
    async def spending(self, name: str | None = None) -> Spending:
        """What counts against the ``Budget`` of that name now, or else against the queue's own."""

    @abstractmethod
    async def find_approvals(self, limit: int, run_id: str | None) -> list[FoundApproval]:
        """The open ones, or all of one run's. Oldest first."""

    @abstractmethod
    async def find_approval(self, approval_id: str) -> FoundApproval:
        """Open or not, or else raises ``approval.not_found``."""

    @abstractmethod
    async def decide(self, approval_id: str, decision: Decision) -> FoundApproval:
        """Record the decision, and wake the run."""

    @abstractmethod
    def consume(self, terms: "ConsumerTerms") -> AbstractAsyncContextManager["Consumer"]:
        """Work on the queue. On exit, every run that did not finish is accounted for."""


@attrs.frozen(kw_only=True)
class ConsumerTerms:
    """What a worker tells its queue."""

    classifier: Classifier
    counters: Counters  # the queue keeps these up to date
    max_attempts: int | None  # of the worker's `Retry`
    intake_only: bool


class Consumer(Inlet, ABC):
    """One worker's side of a queue. Only a run that may start is claimed, so no other kind of wait
    holds a slot."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many runs are pending or suspended, as far as this process knows."""

    @property
    @abstractmethod
    def room(self) -> int:
        """About how many more runs ``put`` would accept at once."""

    @abstractmethod
    def now(self) -> float:
        """The queue's clock, as near as can be told without waiting."""

    @property
    @abstractmethod
    def epoch(self) -> float:
        """The Unix time at which that clock read zero."""

    @abstractmethod
    def put_nowait(self, run: RunState, sender: Sender, due: Due = NOW) -> RunRef | None:
        """``put`` for one run, or ``None`` if that would have to wait."""

    @abstractmethod
    async def put_and_commit(self, run: RunState, sender: Sender, commit: Commit) -> RunRef:
        """``put``, with the source's ``commit``: before it in memory, and after it in a store."""

    @abstractmethod
    async def wait_for_work(self) -> int:
        """How many runs are worth claiming, once there are any; 0 when there never will be."""

    @abstractmethod
    async def claim(self, limit: int) -> Sequence[Attempt]:
        """Start the next attempt of up to ``limit`` runs."""

    async def wait_for_claim(self) -> bool:
        """Between two attempts of a slot: whether ``claim_nowait`` is worth trying.

        If so, it was a checkpoint, and has waited for a claim that was under way.
        """
        await trio.lowlevel.checkpoint()
        return True

    @abstractmethod
    def claim_nowait(self) -> Attempt | None:
        """Claim one, if that needs no waiting."""

    @abstractmethod
    def settle(self, attempt: Attempt, ending: Ending) -> None:
        """End an attempt. It is not async, so that a cancelled run needs no shield for it."""

    @abstractmethod
    def note_success(self, source: str) -> None:
        """The attempt that is about to be settled has completed a tick of this schedule."""

    @abstractmethod
    def record(self, attempt: Attempt, changes: Changes) -> Callable[[], Awaitable[float]]:
        """Add to the run's journal, even if nobody waits for that, and before any later call.

        The function that is returned waits for the commit, and gives its time. It raises
        ``run.attempt_ended`` if the attempt had ended, or lost its lease.
        """

    @abstractmethod
    async def news(self, attempt: Attempt, question: Question) -> News:
        """Raises as ``record`` does."""

    @abstractmethod
    def set_idle(self, attempt: Attempt, is_idle: bool) -> None:
        """The attempt has given up its slot, or needs it again."""

    @abstractmethod
    def waiting_for_room(self) -> AbstractContextManager[object]:
        """Entered while an attempt waits for room in another queue."""

    @abstractmethod
    async def see_through(self, run_id: str) -> None:
        """An attempt that holds up a drain waits for this run: start it, even during a drain.

        Returns once the run has ended, or this worker will not end it soon.
        """

    @abstractmethod
    def spend(self, attempt: Attempt, usage: Usage) -> None:
        """Charge a model request to the run and to its budgets."""

    @abstractmethod
    async def admit_request(self, accounts: Sequence[Account]) -> float:
        """Count a model request and give 0, or give the seconds until the budgets allow one."""

    @abstractmethod
    async def request_approval(self, attempt: Attempt, asked: ApprovalState) -> FoundApproval:
        """The run's approval of exactly this, which is opened if it is new."""

    @abstractmethod
    async def withdraw_approval(self, attempt: Attempt, place: str) -> None: ...

    @abstractmethod
    async def wait_for_dead_letter(self) -> None:
        """Return when ``take_dead_letter`` may have one."""

    @abstractmethod
    async def take_dead_letter(self, hold: float) -> RunRecord | None:
        """One that ``on_dead`` is due to hear of. No worker gets it again for ``hold`` seconds."""

    @abstractmethod
    async def put_off_report(self, record: RunRecord, seconds: float | None) -> None:
        """Say when that dead letter is due again. ``None`` is never."""

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether a drain would still wait for a run."""

    @abstractmethod
    async def wait_for_change(self) -> None:
        """Return when ``is_busy`` may have changed."""

    @abstractmethod
    def drain(self, deadline: float) -> None:
        """Senders have been closed: refuse those that wait. Work ends by ``deadline``."""

    @abstractmethod
    def finish(self) -> None:
        """The sources have ended: let ``wait_for_work`` end once every run has."""


def worker_name() -> str:
    """How a process names itself in the records of its runs."""
    return f"{socket.gethostname()}:{os.getpid()}"
