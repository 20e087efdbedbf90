"""Triggers from the host application."""

from typing import Any

import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from .delivery import Deliver
from .source import EventSource


class ChannelSource(EventSource):
    """Turns what arrives on a channel into triggers, and ends when the channel does.

    A ``TriggerEvent`` passes as it is; anything else becomes the payload of one. The channel is
    left open, and an item that was taken but not accepted goes first in the next run.
    """

    def __init__(self, name: str, receive_channel: trio.abc.ReceiveChannel[Any]) -> None:
        self.name = name
        self._channel = receive_channel
        self._in_hand: TriggerEvent | None = None

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        task_status.started()
        while True:
            if self._in_hand is None:
                try:
                    item = await self._receive()
                except trio.EndOfChannel:
                    return
                is_trigger = isinstance(item, TriggerEvent)
                self._in_hand = item if is_trigger else TriggerEvent(self.name, item)
            assert self._in_hand is not None
            try:
                await deliver(self._in_hand)
            except AmbientError as error:
                if error.code == "store.not_json":  # it would be refused in every later run too
                    self._in_hand = None
                raise
            self._in_hand = None

    async def _receive(self) -> Any:
        # `deliver` already lets other tasks run, so a waiting item need not cost a second turn.
        if isinstance(self._channel, trio.MemoryReceiveChannel):
            try:
                return self._channel.receive_nowait()
            except trio.WouldBlock:
                pass
        return await self._channel.receive()
