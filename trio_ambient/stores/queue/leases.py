"""A worker's leases: keeping them, and what follows when they run out.

A Trio task renews them, and so hears which runs must stop. Whenever that task is late, as when a
handler blocks, the store's thread extends them in its place.
"""

import itertools
import logging
import math
import time
from functools import partial

import attrs
import trio

from ...queue.interface import Attempt
from ...queue.states import DEAD, LEASE_LOST, RunState
from ...queue.statistics import describe
from ..database import DatabaseRequest, alone
from ..drivers.driver import Transaction
from . import operations
from .changes import Operation, QueueChange
from .client import QueueClient

logger = logging.getLogger("trio_ambient.stores")

# A run is stopped this far into an unrenewed lease, to leave time for its clean-up.
_TRUSTED_FRACTION = 0.8

STUCK_AFTER_LEASES = 30
"""Once Trio's thread has been blocked for this many leases, they are left to run out."""

_EXTEND = """
UPDATE ambient_runs $indexed_by_ambient_runs_state SET lease_until = ?
WHERE queue = ? AND state = 'running' AND lease $in_list RETURNING number, lease
"""


@attrs.define(eq=False)
class Claim(Attempt):
    """An attempt held under a lease. A write in its name needs its row to have that lease."""

    # When the lease was last renewed, on the monotonic clock. It is read before the database starts
    # counting, so we always see the lease end first.
    renewed: float = 0.0
    claimed_at: float = 0.0  # on Trio's clock
    # The store that refuses this run's session writes once the lease is lost.
    database: object = None
    # The lease was lost because this process stood still, and not because the database was away.
    stalled: bool = False


class Leases:
    def __init__(self, client: QueueClient, terms: operations.LeaseTerms, interval: float) -> None:
        self.held: set[Claim] = set()
        self.being_claimed: set[int] = set()  # the leases of runs that are not in `held` yet
        self._client = client
        self._database = client.database
        self._terms = terms
        self._interval = interval
        # These times are on the monotonic clock, because a lease runs out in real time.
        self._renewed_at = self._trio_ran_at = time.monotonic()
        self._extension: DatabaseRequest | None = None
        # When the latest extension began, and the number and lease of each run that it covered.
        self._extended: tuple[float, set[tuple[int, int]]] = (-math.inf, set())

    async def keep(self) -> None:
        """Runs until cancelled."""
        with self._database.polling(self._extend_if_late, self._terms.lease_seconds / 10):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stop_unrenewed)
                while True:
                    began = time.monotonic()
                    await self._renew()
                    self._renewed_at = began
                    await self._recover()
                    await trio.sleep(self._interval)

    async def _renew(self) -> None:
        remaining = iter(list(self.held))
        while claims := list(itertools.islice(remaining, 1000)):
            leases = {claim.run.number: claim.run.lease for claim in claims}
            renew = Operation(operations.renew, (self._terms, leases))
            stops, renewed = await self._client.ask(renew, math.inf)
            for claim in claims:
                if claim.run.number not in stops or leases[claim.run.number] != claim.run.lease:
                    self._lose(claim)
                    continue
                claim.renewed = renewed
                if (why := stops[claim.run.number]) is not None:
                    claim.stop(why)

    async def _recover(self) -> None:
        recover = Operation(self._take_back_lapsed)
        for run in await self._client.ask(recover, math.inf):
            fate = "it is now a dead letter" if run.state == DEAD else "it was taken back"
            logger.warning("the worker that held %s is gone: %s", describe(run), fate)

    async def _stop_unrenewed(self) -> None:
        """This has its own task because a renewal can hang."""
        lease = self._terms.lease_seconds
        while True:
            await trio.sleep(lease / 20)
            now = time.monotonic()
            stood_still, self._trio_ran_at = now - self._trio_ran_at > lease / 2, now
            extended_at, extended = self._extended
            for claim in self.held:
                if (claim.run.number, claim.run.lease) in extended:
                    claim.renewed = max(claim.renewed, extended_at)
                if claim.renewed < now - lease * _TRUSTED_FRACTION:
                    claim.stalled |= stood_still and self._database.away_at < claim.renewed
                    self._lose(claim)

    def _lose(self, claim: Claim) -> None:
        if claim in self.held and claim.stopped is None:
            logger.warning("the lease on %s was lost: cancelling its run", describe(claim.run))
            claim.stop(LEASE_LOST)

    # What follows runs in the store's thread.

    def _take_back_lapsed(self, change: QueueChange) -> list[RunState]:
        """Nobody could renew during an outage, so afterwards the living get time to show it."""
        was_away = change.tx.began < self._database.away_at + self._terms.lease_seconds + 1
        if was_away or self._database.has_just_started:
            return []
        return operations.recover(change, self._terms)

    def _extend_if_late(self) -> DatabaseRequest | None:
        if self._extension is not None:
            if (result := self._extension.result) is None:
                return None  # it is still in line
            self._extension = None
            self._extended = (time.monotonic(), set()) if isinstance(result, Exception) else result
        now, lease = time.monotonic(), self._terms.lease_seconds
        is_late = now > max(self._renewed_at, self._extended[0]) + lease / 3
        if not is_late or now > self._trio_ran_at + STUCK_AFTER_LEASES * lease:
            return None
        # In this order, since Trio's thread may move a lease from the first to the second.
        leases = {*self.being_claimed.copy(), *(claim.run.lease for claim in self.held.copy())}
        if known := [each for each in leases if each is not None]:
            extend = alone(partial(self._extend, known))
            self._extension = DatabaseRequest(extend, None, self._client.queue.lock)
        return self._extension

    def _extend(self, leases: list[int], tx: Transaction) -> object:
        until = tx.now + self._terms.lease_seconds
        return tx.began, set(tx.all(_EXTEND, until, self._client.queue.stored, leases))


ISOLATION_SECONDS = 60.0
"""The longest wait for other runs to end, and then the longest that others are held back.

Without a limit, a run that waits for another's result would wait for ever.
"""


class Isolation:
    """Gives the process to a few suspects at a time, to find out which one crashes its workers.

    All the queues of one open store share it.
    """

    def __init__(self) -> None:
        self._busy = 0  # runs and claims under way
        self._owner: object = None
        self._until = -math.inf
        self._waiting = trio.lowlevel.ParkingLot()

    def is_reserved_for(self, owner: object) -> bool:
        return self._owner is owner and trio.current_time() < self._until

    @property
    def is_reserved(self) -> bool:
        return self._owner is not None and trio.current_time() < self._until

    def count(self, change: int) -> None:
        self._busy += change
        if not self._busy and self._waiting:
            self._waiting.unpark_all()

    async def wait_until_free(self) -> None:
        while self.is_reserved:
            with trio.move_on_at(self._until):
                await self._waiting.park()

    async def reserve(self, owner: object) -> None:
        """Stop all claims, and wait for the runs under way. The owner must then claim at once."""
        await self.wait_until_free()
        self.hand_to(owner, ISOLATION_SECONDS + 1)
        try:
            with trio.move_on_after(ISOLATION_SECONDS):
                while self._busy:
                    await self._waiting.park()
        finally:
            self.hand_to(owner, 1)

    def hand_to(self, owner: object, seconds: float = ISOLATION_SECONDS) -> None:
        self._owner, self._until = owner, trio.current_time() + seconds
        self._waiting.unpark_all()

    def release(self, owner: object) -> None:
        if self._owner is owner:
            self.hand_to(None)
