"""Lets quick runs finish ahead of taking more requests in.

One of Trio's turns can read a request from every connection, while an agent's run takes several
turns. So under load the queue would fill however quick the runs are, and each trigger would wait
behind it. While runs keep ending, a request waits for one of them instead. A burst that meets slow
runs is not held back: that is what the queue is for.
"""

import math
from collections.abc import Callable
from itertools import cycle

import trio

from ..states import READY, RunState
from ..table import Totals

QUICK_SECONDS = 0.015
"""The most between one run's end and the next."""

_SHORT_QUEUE = 32
# Together, these bound a hold to 1.3 s, and the payloads that are held to 4 MiB.
_MAX_HELD = 64
_MAX_BYTES_EACH = 2**16


class Pacer:
    def __init__(self) -> None:
        self.held = trio.lowlevel.ParkingLot()
        self._quick_until = -math.inf
        self._lets_one_in = cycle([True, True, True, False])

    def should_hold(self, run: RunState, totals: Totals, clock: Callable[[], float]) -> bool:
        if totals.counts[READY] < _SHORT_QUEUE or clock() >= self._quick_until:
            return False
        return len(self.held) < _MAX_HELD and run.bytes <= _MAX_BYTES_EACH

    def note_ending(self, now: float, totals: Totals) -> None:
        self._quick_until = now + QUICK_SECONDS
        # One in for each one out would keep a queue as long as any pause or burst has made it.
        if self.held and (totals.counts[READY] <= _SHORT_QUEUE or next(self._lets_one_in)):
            self.held.unpark()

    def review(self, now: float) -> float:
        """Let all go if runs have stopped ending. Gives the time for the next review."""
        if now >= self._quick_until:
            self.held.unpark_all()
        return self._quick_until if self.held else math.inf
