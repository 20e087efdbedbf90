"""Keeps a worker's leases alive, and stops any run whose lease may have gone."""

import itertools
import logging
import math
import time
from functools import partial

import trio

from ...runtime.job import Stop
from ...runtime.statistics import describe
from ..database import Database
from .claims import Claims
from .rows import Claim

logger = logging.getLogger("trio_ambient.stores")

# A run is stopped this far into an unrenewed lease, to leave time for its clean-up.
_TRUSTED_FRACTION = 0.8


class Leases:
    def __init__(self, database: Database, claims: Claims, interval: float) -> None:
        self.held: set[Claim] = set()
        self._database = database
        self._claims = claims
        self._interval = interval

    async def keep(self) -> None:
        """Runs until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_unrenewed)
            while True:
                await self._renew()
                await self._recover()
                await trio.sleep(self._interval)

    async def _renew(self) -> None:
        remaining = iter(list(self.held))
        while claims := list(itertools.islice(remaining, 1000)):
            alive, renewed = await self._database.run(
                partial(self._claims.renew, claims=claims),
                lock=self._claims.queue.lock,
                patience=math.inf,
            )
            for claim in claims:
                if claim.fence not in alive:
                    self._lose(claim)
                    continue
                claim.renewed = renewed
                if alive[claim.fence]:
                    claim.stop(Stop.REPLACED)

    async def _recover(self) -> None:
        recover, lock = self._claims.recover, self._claims.queue.lock
        for claim in await self._database.run(recover, lock=lock, patience=math.inf):
            last = claim.attempt >= self._claims.max_attempts
            fate = "it is now a dead letter" if last else "it will run again"
            logger.warning("the worker that held %s is gone: %s", describe(claim), fate)

    async def _stop_unrenewed(self) -> None:
        # Its own task, because a renewal can hang. Real time, because the database's lease is.
        lease = self._claims.lease_seconds
        while True:
            await trio.sleep(lease / 20)
            trusted_since = time.monotonic() - lease * _TRUSTED_FRACTION
            for claim in self.held:
                if claim.renewed < trusted_since:
                    self._lose(claim)

    def _lose(self, claim: Claim) -> None:
        if claim in self.held and claim.stopped is None:
            logger.warning("the lease on %s was lost: cancelling its run", describe(claim))
            claim.stop(Stop.LEASE_LOST)
