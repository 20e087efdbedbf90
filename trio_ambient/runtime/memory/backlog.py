"""A ``Backlog`` in memory: at most once."""

import itertools
import logging
import math
from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ...errors import IntakeClosed
from ...triggers.delivery import Commit
from ..flow import Drop, Flow
from ..job import Ending, Job, Outcome, Stop
from ..statistics import Tally
from .room import Room
from .schedule import Schedule

logger = logging.getLogger("trio_ambient.runtime")


class MemoryBacklog:
    durable = False

    def __init__(self, flow: Flow, tally: Tally, max_pending: int, max_remembered: int) -> None:
        self._flow = flow
        self._tally = tally
        self._room = Room(max_pending, tally)
        self._schedule = Schedule()
        self._remembered: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._max_remembered = max_remembered
        self._recent_starts: deque[float] = deque()  # within the throttle's window
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._finished = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._room.close()
            self._finished = True
            if dropped := self._tally.pending:
                self._tally.pending = 0
                self._tally.cancelled += dropped
                logger.warning("cancelled: dropped %d accepted triggers that were waiting", dropped)

    async def put(self, job: Job, commit: Commit | None) -> None:
        if self._room.closed:
            raise IntakeClosed
        if commit is None and (self._room.free > 0 or self._needs_no_room(job)):
            self._accept(job)
            return
        await self._room.reserve()
        try:
            if commit is not None:
                await commit()
            if self._finished:
                raise IntakeClosed
            self._accept(job)
        finally:
            self._room.unreserve()

    async def wait_for_work(self) -> int:
        while True:
            now = trio.current_time()
            look_again = self._schedule.wake(now)
            if ready := len(self._schedule.ready):
                allowance, look_again = self._throttle(now)
                if allowance > 0:
                    return int(min(ready, allowance))
            elif self._finished and not self._tally.pending and not self._tally.running:
                return 0
            if look_again == math.inf:
                await self._dispatcher.park()
            else:
                with trio.move_on_at(look_again):
                    await self._dispatcher.park()

    async def claim(self, limit: int) -> list[Job]:
        return list(itertools.islice(iter(self.claim_nowait, None), limit))

    def claim_nowait(self) -> Job | None:
        if self._schedule.asleep:
            self._schedule.wake(trio.current_time())
        if not self._schedule.ready:
            return None
        if self._flow.throttle:
            if self._throttle(now := trio.current_time())[0] <= 0:
                return None
            self._recent_starts.append(now)
        job = self._schedule.ready.popitem(last=False)[0]
        job.attempt += 1
        job.claimed = True
        self._tally.pending -= 1
        self._tally.running += 1
        self._room.hand_out()
        return job

    def settle(self, job: Job, ending: Ending) -> None:
        job.claimed = False
        if ending.retry_in is not None:
            self._tally.running -= 1
            self._tally.pending += 1
            self._schedule.sleep_until(job, trio.current_time() + ending.retry_in)
        else:
            self._tally.count_ending(job, ending)
            if job.key is not None or job.session is not None:
                self._schedule.remove(job)
            if ending.outcome is Outcome.FAILED and job.rerun_failed:
                self._remembered.pop((job.trigger.source, job.trigger.id), None)
        self._wake_dispatcher()

    def drain(self) -> None:
        self._room.close()
        self._schedule.end_bursts()
        self._wake_dispatcher()

    def finish(self) -> None:
        self._finished = True
        self._wake_dispatcher()

    def _accept(self, job: Job) -> None:
        identity = (job.trigger.source, job.trigger.id)
        if identity in self._remembered:
            self._tally.count_duplicate(job)
            return
        self._remembered[identity] = None
        if len(self._remembered) > self._max_remembered:
            self._remembered.popitem(last=False)
        if job.key is None and job.session is None:
            self._schedule.ready[job] = None
        elif job.key is None or not self._flow.compares_triggers:
            self._schedule.add(job)
        elif not self._admit(job, job.key):
            return
        self._tally.accepted += 1
        self._tally.pending += 1
        self._wake_dispatcher()

    def _admit(self, job: Job, key: str) -> bool:
        admission = self._flow.admit(self._schedule.state_of(key), trio.current_time())
        if admission.skip:
            self._tally.count_skipped(job)
            return False
        line = self._schedule.line_of(key)
        if admission.cancel_running:
            line[0].stop(Stop.REPLACED)
        if admission.drop is not Drop.NONE:
            dropped = [line[-1]] if admission.drop is Drop.NEWEST else list(line)
            dropped = [other for other in dropped if not other.claimed]
            for other in dropped:
                self._schedule.remove(other)
            self._tally.pending -= len(dropped)
            self._tally.count_merged(job, [other.trigger.id for other in dropped])
        self._schedule.add(job, None if self._room.closed else admission.burst)
        return True

    def _needs_no_room(self, job: Job) -> bool:
        if (job.trigger.source, job.trigger.id) in self._remembered:
            return True
        if job.key is None:
            return False
        admission = self._flow.admit(self._schedule.state_of(job.key), trio.current_time())
        return admission.skip or admission.drop is not Drop.NONE

    def _throttle(self, now: float) -> tuple[float, float]:
        """How many may start now, and when one more may."""
        throttle, starts = self._flow.throttle, self._recent_starts
        if throttle is None:
            return math.inf, math.inf
        while starts and starts[0] + throttle.per <= now:
            starts.popleft()
        return throttle.runs - len(starts), (starts[0] + throttle.per if starts else now)

    def _wake_dispatcher(self) -> None:
        if self._dispatcher:
            self._dispatcher.unpark_all()
