"""The channel behind ``Runner.run``."""

from collections.abc import Awaitable, Callable

import trio

from .._containment import run_contained
from .._nursery import unwrap
from ..events import Event
from .turn import Emit


class EventStream(trio.abc.ReceiveChannel[Event]):
    """Carries a turn's events to a reader in another task, then the turn's error, if any."""

    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel[Event](0)
        self._turn = trio.CancelScope()
        self._error: BaseException | None = None

    async def feed(self, take_turn: Callable[[Emit], Awaitable[None]]) -> None:
        with self._send:
            try:
                await run_contained(self._turn, take_turn, self._send.send)
            except Exception as error:
                self._error = unwrap(error)
        try:
            await trio.sleep_forever()
        finally:
            # The reader has left. An error that it never saw leaves through the nursery instead.
            self._raise_unseen_error()

    async def receive(self) -> Event:
        try:
            return await self._receive.receive()
        except trio.EndOfChannel:
            pass
        self._raise_unseen_error()
        raise trio.EndOfChannel

    async def aclose(self) -> None:
        self._turn.cancel()
        await trio.lowlevel.checkpoint()

    def _raise_unseen_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
