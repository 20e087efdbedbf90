"""A ``Backlog`` in memory: at most once."""

import itertools
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

import trio

from ..._nursery import open_plain_nursery
from ...errors import IntakeClosed
from ...run.approval import Approval
from ...run.handle import RunHandle
from ...sources.delivery import Commit
from ...usage import Usage
from ...worker.job import Job
from ...worker.worker import worker_name
from ..admission import PendingLimits, Refusal
from ..approvals import ApprovalState, attempt_has_ended
from ..flow import Flow
from ..interface import NOW, Due, Sender, too_many_bytes
from ..ordering import next_change, startable
from ..scheduler import Scheduler
from ..states import FINAL, OPEN, RUNNING, SHUTDOWN, SUSPENDED, Ending, RunState
from ..statistics import Counters
from .directory import MemoryDirectory
from .inspection import MemoryInspection
from .pacing import SHORT_QUEUE, Pacer
from .senders import WaitingSenders
from .table import MemoryTable

logger = logging.getLogger("trio_ambient.runtime")


class MemoryBacklog:
    """Each method reads the clock, calls the scheduler, and then wakes whoever that concerns."""

    durable = False

    def __init__(
        self, name: str, flow: Flow, counters: Counters, limits: PendingLimits, max_remembered: int
    ) -> None:
        self._clock = trio.lowlevel.current_clock().current_time  # half the cost of Trio's function
        self._time = self._clock()  # its latest reading
        self._flow = flow
        self._counters = counters
        self._limits = limits  # less the room that is reserved for senders that are committing
        self._table = MemoryTable(max_remembered, self._stopping, self._ended)
        self._totals = self._table.totals
        self._scheduler = Scheduler(self._table, flow)
        self.directory = MemoryDirectory(
            name, self._table, self._scheduler, self._now, self._changed
        )
        self._senders = WaitingSenders(self._refusal, self._changed)
        self._pacer = Pacer()
        self._has_windows = bool(flow.throttle or flow.budget or flow.tenants)
        self._worker = worker_name()
        self._jobs: dict[RunState, Job] = {}
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._dispatcher_waits = False
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf
        self._drain_deadline: float | None = None
        self._sources_ended = self._closed = False

    @property
    def depth(self) -> int:
        return sum(self._totals.counts[state] for state in OPEN if state != RUNNING)

    def inspection(self) -> MemoryInspection:
        parts = (self._table, self._scheduler, self.directory, self._counters)
        return MemoryInspection(*parts, self._now, self._changed, lambda: self._closed)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._fire_timers, name="ambient timers")
                nursery.start_soon(self._pacer.watch, name="ambient pacer")
                yield
                nursery.cancel_scope.cancel()
        finally:
            self._close()
            self._drop_what_is_left()

    async def pace(self, run: RunState) -> None:
        if self._jobs and self._totals.backlog > SHORT_QUEUE:
            await self._pacer.hold(run.bytes)

    async def put(
        self, run: RunState, sender: Sender, commit: Commit | None = None, due: Due = NOW
    ) -> RunHandle:
        if self._closed:
            raise IntakeClosed
        now = self._now()
        if due is not NOW:
            delay = due.delay if due.at is None else due.at.timestamp() - time.time()
            run.not_before = now + delay if delay and delay > 0 else None
        limits = self._limits.for_own_runs() if sender.is_own_run else self._limits
        refusal = self._scheduler.refusal(run, limits, now)
        if self._senders.waiting and not sender.is_own_run and self._senders.is_short_of_bytes():
            refusal = refusal or "bytes"
        if refusal is None:
            if commit is None:
                handle = self._accept(run, now)
                self._changed()
                if 2 * self._totals.backlog > limits.runs and not sender.can_refuse:
                    # To let runs finish is far cheaper than to wait for room.
                    sender.until_yield = 0
                return handle
            self._reserve(run)
        else:
            self._check_that_it_may_wait(run, sender, refusal)
            if commit is None:
                return cast(RunHandle, await self._senders.wait(run, sender, self._accept))
            await self._senders.wait(run, sender, self._reserve)
        try:
            await commit()
            if self._closed:
                raise IntakeClosed
            return self._accept(run, self._now())
        finally:
            self._limits = self._limits._replace(runs=self._limits.runs + 1)
            self._changed()

    async def wait_for_work(self) -> int:
        while True:
            now = self._now()
            if ready := startable(self._totals, self._flow, now):
                return ready
            if self._sources_ended and not self.has_work_in_hand():
                self._close()
                return 0
            self._dispatcher_waits = True
            if (look_again := next_change(self._totals, self._flow, now)) == math.inf:
                await self._dispatcher.park()
            else:
                with trio.move_on_at(look_again):
                    await self._dispatcher.park()

    async def claim(self, limit: int) -> list[Job]:
        self._now()
        return list(itertools.islice(iter(self.claim_nowait, None), limit))

    def claim_nowait(self) -> Job | None:
        now = self._time  # both callers have just read the clock
        if (run := self._scheduler.start_next(now)) is None:
            return None
        run.worker = self._worker
        self._counters.running += run.size
        job = self._jobs[run] = Job(run, run.attempts)
        if self._has_windows:
            self._table.trim_windows(now)
        self._changed()
        return job

    def settle(self, job: Job, ending: Ending) -> None:
        run = job.run
        del self._jobs[run]
        self._counters.running -= run.size
        if ending.outcome == "cancelled" and ending.note is None:
            run.stop = run.stop or SHUTDOWN  # not requeued, since memory outlives no restart
        self._scheduler.finish_attempt(run, ending, self._now())
        if self._pacer.held:
            self._pacer.run_ended()
        self._changed()

    def spend(self, job: Job, usage: Usage) -> None:
        self._scheduler.spend(job.run, usage, now := self._clock())
        self._table.trim_windows(now)

    async def wait_for_budget(self, job: Job) -> float:
        await trio.lowlevel.checkpoint_if_cancelled()
        return self._scheduler.wait_for_budget(job.run.tenant, self._clock())

    async def request_approval(
        self, job: Job, asked: ApprovalState
    ) -> tuple[Approval, ApprovalState, float]:
        await trio.lowlevel.checkpoint()
        if self._jobs.get(job.run) is not job:
            raise attempt_has_ended()
        state = self._scheduler.request_approval(job.run, asked, now := self._now())
        return self.directory.show(state), state, now

    async def withdraw_approval(self, job: Job, place: str) -> None:
        await trio.lowlevel.checkpoint()
        if job.run.asked:
            self._scheduler.withdraw_approval(job.run, place, self._now())

    def has_work_in_hand(self) -> bool:
        if self._jobs or self._drain_deadline is None:
            return bool(self._jobs or self.depth)
        # A drain does not sit out its timeout for runs that could not start within it.
        self._scheduler.fire_timers(now := self._clock())
        if startable(self._totals, self._flow, now):
            return True
        return (
            bool(self.depth) and next_change(self._totals, self._flow, now) < self._drain_deadline
        )

    def drain(self, deadline: float) -> None:
        self._drain_deadline = deadline
        self._senders.refuse_closed()
        now = self._now()
        for run in self._table.open_runs():
            self._scheduler.stop_gathering(run, now)
        self._changed()

    def finish(self) -> None:
        self._sources_ended = True
        self._changed()

    def _now(self) -> float:
        """The time, once all that was due by then has happened."""
        now = self._time = self._clock()
        if now >= self._totals.next_timer:
            self._scheduler.fire_timers(now)
        return now

    def _changed(self) -> None:
        if self._senders.waiting:
            self._senders.let_in()
        if self._dispatcher_waits:
            self._dispatcher_waits = False
            self._dispatcher.unpark_all()
        if self._totals.next_timer < self._alarm_at:
            self._alarm.deadline = self._alarm_at = self._totals.next_timer

    async def _fire_timers(self) -> None:
        # Not the dispatcher's job: it may be waiting for a slot when a delayed run comes due.
        while True:
            self._alarm_at = self._totals.next_timer
            self._alarm = trio.CancelScope(deadline=self._alarm_at)
            with self._alarm:
                await trio.sleep_forever()
            self._alarm_at = -math.inf
            self._now()
            self._changed()

    def _accept(self, run: RunState, now: float | None = None) -> RunHandle:
        now = self._clock() if now is None else now
        if (original := self._scheduler.accept(run, now)) is not None:
            self._counters.count_duplicate(run)
            return RunHandle(original, self.directory, self._table.runs.get(original))
        self._counters.accepted += 1
        run = run.joined or run
        if self._drain_deadline is not None:
            self._scheduler.stop_gathering(run, now)
        return RunHandle(run.id, self.directory, run)

    def _reserve(self, run: RunState) -> None:
        self._limits = self._limits._replace(runs=self._limits.runs - 1)

    def _refusal(self, run: RunState, sender: Sender) -> Refusal | None:
        return self._scheduler.refusal(run, self._limits, self._clock())

    def _check_that_it_may_wait(self, run: RunState, sender: Sender, refusal: Refusal) -> None:
        sender.raise_unless_it_may_wait(refusal)
        # A sender holds its payload while it waits, so a thousand of them would escape the bound.
        if sender.can_refuse and self._senders.bytes + run.bytes > self._limits.bytes:
            raise too_many_bytes()

    def _stopping(self, run: RunState) -> None:
        self._jobs[run].stop(run.stop or SHUTDOWN)

    def _ended(self, run: RunState) -> None:
        if run.state in FINAL:  # a run that has only joined a batch is not counted
            self._counters.count_end(run, run.state, run.note)
        if self.directory.awaited:
            self.directory.wake_waiters(run)

    def _close(self) -> None:
        self._closed = True
        self._senders.refuse_closed(everyone=True)

    def _drop_what_is_left(self) -> None:
        left, now = self._table.open_runs(), self._clock()
        suspended = [run.id for run in left if run.state == SUSPENDED]
        for run in reversed(left):
            self._scheduler.cancel(run, SHUTDOWN, now)
        if left:
            dropped = sum(run.size for run in left)
            logger.warning("cancelled: dropped %d accepted triggers that were waiting", dropped)
        if suspended:
            logger.warning("of those, these runs were suspended: %s", ", ".join(suspended[:100]))
