"""The channel behind ``EventSource.subscribe``."""

import logging
from collections import deque
from typing import Self

import trio

from ..errors import IntakeClosed
from ..events import TriggerEvent
from .delivery import Commit

logger = logging.getLogger("trio_ambient.triggers")

BUFFER_SIZE = 256


class Subscription(trio.abc.ReceiveChannel[TriggerEvent]):
    """A bounded buffer that, unlike a memory channel, can wait for its reader to be waiting."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._buffer: deque[TriggerEvent] = deque()
        self._readers = trio.lowlevel.ParkingLot()
        self._senders = trio.lowlevel.ParkingLot()
        self._committing = trio.StrictFIFOLock()
        self._ended = False

    async def deliver(self, trigger: TriggerEvent, *, commit: Commit | None = None) -> None:
        if commit is None:
            await trio.lowlevel.checkpoint()
            while len(self._buffer) >= BUFFER_SIZE and not self._ended:
                await self._senders.park()
            self._refuse_if_ended()
            self._hand_over(trigger)
            return
        async with self._committing:
            # A cursor must not run ahead of the reader.
            while not self._readers and not self._ended:
                await self._senders.park()
            self._refuse_if_ended()
            await commit()
            self._hand_over(trigger)

    async def receive(self) -> TriggerEvent:
        await trio.lowlevel.checkpoint()
        self._senders.unpark_all()
        while not self._buffer:
            if self._ended:
                raise trio.EndOfChannel
            self._senders.unpark_all()
            await self._readers.park()
        return self._buffer.popleft()

    def end(self) -> None:
        """Take no more triggers. What is buffered can still be read."""
        self._ended = True
        self._readers.unpark_all()
        self._senders.unpark_all()

    async def aclose(self) -> None:
        self.end()
        await trio.lowlevel.checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.end()
        if self._buffer:
            logger.warning("%r: dropped %d unread triggers", self._source_name, len(self._buffer))
            self._buffer.clear()

    def _refuse_if_ended(self) -> None:
        if self._ended:
            raise IntakeClosed

    def _hand_over(self, trigger: TriggerEvent) -> None:
        self._buffer.append(trigger)
        self._readers.unpark_all()
