"""Triggers from the host application."""

import logging
from typing import Any

import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from .delivery import Deliver
from .source import EventSource

logger = logging.getLogger("trio_ambient.triggers")


class ChannelSource(EventSource):
    """Turns what arrives on a channel into triggers, and ends when the channel does.

    A ``TriggerEvent`` passes as it is; anything else becomes the payload of one. The channel is
    left open. If a stop comes while an item waits for room, that one is logged and kept in
    ``undelivered``, and goes first in the next run unless you set that to ``None``. An item
    that a store cannot hold as JSON is logged and passed over.

    Args:
        name: The ``source`` of the triggers that it makes.
        receive_channel: Where the items come from.
    """

    def __init__(self, name: str, receive_channel: trio.abc.ReceiveChannel[Any]) -> None:
        self.name = name
        self.undelivered: TriggerEvent | None = None
        self._channel = receive_channel

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        task_status.started()
        try:
            while True:
                item = self.undelivered or await self._receive()
                trigger = item if isinstance(item, TriggerEvent) else TriggerEvent(self.name, item)
                self.undelivered = trigger
                try:
                    await deliver(trigger)
                except AmbientError as error:
                    if error.code != "store.not_json":
                        raise
                    logger.error("%r dropped an item: %s", self.name, error)
                self.undelivered = None
        except trio.EndOfChannel:
            return
        finally:
            if self.undelivered is not None:
                logger.warning("%r stopped with %r undelivered", self.name, self.undelivered.id)

    async def _receive(self) -> Any:
        # `deliver` already lets other tasks run, so a waiting item need not cost a second turn.
        if isinstance(self._channel, trio.MemoryReceiveChannel):
            try:
                return self._channel.receive_nowait()
            except trio.WouldBlock:
                pass
        return await self._channel.receive()
