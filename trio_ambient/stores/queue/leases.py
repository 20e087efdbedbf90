"""A worker's leases: keeping them, and what follows when they run out."""

import itertools
import logging
import math
import time

import attrs
import trio

from ...queue.interface import Attempt
from ...queue.states import DEAD, LEASE_LOST
from ...queue.statistics import describe
from . import operations
from .changes import Operation
from .client import QueueClient

logger = logging.getLogger("trio_ambient.stores")

# A run is stopped this far into an unrenewed lease, to leave time for its clean-up.
_TRUSTED_FRACTION = 0.8


@attrs.define(eq=False)
class Claim(Attempt):
    """An attempt held under a lease. A write in its name needs its row to have that lease."""

    # When the lease was last renewed, on the monotonic clock. It is read before the database starts
    # counting, so we always see the lease end first.
    renewed: float = 0.0
    # The store that refuses this run's session writes once the lease is lost.
    database: object = None


class Leases:
    def __init__(self, client: QueueClient, terms: operations.LeaseTerms, interval: float) -> None:
        self.held: set[Claim] = set()
        self._client = client
        self._terms = terms
        self._interval = interval

    async def keep(self) -> None:
        """Runs until cancelled. A renewal is also how a worker hears that a run must stop."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_unrenewed)
            while True:
                await self._renew()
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
        recover = Operation(operations.recover, (self._terms,))
        for run in await self._client.ask(recover, math.inf):
            fate = "it is now a dead letter" if run.state == DEAD else "it was taken back"
            logger.warning("the worker that held %s is gone: %s", describe(run), fate)

    async def _stop_unrenewed(self) -> None:
        # This has its own task because a renewal can hang. It uses real time, not Trio's clock,
        # because the lease runs out in real time.
        lease = self._terms.lease_seconds
        while True:
            await trio.sleep(lease / 20)
            trusted_since = time.monotonic() - lease * _TRUSTED_FRACTION
            for claim in self.held:
                if claim.renewed < trusted_since:
                    self._lose(claim)

    def _lose(self, claim: Claim) -> None:
        if claim in self.held and claim.stopped is None:
            logger.warning("the lease on %s was lost: cancelling its run", describe(claim.run))
            claim.stop(LEASE_LOST)


ISOLATION_SECONDS = 60.0
"""The longest wait for other runs to end, and then the longest that others are held back.

Without a limit, a run that waits for another's result would wait for ever.
"""


class Isolation:
    """After two crashes of a worker, retries a run alone, to find out whether it causes them.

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
