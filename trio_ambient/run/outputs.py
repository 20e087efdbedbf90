"""What runs tell the host application."""

import logging

import attrs
import trio

from ..events import Event, TriggerEvent
from ..queue.states import Outcome

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen
class RunOutput:
    """Either one event of a run, or the end of an attempt.

    Attributes:
        trigger: The run's trigger, or the newest of its batch.
        event: What the run emitted, or ``None`` at the end of an attempt.
        error: What a failed attempt raised.
        attempt: Its number, from 1.
        outcome: How the attempt ended, or ``None`` for an event.
        run_id: The run's id.
    """

    trigger: TriggerEvent
    event: Event | None = None
    error: BaseException | None = None
    attempt: int = 1
    outcome: Outcome | None = None
    run_id: str = ""


class Outputs:
    """The sending end of ``take_output``. With no reader, outputs are discarded."""

    def __init__(self) -> None:
        self._channel: trio.MemorySendChannel[RunOutput] | None = None
        self.wanted = False

    def take(self, buffer_size: int) -> trio.MemoryReceiveChannel[RunOutput]:
        self.close()
        self._channel, receive = trio.open_memory_channel[RunOutput](buffer_size)
        self.wanted = True
        return receive

    def offer(self, output: RunOutput) -> bool:
        """Send without waiting. False if the reader is behind."""
        try:
            if self._channel is not None:
                self._channel.send_nowait(output)
        except trio.WouldBlock:
            return False
        except trio.BrokenResourceError:
            self.close()
        return True

    async def send(self, output: RunOutput) -> None:
        if self._channel is None:
            await trio.lowlevel.checkpoint()
            return
        try:
            await self._channel.send(output)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            logger.debug("an output was discarded: its channel is closed")

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None
        self.wanted = False
