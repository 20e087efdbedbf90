"""The bound on waiting triggers."""

import trio

from ...errors import IntakeClosed
from ..statistics import Tally


class Room:
    """Hands free places to senders in order of arrival, so that a fast one cannot starve others."""

    def __init__(self, size: int, tally: Tally) -> None:
        self._size = size
        self._tally = tally
        self._reserved = 0
        self._senders = trio.lowlevel.ParkingLot()
        self.closed = False

    @property
    def free(self) -> int:
        return self._size - self._tally.pending - self._reserved

    async def reserve(self) -> None:
        """Hold a place until ``unreserve``. If cancelled, holds none."""
        if self.free > 0:
            self._reserved += 1
        else:
            await self._senders.park()
        if self.closed:
            raise IntakeClosed

    def unreserve(self) -> None:
        self._reserved -= 1
        self.hand_out()

    def hand_out(self) -> None:
        if self._senders and (free := self.free) > 0:
            self._reserved += len(self._senders.unpark(count=free))

    def close(self) -> None:
        self.closed = True
        self._senders.unpark_all()
