"""Triggers from the host application."""

import logging
from contextlib import suppress
from typing import Any

import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from ..run.intake import Intake
from .delivery import Deliver, deliver_or_dead_letter
from .source import EventSource

logger = logging.getLogger("trio_ambient.triggers")


class ChannelSource(EventSource):
    """Turns what arrives on a channel into triggers, and ends when the channel does.

    A ``TriggerEvent`` passes as it is; anything else becomes the payload of one. The channel is
    left open. If a stop comes while an item waits for room, that one is logged and kept in
    ``undelivered``, and goes first in the next run unless you set that to ``None``. A store keeps
    items as JSON, so a ``datetime`` arrives as text. What cannot be JSON is logged and passed over.

    Args:
        name: The ``source`` of the triggers that it makes.
        receive_channel: Where the items come from.
    """

    def __init__(self, name: str, receive_channel: trio.abc.ReceiveChannel[Any]) -> None:
        self.name = name
        self._channel = receive_channel
        self._taken: list[TriggerEvent] = []  # out of the channel, and not yet accepted
        self._is_running = self._is_receiving = False
        self._ran_dry = trio.lowlevel.ParkingLot()  # `drain_all` waits here

    @property
    def undelivered(self) -> TriggerEvent | None:
        """The item that was waiting for room when the source was stopped."""
        return self._taken[0] if self._taken else None

    @undelivered.setter
    def undelivered(self, trigger: TriggerEvent | None) -> None:
        self._taken[:1] = [] if trigger is None else [trigger]

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        task_status.started()
        self._is_running = True
        try:
            while True:
                await trio.lowlevel.checkpoint_if_cancelled()
                if not self._taken:
                    self._take_buffered(deliver.room if isinstance(deliver, Intake) else 1)
                if not self._taken:
                    await self._wait_for_item()
                await self._deliver_taken(deliver)
        except trio.EndOfChannel:
            return
        finally:
            self._is_running = False
            self._ran_dry.unpark_all()
            for trigger in self._taken:
                logger.warning("%r stopped with %r undelivered", self.name, trigger.id)

    def _take_buffered(self, most: int) -> None:
        if isinstance(self._channel, trio.MemoryReceiveChannel):
            with suppress(trio.WouldBlock, trio.EndOfChannel):  # `receive` will say which
                for _ in range(max(most, 1)):
                    self._take(self._channel.receive_nowait())

    async def _wait_for_item(self) -> None:
        self._is_receiving = True
        self._ran_dry.unpark_all()
        try:
            self._take(await self._channel.receive())
        finally:
            self._is_receiving = False

    def _take(self, item: object) -> None:
        self._taken.append(
            item if isinstance(item, TriggerEvent) else TriggerEvent(self.name, item)
        )

    async def _deliver_taken(self, deliver: Deliver) -> None:
        if isinstance(deliver, Intake) and len(self._taken) > 1:
            try:
                del self._taken[: await deliver.deliver_some(self._taken)]
                return
            except AmbientError as error:  # only ever about the first
                if error.code != "store.not_json":
                    raise
        await deliver_or_dead_letter(deliver, self._taken[0])
        del self._taken[0]

    def _is_idle(self) -> bool:
        """Whether nothing that was sent is still on its way to the queue."""
        if self._is_receiving and isinstance(self._channel, trio.MemoryReceiveChannel):
            # If our task no longer waits there, it has been handed an item and has yet to wake.
            return self._channel.statistics().tasks_waiting_receive > 0
        return self._is_receiving or not self._is_running
