"""Sleep until a wall clock shows a given time.

Trio's clock stops during a suspend and ignores corrections, so the wall clock must be read again
and again. However many tasks wait on one clock, only one of them, the lookout, does that. The rest
are parked until it wakes them, and it hands over the job when it leaves.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from datetime import datetime

import trio
from trio.lowlevel import ParkingLot, RunVar, Task

WallClock = Callable[[], datetime]

LOOK_EVERY_SECONDS = 15.0

_rooms = RunVar[dict[int, "_WaitingRoom"]]("rooms by the id of their clock")


async def sleep_until(clock: WallClock, due: int) -> None:
    """Return once ``clock`` has shown Unix time ``due``. Cancellation disturbs no other sleeper."""
    try:
        rooms = _rooms.get()
    except LookupError:
        _rooms.set(rooms := {})
    room = rooms.get(id(clock))
    if room is None:
        room = rooms[id(clock)] = _WaitingRoom(clock)
    room.sleepers += 1
    try:
        await room.wait_until(due)
    finally:
        room.sleepers -= 1
        if not room.sleepers:
            del rooms[id(clock)]


class _WaitingRoom:
    def __init__(self, clock: WallClock) -> None:
        self.sleepers = 0
        self._clock = clock
        self._parked: dict[int, ParkingLot] = {}
        self._dues: list[int] = []  # the keys of `_parked`, in order
        self._lookout: Task | None = None
        self._nap = trio.CancelScope()

    async def wait_until(self, due: int) -> None:
        me = trio.lowlevel.current_task()
        try:
            if self._lookout is None:
                self._lookout = me
            else:
                await self._park(due)
            if self._lookout is me:
                await self._keep_watch(due)
        finally:
            if self._lookout is me:
                self._hand_over()

    async def _park(self, due: int) -> None:
        lot = self._parked.get(due)
        if lot is None:
            deadline = trio.current_time() + (due - self._clock().timestamp())
            self._nap.deadline = min(self._nap.deadline, deadline)
            lot = self._parked[due] = ParkingLot()
            insort(self._dues, due)
        try:
            await lot.park()
        finally:
            if not lot and self._parked.get(due) is lot:
                del self._parked[due], self._dues[bisect_left(self._dues, due)]

    async def _keep_watch(self, due: int) -> None:
        while True:
            now = self._clock().timestamp()
            while self._dues and self._dues[0] <= now:
                self._parked.pop(self._dues.pop(0)).unpark_all()
            if due <= now:
                return
            wake_at = min(due, *self._dues[:1], now + LOOK_EVERY_SECONDS)
            with trio.move_on_at(trio.current_time() + (wake_at - now)) as self._nap:
                await trio.sleep_forever()

    def _hand_over(self) -> None:
        self._lookout = None
        # The sleeper with the longest wait, so that the job changes hands seldom. A lot is empty
        # if its sleepers were cancelled and have yet to run.
        while self._dues and self._lookout is None:
            if woken := self._parked[self._dues[-1]].unpark():
                self._lookout = woken[0]
            else:
                del self._parked[self._dues.pop()]
