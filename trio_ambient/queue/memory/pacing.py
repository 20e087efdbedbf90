"""Lets finishing work go ahead of taking more requests in.

One scheduler turn can read a request from every connection, but starts only one run for each slot.
So under load the queue would fill, however quick the runs are, and every trigger would wait behind
it. While runs end every few turns, a request waits for one of them instead. A burst that meets
slow runs is not held back: that is what the queue is for.
"""

import trio
from trio.lowlevel import ParkingLot, checkpoint

SHORT_QUEUE = 8  # runs. Nothing is held until more than these are pending

# Together, these bound a hold to about a second, and the payloads held to 4 MiB.
_MAX_HELD = 64
_MAX_BYTES_EACH = 2**16
_QUICK_SECONDS = 0.015  # between one run's end and the next, on average

_QUICK_TURNS = 6  # even an agent that answers at once takes a few


class Pacer:
    def __init__(self) -> None:
        self.held = ParkingLot()
        self._watcher = ParkingLot()
        self._runs_ended = 0

    async def hold(self, size: int) -> None:
        if len(self.held) < _MAX_HELD and size <= _MAX_BYTES_EACH:
            self._watcher.unpark_all()
            await self.held.park()

    def run_ended(self) -> None:
        self._runs_ended += 1
        self.held.unpark()

    async def watch(self) -> None:
        """Lets everyone go once runs stop ending quickly."""
        try:
            while True:
                if not self.held:
                    await self._watcher.park()
                self._runs_ended, began = 0, trio.current_time()
                for _ in range(_QUICK_TURNS):
                    await checkpoint()
                if trio.current_time() - began >= self._runs_ended * _QUICK_SECONDS:
                    self.held.unpark_all()
        finally:
            self.held.unpark_all()
