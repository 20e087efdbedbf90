"""Keeps a worker's leases alive, and stops any run whose lease may have gone."""

import itertools
import logging
import math
import time

import attrs
import trio

from ...queue.states import DEAD, LEASE_LOST
from ...queue.statistics import describe
from ...worker.job import Job
from . import operations
from .changes import Operation
from .client import QueueClient

logger = logging.getLogger("trio_ambient.stores")

# A run is stopped this far into an unrenewed lease, to leave time for its clean-up.
_TRUSTED_FRACTION = 0.8


@attrs.define(eq=False)
class Claim(Job):
    """A job held under a lease. A write in its name counts only while its row has that lease."""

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
