"""Gives each ready trigger a slot, as the limiter allows."""

from contextvars import Context

import trio

from .._nursery import open_plain_nursery
from ..queue.interface import Backlog
from .attempt import Attempts
from .job import Job
from .slots import Slots


class Gate:
    """Holds back new runs while paused."""

    def __init__(self) -> None:
        self.paused = False
        self._waiting = trio.lowlevel.ParkingLot()

    def open(self) -> None:
        self.paused = False
        self._waiting.unpark_all()

    async def wait(self) -> None:
        while self.paused:
            await self._waiting.park()


class Dispatcher:
    """Waits for work first and for a token second, so that an idle agent holds no token."""

    def __init__(
        self,
        backlog: Backlog,
        limit: int | trio.CapacityLimiter,
        gate: Gate,
        attempts: Attempts,
        context: Context,
    ) -> None:
        self._context = context
        self._backlog = backlog
        self._limiter = trio.CapacityLimiter(limit) if isinstance(limit, int) else limit
        self._limiter_is_ours = self._limiter is not limit
        self._gate = gate
        self._attempts = attempts
        self._claiming = trio.CancelScope()

    async def run(self) -> None:
        """Return when no work is left and every run has ended. Cancelling cancels every run."""
        async with open_plain_nursery() as runs:
            slots = Slots(runs, self._attempts, self._limiter, self._successor, self._context)
            with self._claiming:
                while ready := await self._backlog.wait_for_work():
                    if self._gate.paused:
                        await self._gate.wait()
                    else:
                        await self._start_runs(slots, ready)
            slots.close()

    def stop_claiming(self) -> None:
        self._claiming.cancel()

    async def _start_runs(self, slots: Slots, ready: int) -> None:
        tokens = [await self._take_token()]
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._gate.paused:  # it was closed while we waited
                return
            for _ in range(int(min(ready - 1, self._limiter.available_tokens))):
                tokens.append(token := object())
                self._limiter.acquire_on_behalf_of_nowait(token)
            for job in await self._backlog.claim(len(tokens)):
                slots.start(job, tokens.pop())
        finally:
            for token in tokens:
                self._limiter.release_on_behalf_of(token)

    async def _take_token(self) -> object:
        token = object()
        if self._limiter.available_tokens > 0:
            self._limiter.acquire_on_behalf_of_nowait(token)
        else:
            await self._limiter.acquire_on_behalf_of(token)
        return token

    def _successor(self) -> Job | None:
        """A job to take over a finished run's token, which saves waking us for it."""
        if self._limiter_is_ours and not self._gate.paused:  # others may wait for a shared one
            return self._backlog.claim_nowait()
        return None
