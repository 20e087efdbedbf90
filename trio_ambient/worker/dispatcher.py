"""Gives each ready run a slot, as the limiter allows.

A slot is a task with a token of the limiter. It makes one attempt after another, and ends as soon
as none is ready.
"""

from contextvars import Context

import trio

from .._containment import in_own_task
from .._nursery import open_plain_nursery
from ..queue.interface import Attempt, Consumer
from .attempts import Attempts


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
        consumer: Consumer,
        limit: int | trio.CapacityLimiter,
        gate: Gate,
        attempts: Attempts,
        context: Context,
    ) -> None:
        self._consumer = consumer
        self._limiter = trio.CapacityLimiter(limit) if isinstance(limit, int) else limit
        self._is_shared = self._limiter is limit
        self._gate = gate
        self._attempts = attempts
        self._context = context  # every attempt starts from a copy of this
        self._claiming = trio.CancelScope()

    async def run(self) -> None:
        """Return when no work is left and every run has ended. Cancelling cancels every run."""
        async with open_plain_nursery() as slots:
            with self._claiming:
                while ready := await self._consumer.wait_for_work():
                    if self._gate.paused:
                        await self._gate.wait()
                    else:
                        await self._fill_slots(slots, ready)

    def stop_claiming(self) -> None:
        self._claiming.cancel()

    async def _fill_slots(self, slots: trio.Nursery, ready: int) -> None:
        await self._limiter.acquire_on_behalf_of(token := object())
        tokens = [token]
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._gate.paused:  # it was closed while we waited
                return
            for _ in range(int(min(ready - 1, self._limiter.available_tokens))):
                tokens.append(token := object())
                self._limiter.acquire_on_behalf_of_nowait(token)
            for attempt in await self._consumer.claim(len(tokens)):
                self._context.run(self._start_slot, slots, attempt, tokens.pop())
        finally:
            for token in tokens:
                self._limiter.release_on_behalf_of(token)

    def _start_slot(self, slots: trio.Nursery, attempt: Attempt, token: object) -> None:
        slots.start_soon(self._hold_slot, attempt, token, name="ambient slot")

    async def _hold_slot(self, first: Attempt, token: object) -> None:
        try:
            await in_own_task(self._work, first, name="ambient run")
        finally:
            self._limiter.release_on_behalf_of(token)

    async def _work(self, attempt: Attempt | None) -> None:
        task = trio.lowlevel.current_task()
        while attempt is not None:
            is_task_sound = await self._attempts.perform(attempt)
            if not is_task_sound or self._is_shared:  # others may be waiting for a shared token
                return
            # The next run must not see this one's context variables. A task's new context applies
            # from its next checkpoint.
            task.context = self._context.copy()
            await trio.lowlevel.checkpoint()
            attempt = None if self._gate.paused else self._consumer.claim_nowait()
