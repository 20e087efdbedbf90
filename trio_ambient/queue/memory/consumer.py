"""The queue in memory, as its one worker sees it. A trigger runs at most once."""

import itertools
import logging
import math
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, cast

import attrs
import trio

from ..._nursery import open_plain_nursery
from ...errors import IntakeClosed
from ...usage import Usage
from .. import budgets
from ..admission import PendingLimits, Refusal
from ..approvals import ApprovalState, FoundApproval, attempt_has_ended
from ..classifier import Classifier
from ..interface import (
    NOW,
    Attempt,
    Commit,
    Consumer,
    ConsumerTerms,
    Due,
    RunRef,
    Sender,
    too_many_bytes,
    worker_name,
)
from ..journal import Changes, News, Question
from ..messages import Ended, Message, Start, Undo
from ..ordering import next_change, startable
from ..records import RunRecord, as_record
from ..scheduler import Scheduler
from ..signals import SignalLimits, SignalState
from ..states import (
    FINAL,
    INCOMING,
    OPEN,
    READY,
    RESUMED,
    RUNNING,
    SHUTDOWN,
    SUSPENDED,
    Ending,
    RunState,
)
from ..statistics import Counters
from ..table import Window, Windows
from .pacer import QUICK_SECONDS, Pacer
from .table import MemoryTable

if TYPE_CHECKING:
    from .queue import MemoryQueue

logger = logging.getLogger("trio_ambient.runtime")

_MAX_SUCCESSES = 20_000


