"""Sleep until a wall clock shows a given time.

Trio's clock stops during a suspend and ignores corrections, so the wall clock must be read again
and again. However many tasks wait on one clock, only one of them, the leader, does that. The rest
are parked until it wakes them. When the leader returns or is cancelled, another task takes over.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from datetime import datetime

import attrs
import trio
from trio.lowlevel import ParkingLot, RunVar, Task

WallClock = Callable[[], datetime]

READ_CLOCK_SECONDS = 15.0  # no system tells us of a suspend or a correction portably

# A clock that steps back is waited for, so that no tick repeats. One that steps back further than
# this was wrong before, and waiting for it could silence a schedule for years.
CLOCK_SLIP_SECONDS = 86_400

# Trio runs every ready task before any new one. So if thousands of triggers woke at once, all would
# be queued before the first run started, and the median tick would be as late as the last
# (`benchmarks/` measures this as "cron"). They wake a few in each scheduler turn instead, for a
# second at most. Only latency depends on this.
_WAKE_PER_TURN = 4
_STAGGER_SECONDS = 1.0

_timers = RunVar[dict[int, "_SharedTimer"]]("timers by the id of their clock")


async def sleep_until(clock: WallClock, due: int) -> float:
    """Wait until ``clock`` shows Unix time ``due``, and give the reading that showed it.

    A task that wakes after others so gets the same reading, and is no later for having waited.
    If the clock steps back by over ``CLOCK_SLIP_SECONDS``, every sleeper returns early.
    Cancellation disturbs no other sleeper.
    """
    try:
        timers = _timers.get()
    except LookupError:
        _timers.set(timers := {})
    timer = timers.get(id(clock))
    if timer is None:
        timer = timers[id(clock)] = _SharedTimer(clock)
    timer.sleepers += 1
    try:
        return await timer.wait_until(due)
    finally:
        timer.sleepers -= 1
        if not timer.sleepers:
            del timers[id(clock)]


@attrs.define
class _Sleepers:
    """The tasks that wait for one time."""

    lot: ParkingLot = attrs.Factory(ParkingLot)
    noticed_at: float | None = None  # the first reading of the clock at or after that time


class _SharedTimer:
    def __init__(self, clock: WallClock) -> None:
        self.sleepers = 0
        self._clock = clock
        self._parked: dict[int, _Sleepers] = {}
        self._due_times: list[int] = []  # the keys of `_parked`, in order
        self._latest_reading = 0.0
        self._leader: Task | None = None
        self._leader_sleep = trio.CancelScope()

    async def wait_until(self, due: int) -> float:
        me = trio.lowlevel.current_task()
        try:
            if self._leader is None:
                self._leader = me
            elif (noticed_at := await self._park(due)) is not None:
                return noticed_at
            return await self._lead(due)
        finally:
            if self._leader is me:
                self._choose_next_leader()

    def _read_clock(self) -> float:
        now = self._clock().timestamp()
        self._latest_reading = max(self._latest_reading, now)
        return now

    async def _park(self, due: int) -> float | None:
        """Gives ``None`` if this task was woken early, to lead."""
        sleepers = self._parked.get(due)
        if sleepers is None:
            # The leader may be asleep until later than this task is due.
            deadline = trio.current_time() + (due - self._read_clock())
            self._leader_sleep.deadline = min(self._leader_sleep.deadline, deadline)
            sleepers = self._parked[due] = _Sleepers()
            insort(self._due_times, due)
        try:
            await sleepers.lot.park()
        finally:
            if not sleepers.lot and self._parked.get(due) is sleepers:
                del self._parked[due], self._due_times[bisect_left(self._due_times, due)]
        return sleepers.noticed_at

    async def _lead(self, due: int) -> float:
        while True:
            now = self._read_clock()
            if now < self._latest_reading - CLOCK_SLIP_SECONDS:
                self._latest_reading = now
                while self._due_times:
                    sleepers = self._parked.pop(self._due_times.pop())
                    sleepers.noticed_at = now
                    sleepers.lot.unpark_all()
                return now
            if self._due_times and self._due_times[0] <= now:
                await self._wake_those_due(now)
                if due > now:
                    continue  # waking took time
            if due <= now:
                return now
            wake_at = min(due, *self._due_times[:1], now + READ_CLOCK_SECONDS)
            with trio.move_on_at(trio.current_time() + (wake_at - now)) as self._leader_sleep:
                await trio.sleep_forever()

    async def _wake_those_due(self, now: float) -> None:
        stagger_until = trio.current_time() + _STAGGER_SECONDS
        while self._due_times and self._due_times[0] <= now:
            sleepers = self._parked[self._due_times[0]]
            sleepers.noticed_at = sleepers.noticed_at or now
            if len(sleepers.lot) > _WAKE_PER_TURN and trio.current_time() < stagger_until:
                sleepers.lot.unpark(count=_WAKE_PER_TURN)
                await trio.lowlevel.checkpoint()
            else:
                self._parked.pop(self._due_times.pop(0)).lot.unpark_all()

    def _choose_next_leader(self) -> None:
        self._leader = None
        # Choose the task with the longest wait, so that the leader changes seldom. A parking lot
        # can be empty: its tasks were cancelled, and have not yet run their `finally`.
        while self._due_times and self._leader is None:
            if woken := self._parked[self._due_times[-1]].lot.unpark():
                self._leader = woken[0]
            else:
                del self._parked[self._due_times.pop()]
