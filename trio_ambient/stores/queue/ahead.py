"""Claims ahead of the free slots while runs are quick, so that few slots still fill a commit.

It holds about as many runs as the worker gets through in a tenth of a second, and gives back any
that have not started soon after. So it keeps little from other replicas, and not for long.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from .leases import Claim

MAX_CLAIM = 256
_PERIOD_SECONDS = 0.025
_PERIODS_AHEAD = 4
_RUNS_AS_EVIDENCE = 32  # a few runs that happen to end together are not quick
_HOLD_SECONDS = 0.25


class Pace:
    """How many attempts have ended in each period, for as long as none was empty."""

    def __init__(self) -> None:
        self._period_ends = -math.inf
        self._in_this = self._in_last = self._before = 0

    def count(self) -> None:
        self._move_on()
        self._in_this += 1

    def extend_period(self) -> None:
        """All slots have been waiting for the store, which is no sign of slow runs."""
        self._period_ends = max(self._period_ends, trio.current_time())

    def runs_ahead(self) -> int:
        self._move_on()
        is_quick = self._before and self._before + self._in_last >= _RUNS_AS_EVIDENCE
        return min(_PERIODS_AHEAD * self._in_last, MAX_CLAIM) if is_quick else 0

    def _move_on(self) -> None:
        if (now := trio.current_time()) >= self._period_ends:
            if now >= self._period_ends + _PERIOD_SECONDS or not self._in_this:
                self._in_last = self._before = 0
            else:
                self._in_last, self._before = self._in_this, self._before + self._in_last
            self._in_this, self._period_ends = 0, now + _PERIOD_SECONDS


class ClaimsAhead:
    """While ``is_on``, this makes the worker's claims, and the dispatcher takes from ``ready``."""

    def __init__(
        self,
        is_allowed: Callable[[], bool],
        has_work: Callable[[], bool],
        claim: Callable[[int], Awaitable[list[Claim]]],
        give_back: Callable[[Claim], object],
        on_change: Callable[[], object],
    ) -> None:
        self.is_on = False
        self.ready: deque[Claim] = deque()
        self._is_allowed, self._has_work = is_allowed, has_work
        self._claim, self._give_back, self._on_change = claim, give_back, on_change
        self.pace = Pace()
        self._asleep = trio.lowlevel.ParkingLot()
        self._arrival: trio.Event | None = None  # of the claim that is under way

    def count_ending(self) -> None:
        self.pace.count()
        if self._asleep and (self.is_on or self._runs_wanted()):
            self._asleep.unpark()

    def look_again(self) -> None:
        if self.is_on and self._asleep:
            self._asleep.unpark()

    async def wait_for_claim(self) -> None:
        """A slot that waits for it need not end and be started again."""
        if self.ready or self._arrival is None:
            await trio.lowlevel.checkpoint()
        else:
            await self._arrival.wait()

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await self._asleep.park()
            self.is_on = True
            try:
                await self._claim_while_quick()
            finally:
                self.is_on = False
                while self.ready:
                    self._give_back(self.ready.popleft())
                self._on_change()

    async def _claim_while_quick(self) -> None:
        while self._is_allowed() and ((wanted := self._runs_wanted()) or self.ready):
            if self.ready and self.ready[0].claimed_at < trio.current_time() - _HOLD_SECONDS:
                return
            if len(self.ready) < wanted / 2 and self._has_work():
                self._arrival = trio.Event()
                try:
                    self.ready += await self._claim(wanted - len(self.ready))
                finally:
                    self._arrival.set()
                    self._arrival = None
                self._on_change()
            else:
                with trio.move_on_after(_PERIOD_SECONDS):
                    await self._asleep.park()

    def _runs_wanted(self) -> int:
        wanted = self.pace.runs_ahead()
        return wanted if wanted and self._is_allowed() else 0