class MemoryConsumer(Consumer):
    """Each method reads the clock, calls the scheduler, and then wakes whoever that concerns.

    With no ``terms``, it stands for a queue that no worker has used yet.
    """

    def __init__(
        self,
        queue: "MemoryQueue",
        terms: ConsumerTerms | None,
        limits: PendingLimits,
        max_remembered: int,
    ) -> None:
        self.classifier = terms.classifier if terms else Classifier()
        self.counters = terms.counters if terms else Counters()
        self.table = MemoryTable(queue, max_remembered, self._stopping, self._ended, self._woken)
        self.scheduler = Scheduler(self.table, flow := self.classifier.flow)
        self.awaited: dict[RunState, trio.Event] = {}
        self.successes: OrderedDict[str, float] = OrderedDict()  # by schedule, the latest last
        self.closed = terms is None
        self._name = queue.name
        self._clock: Callable[[], float] = trio.current_time
        self._flow = flow
        self._limits = limits  # less the room that is reserved for senders that are committing
        self._totals = self.table.totals
        self._pacer = Pacer()
        self._senders = _WaitingSenders(self._refusal, self.changed)
        self._has_windows = bool(flow.throttle or flow.budget or flow.tenants)
        self._worker = worker_name()
        self._attempts: dict[RunState, Attempt] = {}
        self._change: trio.Event | None = None  # exists only while someone waits for it
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf
        self._drain_deadline: float | None = None
        self._sources_ended = self._is_sending = False
        self._being_reported: RunState | None = None  # it may since have expired from the table
        self._waiting_for_room = 0  # attempts that wait for room in another queue
        self._signal_limits = SignalLimits(max(max_remembered, 1), int(limits.bytes))
        # The queues that have children of our runs, and those whose drain waits for ours.
        self._called: weakref.WeakSet[MemoryQueue] = weakref.WeakSet()
        self._draining_callers: set[MemoryConsumer] = set()

    @cached_property
    def epoch(self) -> float:
        """The Unix time at which Trio's clock read zero."""
        return time.time() - trio.current_time()

    @property
    def depth(self) -> int:
        return sum(self._totals.counts[state] for state in OPEN if state != RUNNING)

    @property
    def room(self) -> int:
        return int(self._limits.runs) - self._totals.pending

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._clock = trio.lowlevel.current_clock().current_time  # half the cost of Trio's function
        self.epoch = time.time() - self._clock()
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._fire_timers, name="ambient timers")
                yield
                nursery.cancel_scope.cancel()
        finally:
            self._close()
            self._drop_what_is_left()

    def put_nowait(self, run: RunState, sender: Sender, due: Due = NOW) -> RunRef | None:
        if sender.can_refuse and self._pacer.should_hold(run, self._totals, self._clock):
            return None
        return self._put_if_room(run, sender, due)

    def _put_if_room(self, run: RunState, sender: Sender, due: Due) -> RunRef | None:
        now = self.now()
        if due is not NOW:
            delay = due.delay if due.at is None else due.at.timestamp() - time.time()
            run.not_before = now + delay if delay and delay > 0 else None
        if self._refusal_on_arrival(run, sender, now) is not None:
            return None
        accepted = self._accept(run, now)
        self.changed()
        return accepted

    async def put(
        self, runs: Sequence[RunState], sender: Sender, due: Due = NOW
    ) -> Sequence[RunRef]:
        if sender.can_refuse and self._pacer.should_hold(runs[0], self._totals, self._clock):
            self._wake_alarm_by(self._clock() + QUICK_SECONDS)
            await self._pacer.held.park()
            if sender.closed:
                raise IntakeClosed
        accepted = []
        for run in runs:
            if (found := self._put_if_room(run, sender, due)) is None:
                break
            accepted.append(found)
        if accepted:
            await trio.lowlevel.cancel_shielded_checkpoint()
            return accepted
        return [cast(RunRef, await self._wait_for_room(runs[0], sender, self._accept))]

    async def put_and_commit(self, run: RunState, sender: Sender, commit: Commit) -> RunRef:
        if self._refusal_on_arrival(run, sender, self.now()) is None:
            self._reserve(run)
        else:
            await self._wait_for_room(run, sender, self._reserve)
        try:
            await commit()
            if self.closed:
                raise IntakeClosed
            return self._accept(run, self.now())
        finally:
            self._limits = self._limits._replace(runs=self._limits.runs + 1)
            self.changed()

    async def wait_for_work(self) -> int:
        while not (ready := startable(self._totals, self._flow, now := self.now())):
            if self._sources_ended and not self.is_busy():
                if self._start_undoing_what_is_left(now):
                    continue
                self._close()
                break
            if (look_again := next_change(self._totals, self._flow, now)) == math.inf:
                await self.wait_for_change()
            else:
                with trio.move_on_at(look_again):
                    await self.wait_for_change()
        return ready

    async def claim(self, limit: int) -> list[Attempt]:
        return list(itertools.islice(iter(self.claim_nowait, None), limit))

    def claim_nowait(self) -> Attempt | None:
        if (run := self.scheduler.start_next(now := self.now())) is None:
            return None
        run.worker = self._worker
        self.counters.running += run.size
        attempt = self._attempts[run] = Attempt(run, run.attempts, self)
        if self._has_windows:
            self.table.windows.trim(now)
        self.changed()
        return attempt

    def settle(self, attempt: Attempt, ending: Ending) -> None:
        run = attempt.run
        del self._attempts[run]
        self.counters.running -= run.size
        if ending.outcome == "cancelled" and ending.note is None and run.ending is None:
            run.stop = run.stop or SHUTDOWN  # not requeued, since memory outlives no restart
        self.scheduler.finish_attempt(run, ending, now := self.now())
        self._pacer.note_ending(now, self._totals)
        self.changed()

    def note_success(self, source: str) -> None:
        self.successes[source] = self._clock()
        self.successes.move_to_end(source)
        if len(self.successes) > _MAX_SUCCESSES:  # schedules may come and go
            self.successes.popitem(last=False)

    def record(self, attempt: Attempt, changes: Changes) -> Callable[[], Awaitable[float]]:
        now, has_ended = self.now(), attempt.outcome is not None
        if not has_ended:
            self._called.update({child.queue for child in changes.start})
            self.scheduler.record(attempt.run, changes, now)
            if self.table.outbox:
                self.changed()

        async def committed() -> float:
            await trio.lowlevel.checkpoint()
            if has_ended:
                raise attempt_has_ended()
            return now

        return committed

    async def news(self, attempt: Attempt, question: Question) -> News:
        await trio.lowlevel.checkpoint()
        if attempt.outcome is not None:
            raise attempt_has_ended()
        return self.scheduler.news(attempt.run, question, self.now())

    def set_idle(self, attempt: Attempt, is_idle: bool) -> None:
        if attempt.run.tenant is not None and attempt.outcome is None:
            self.scheduler.set_idle(attempt.run, is_idle, self.now())
            self.changed()

    @contextmanager
    def waiting_for_room(self) -> Iterator[None]:
        self._waiting_for_room += 1
        try:
            yield
        finally:
            self._waiting_for_room -= 1
            self.changed()

    async def see_through(self, run_id: str) -> None:
        while (run := self.table.runs.get(run_id)) and run.state not in FINAL:
            deadline = self._drain_deadline or math.inf
            if run.state != RUNNING and (run.not_before or 0) >= deadline and not run.open_children:
                break
            await self.wait_for_change()

    def signal(self, signal: SignalState) -> None:
        if self.closed:
            raise IntakeClosed(message=f"{self._name!r} is not running, and has no store")
        self.scheduler.signal(signal, self._signal_limits, self.now())
        self.changed()

    def receive(self, message: Message) -> None:
        if isinstance(message, Start) and self.closed:
            parent = message.run.parent
            assert parent is not None
            why = f"{self._name!r} is not running, and has no store"
            refusal = Ended(parent.run_id, parent.key, message.run.id, IntakeClosed().code, why)
            self.table.send(parent.queue, refusal)
        elif isinstance(message, Undo) and self.closed:
            queue, parent_id, key, *_ = message.parent
            lost = [f"child {message.run_id}: {self._name!r} has stopped"]
            self.table.send(
                queue, Ended(parent_id, key, message.run_id, None, None, not_undone=lost)
            )
        else:
            self.scheduler.receive(message, self._limits, now := self.now())
            if isinstance(message, Start | Undo):
                self.counters.accepted += isinstance(message, Undo) or message.run.state == INCOMING
            if isinstance(message, Start) and message.run.state == INCOMING:
                self.classify(message.run, now)
        self.changed()

    def classify(self, run: RunState, now: float) -> None:
        labelled = attrs.evolve(run) if self.classifier.is_needed else run
        is_accepted = labelled is run or self.classifier.classify(labelled) or labelled.signal
        self.scheduler.classify(run, labelled if is_accepted else None, now)

    def spend(self, attempt: Attempt, usage: Usage) -> None:
        self.scheduler.add_usage(attempt.run, usage)
        accounts = budgets.accounts_of(self._flow, attempt.run.tenant)
        budgets.charge(self._window, accounts, budgets.amounts_of(usage), self._clock())

    async def admit_request(self, accounts: Sequence[budgets.Account]) -> float:
        await trio.lowlevel.checkpoint_if_cancelled()
        return budgets.admit_request(self._window, accounts, self._clock())

    def windows(self, is_shared: bool) -> Windows:
        return budgets.windows_of_process() if is_shared else self.table.windows

    def _window(self, is_shared: bool, scope: str) -> Window:
        return self.windows(is_shared).get(scope, self._clock())

    async def request_approval(self, attempt: Attempt, asked: ApprovalState) -> FoundApproval:
        await trio.lowlevel.checkpoint()
        if attempt.outcome is not None:
            raise attempt_has_ended()
        return self.found(self.scheduler.request_approval(attempt.run, asked, self.now()))

    async def withdraw_approval(self, attempt: Attempt, place: str) -> None:
        await trio.lowlevel.checkpoint()
        if attempt.run.asked:
            self.scheduler.withdraw_approval(attempt.run, place, self.now())

    async def wait_for_dead_letter(self) -> None:
        while self.now() < self._totals.next_report:
            with trio.move_on_at(self._totals.next_report):
                await self.wait_for_change()

    async def take_dead_letter(self, hold: float) -> RunRecord | None:
        await trio.lowlevel.checkpoint()
        self._being_reported = run = self.scheduler.take_dead_letter(hold, self.now())
        return None if run is None else as_record(run, self._name, None, self.epoch)

    async def put_off_report(self, record: RunRecord, seconds: float | None) -> None:
        await trio.lowlevel.checkpoint()
        if self._being_reported is not None:
            self.scheduler.put_off_report(self._being_reported, seconds, self.now())

    def found(self, approval: ApprovalState) -> FoundApproval:
        return FoundApproval(approval, self._name, self._clock(), self.epoch)

    def is_busy(self) -> bool:
        if self._attempts or self._drain_deadline is None:
            return bool(self._attempts or self.depth)
        # A drain does not sit out its timeout for runs that could not start within it.
        self.scheduler.fire_timers(now := self._clock())
        if self._has_work_before(self._drain_deadline, now):
            return True
        if not self._totals.counts[SUSPENDED]:
            return False
        # It does wait for children that are at work in other queues, or about to be.
        others = [each._consumer for each in self._called if each._consumer is not self]
        for other in others:
            other._draining_callers.add(self)
        return any(other._is_at_work_for(self.table.address, now) for other in others)

    def _has_work_before(self, deadline: float, now: float) -> bool:
        if startable(self._totals, self._flow, now):
            return True
        return bool(self.depth) and next_change(self._totals, self._flow, now) < deadline

    def _is_at_work_for(self, queue: object, now: float) -> bool:
        return any(
            run.parent is not None and run.parent.queue is queue
            for run in itertools.chain(self._attempts, self.table.runs.values())
            if run.state in (RUNNING, READY, RESUMED) or (run.open_children and self._attempts)
        )

    async def wait_for_change(self) -> None:
        if self._change is None:
            self._change = trio.Event()
        await self._change.wait()

    def drain(self, deadline: float) -> None:
        self._drain_deadline = deadline
        self._senders.refuse_closed()
        self._pacer.held.unpark_all()
        now = self.now()
        for run in self.table.open_runs():
            self.scheduler.stop_gathering(run, now)
        self.changed()

    def finish(self) -> None:
        self._sources_ended = True
        self.changed()

    def now(self) -> float:
        """The time, once all that was due by then has happened."""
        now = self._clock()
        if now >= self._totals.next_timer:
            self.scheduler.fire_timers(now)
        return now

    def changed(self) -> None:
        """Call it after any change, to wake those who may now be able to go on."""
        if self.table.outbox and not self._is_sending:
            self._send_messages()
        if self._senders.waiting:
            self._senders.let_in()
        while self._draining_callers:
            self._draining_callers.pop().changed()
        if self._change is not None:
            self._change.set()
            self._change = None
        if self._totals.next_timer < self._alarm_at:
            self._wake_alarm_by(self._totals.next_timer)

    def _wake_alarm_by(self, time: float) -> None:
        if time < self._alarm_at:
            self._alarm.deadline = self._alarm_at = time

    def _send_messages(self) -> None:
        self._is_sending = True  # an answer comes back through `changed`, and must not recurse
        try:
            while self.table.outbox:
                queue, message = self.table.outbox.popleft()
                queue._consumer.receive(message)
        finally:
            self._is_sending = False

    async def _fire_timers(self) -> None:
        # Not the dispatcher's job: it may be waiting for a slot when a delayed run comes due.
        while True:
            self._alarm_at = min(self._totals.next_timer, self._pacer.review(self._clock()))
            self._alarm = trio.CancelScope(deadline=self._alarm_at)
            with self._alarm:
                await trio.sleep_forever()
            self._alarm_at = -math.inf
            self.now()
            self.changed()

    def _refusal_on_arrival(self, run: RunState, sender: Sender, now: float) -> Refusal | None:
        if self.closed:
            raise IntakeClosed
        if sender.is_own_run:
            return self.scheduler.refusal(run, self._limits.for_own_runs(), now)
        refusal = self._refusal(run, sender, now)
        if refusal is None and self._senders.waiting and self._senders.is_short_of_bytes():
            return "bytes"
        return refusal

    def _refusal(self, run: RunState, sender: Sender, now: float | None = None) -> Refusal | None:
        limits = self._limits
        if self._waiting_for_room and sender.while_full is nullcontext:
            # Runs that wait for room elsewhere hold no slot, so they hold up the outside here.
            limits = limits._replace(runs=limits.runs - self._waiting_for_room)
        return self.scheduler.refusal(run, limits, self._clock() if now is None else now)

    async def _wait_for_room(
        self, run: RunState, sender: Sender, enter: Callable[[RunState], object]
    ) -> object:
        refusal = None if run.tenant is None else self._refusal(run, sender)
        sender.raise_unless_it_may_wait(refusal or "bytes")
        # A sender holds its payload while it waits, so a thousand of them would escape the bound.
        if sender.can_refuse and self._senders.bytes + run.bytes > self._limits.bytes:
            raise too_many_bytes()
        async with sender.while_full():
            return await self._senders.wait(run, sender, enter)

    def _accept(self, run: RunState, now: float | None = None) -> RunRef:
        now = self._clock() if now is None else now
        if (original := self.scheduler.accept(run, now)) is not None:
            self.counters.count_duplicate(run)
            return self.table.runs.get(original, original)
        self.counters.accepted += 1
        run = run.joined or run
        if self._drain_deadline is not None:
            self.scheduler.stop_gathering(run, now)
        return run

    def _reserve(self, run: RunState) -> None:
        self._limits = self._limits._replace(runs=self._limits.runs - 1)

    def _stopping(self, run: RunState) -> None:
        self._attempts[run].stop(run.stop or SHUTDOWN)

    def _woken(self, run: RunState) -> None:
        if (on_news := self._attempts[run].on_news) is not None:
            on_news()

    def _start_undoing_what_is_left(self, now: float) -> bool:
        """A drain drops the runs that still wait, but first undoes their steps."""
        left = self.table.open_runs()
        roots = [r for r in left if (r.has_undo or r.open_children) and r.ending is None]
        for run in roots:
            self.scheduler.cancel(run, SHUTDOWN, now)
        if roots:
            logger.warning("cancelled %d runs that were waiting, to undo their steps", len(roots))
            self.changed()
        return bool(roots)

    def _ended(self, run: RunState) -> None:
        if run.state in FINAL:  # a run that has only joined a batch is not counted
            self.counters.count_end(run, run.state, run.note)
        if self.awaited and (ended := self.awaited.pop(run, None)) is not None:
            ended.set()

    def _close(self) -> None:
        self.closed = True
        self._senders.refuse_closed(everyone=True)
        self._pacer.held.unpark_all()

    def _drop_what_is_left(self) -> None:
        left, now = self.table.open_runs(), self._clock()
        suspended = [run.id for run in left if run.state == SUSPENDED]
        not_undone = [run.id for run in left if run.has_undo]
        for run in reversed(left):
            self.scheduler.abandon(run, SHUTDOWN, now)
        self.changed()
        if not_undone:
            logger.error("the steps of these runs were not undone: %s", ", ".join(not_undone[:100]))
        if left:
            dropped = sum(run.size for run in left)
            logger.warning("cancelled: dropped %d accepted triggers that were waiting", dropped)
        if suspended:
            logger.warning("of those, these runs were suspended: %s", ", ".join(suspended[:100]))


