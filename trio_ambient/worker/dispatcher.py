"""Gives each ready run a slot, as the limiter allows.

A slot is a task with a token of the limiter. It makes one attempt after another, and ends as soon
as none is ready. An attempt that waits gives the token back, and takes another to go on.
"""

from contextvars import Context

import trio

from .._containment import in_own_task
from .._nursery import open_plain_nursery
from ..queue.interface import Attempt, Consumer
from ..run.parts import active_run
from .attempts import Attempts

MAX_IDLE = 10_000
"""How many of a worker's attempts may wait without a slot. Past that, each keeps its own."""

# A sender in a loop adds a run in each of Trio's turns, before or after a slot looks, and a channel
# adds two in every other turn. With fewer looks most need new tasks, a quarter of their whole cost.
_LOOKS = 3
# One turn can take in a request from every connection. If a slot gave way after each run, however
# quick, the queue would fill and every trigger would wait behind it.
_RUNS_IN_A_ROW, _SECONDS_IN_A_ROW = 32, 0.002
_UNSET = object()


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


class _Slots:
    """A limiter, with counts of the attempts that have given up their token."""

    def __init__(self, limiter: trio.CapacityLimiter) -> None:
        self.limiter = limiter
        self.idle = 0
        self.returning = 0


class _Slot:
    """It is its own token."""

    __slots__ = ("_lock", "_slots", "is_held")

    def __init__(self, slots: _Slots) -> None:
        self.is_held = True
        self._slots = slots
        self._lock: trio.Lock | None = None

    def release(self) -> bool:
        if self._slots.idle >= MAX_IDLE:
            return False
        self._slots.idle += 1
        self.is_held = False
        self._slots.limiter.release_on_behalf_of(self)
        return True

    async def acquire(self) -> None:
        slots = self._slots
        self._lock = self._lock or trio.Lock()
        slots.returning += 1
        try:
            async with self._lock:
                if not self.is_held:
                    await slots.limiter.acquire_on_behalf_of(self)
                    self.is_held = True
                    slots.idle -= 1
        finally:
            slots.returning -= 1

    def close(self) -> None:
        if self.is_held:
            self._slots.limiter.release_on_behalf_of(self)
        else:
            self._slots.idle -= 1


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
        self._slots = _Slots(self._limiter)
        self._gate = gate
        self._attempts = attempts
        self._context = context  # every attempt starts from a copy of this
        self._waiting_for_slot = trio.CancelScope()
        self._looking = 0  # slots that have ended an attempt, and look for the next
        self._latest_to_start: _Slot | None = None

    async def run(self) -> None:
        """Return when no work is left and every run has ended. Cancelling cancels every run."""
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._dispatch, nursery.cancel_scope, name="ambient dispatcher")
            await self._attempts.host.serve(nursery)

    def look_again(self) -> None:
        """What was ready may no longer be for this worker, so stop waiting for a slot for it."""
        self._waiting_for_slot.cancel()

    async def _dispatch(self, done: trio.CancelScope) -> None:
        async with open_plain_nursery() as slots:
            while ready := await self._consumer.wait_for_work():
                if self._gate.paused:
                    await self._gate.wait()
                elif ready <= _LOOKS * self._looking:
                    await trio.lowlevel.checkpoint()  # slots that are between two runs take these
                else:
                    await self._fill_slots(slots, ready)
        done.cancel()

    async def _fill_slots(self, slots: trio.Nursery, ready: int) -> None:
        with trio.CancelScope() as self._waiting_for_slot:
            await self._limiter.acquire_on_behalf_of(token := _Slot(self._slots))
        if self._waiting_for_slot.cancelled_caught:
            return
        tokens = [token]
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._gate.paused:  # it was closed while we waited
                return
            for _ in range(int(min(ready - 1, self._limiter.available_tokens))):
                tokens.append(token := _Slot(self._slots))
                self._limiter.acquire_on_behalf_of_nowait(token)
            for attempt in await self._consumer.claim(len(tokens)):
                self._context.run(self._start_slot, slots, attempt, tokens.pop())
        finally:
            for token in tokens:
                self._limiter.release_on_behalf_of(token)

    def _start_slot(self, slots: trio.Nursery, attempt: Attempt, token: _Slot) -> None:
        slots.start_soon(self._hold_slot, attempt, token, name="ambient slot")

    async def _hold_slot(self, first: Attempt, token: _Slot) -> None:
        try:
            await in_own_task(self._work, first, token, name="ambient run")
        finally:
            token.close()

    async def _work(self, attempt: Attempt | None, slot: _Slot) -> None:
        task, clock = trio.lowlevel.current_task(), trio.lowlevel.current_clock().current_time
        in_a_row, give_way_at = 0, clock() + _SECONDS_IN_A_ROW
        while attempt is not None:
            attempt.slot = self._latest_to_start = slot
            is_task_sound = await self._attempts.perform(attempt, task)
            is_wanted = self._is_shared or self._slots.returning  # others may be waiting for it
            if is_wanted or not (is_task_sound and slot.is_held) or self._gate.paused:
                return
            in_a_row += 1
            if self._latest_to_start is not slot:  # so that attempt itself gave way
                in_a_row, give_way_at = 0, clock() + _SECONDS_IN_A_ROW
            is_early = in_a_row < _RUNS_IN_A_ROW and clock() < give_way_at
            may_go_on = is_early and _is_unchanged(task.context, self._context)
            if may_go_on and (attempt := self._consumer.claim_nowait()):
                continue
            # The next run must not see this one's context variables. A task's new context applies
            # from its next checkpoint.
            task.context = self._context.copy()
            attempt = await self._look_for_next()
            in_a_row, give_way_at = 0, clock() + _SECONDS_IN_A_ROW

    async def _look_for_next(self) -> Attempt | None:
        self._looking += 1
        try:
            for _ in range(_LOOKS):
                if not await self._consumer.wait_for_claim() or self._gate.paused:
                    break
                if attempt := self._consumer.claim_nowait():
                    return attempt
            return None
        finally:
            self._looking -= 1


def _is_unchanged(context: Context, original: Context) -> bool:
    """Every attempt sets ``active_run`` anew, so that one may differ."""
    for variable, value in context.items():
        if variable is not active_run and original.get(variable, _UNSET) is not value:
            return False
    return True
