"""Starts one task for each ready trigger, as slots come free."""

from collections.abc import Awaitable, Callable

import trio

from .job import Job
from .queue import Backlog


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
    """Waits for work first and for a slot second, so that an idle agent holds no slot."""

    def __init__(
        self,
        backlog: Backlog,
        limiter: trio.CapacityLimiter,
        gate: Gate,
        attempt: Callable[[Job], Awaitable[None]],
    ) -> None:
        self._backlog = backlog
        self._limiter = limiter
        self._gate = gate
        self._attempt = attempt
        self._claiming = trio.CancelScope()

    async def run(self) -> None:
        """Return when no work is left and every run has ended. Cancelling cancels every run."""
        async with trio.open_nursery() as runs:
            with self._claiming:
                while ready := await self._backlog.wait_for_work():
                    if self._gate.paused:
                        await self._gate.wait()
                    else:
                        await self._start_runs(runs, ready)

    def stop_claiming(self) -> None:
        self._claiming.cancel()

    async def _start_runs(self, runs: trio.Nursery, ready: int) -> None:
        slots = [await self._take_slot()]
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._gate.paused:  # it was closed while we waited
                return
            for _ in range(int(min(ready - 1, self._limiter.available_tokens))):
                slots.append(slot := object())
                self._limiter.acquire_on_behalf_of_nowait(slot)
            for job in await self._backlog.claim(len(slots)):
                runs.start_soon(self._run_in_slot, job, slots.pop(), name="ambient run")
        finally:
            for slot in slots:
                self._limiter.release_on_behalf_of(slot)

    async def _take_slot(self) -> object:
        slot = object()
        if self._limiter.available_tokens > 0:
            self._limiter.acquire_on_behalf_of_nowait(slot)
        else:
            await self._limiter.acquire_on_behalf_of(slot)
        return slot

    async def _run_in_slot(self, job: Job, slot: object) -> None:
        try:
            await self._attempt(job)
        finally:
            self._limiter.release_on_behalf_of(slot)