@attrs.define(eq=False)
class _Waiting:
    task: trio.lowlevel.Task
    run: RunState
    sender: Sender
    enter: Callable[[RunState], object]
    result: object = None
    refused: bool = False


class _WaitingSenders:
    """Lets senders in by order of arrival, so that a fast one cannot starve the others.

    A sender's run enters at the moment that there is room, before its task wakes. So nobody can
    take the room in between, and a cancelled sender's run has not entered.
    """

    def __init__(
        self, refusal: Callable[[RunState, Sender], Refusal | None], on_leaving: Callable[[], None]
    ) -> None:
        self._on_leaving = on_leaving
        self.waiting: dict[_Waiting, None] = {}
        self.bytes = 0
        self._refusal = refusal

    async def wait(
        self, run: RunState, sender: Sender, enter: Callable[[RunState], object]
    ) -> object:
        """Gives what ``enter(run)`` returned."""
        waiting = _Waiting(trio.lowlevel.current_task(), run, sender, enter)
        self.waiting[waiting] = None
        self.bytes += run.bytes

        def abort(_: object) -> trio.lowlevel.Abort:
            self._remove(waiting)
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            with sender.waiting():
                await trio.lowlevel.wait_task_rescheduled(abort)
        except BaseException:
            self._on_leaving()  # it may have been holding up smaller runs
            raise
        if waiting.refused:
            raise IntakeClosed
        return waiting.result

    def let_in(self) -> None:
        while (waiting := self._next_that_fits()) is not None:
            waiting.result = waiting.enter(waiting.run)
            self._wake(waiting)

    def is_short_of_bytes(self) -> bool:
        """Whether a large run is waiting, which smaller ones must not keep passing."""
        first = next(iter(self.waiting))
        return first.run.not_before is None and self._refusal(first.run, first.sender) == "bytes"

    def refuse_closed(self, *, everyone: bool = False) -> None:
        for waiting in [each for each in self.waiting if everyone or each.sender.closed]:
            waiting.refused = True
            self._wake(waiting)

    def _next_that_fits(self) -> _Waiting | None:
        for waiting in self.waiting:
            refusal = self._refusal(waiting.run, waiting.sender)
            if refusal is None:
                return waiting
            # A full tenant, or a full schedule of delayed runs, holds up nobody else.
            if refusal != "tenant" and waiting.run.not_before is None:
                break
        return None

    def _wake(self, waiting: _Waiting) -> None:
        self._remove(waiting)
        trio.lowlevel.reschedule(waiting.task)

    def _remove(self, waiting: _Waiting) -> None:
        del self.waiting[waiting]
        self.bytes -= waiting.run.bytes
