"""A ``Backlog`` in a database: at least once."""

import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import attrs
import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError, IntakeClosed
from ...runtime.flow import WhenBusy
from ...runtime.job import Ending, Job, Outcome, Stop
from ...runtime.sorter import Sorter
from ...runtime.statistics import Tally, describe
from ...triggers.delivery import Commit
from ..batch import Request, alone
from ..database import Database
from ..drivers.driver import Transaction
from .admission import Admissions, Verdict
from .claims import Claims, Settlement
from .leases import Leases
from .rows import Claim, new_row

logger = logging.getLogger("trio_ambient.stores")

_MAX_CLAIM = 128
_FULL_RETRY_SECONDS = 0.1
_SETTLE_SECONDS = 1.0
_REFUSED_SECONDS = 1.0


class StoreBacklog:
    durable = True

    def __init__(
        self,
        database: Database,
        admissions: Admissions,
        claims: Claims,
        sorter: Sorter,
        tally: Tally,
        prune: Callable[[], Awaitable[None]],
    ) -> None:
        self._database = database
        self._admissions = admissions
        self._claims = claims
        self._queue = claims.queue
        self._sorter = sorter
        self._tally = tally
        self._prune = prune
        # A renewal is also how a worker learns that another process has replaced its run.
        interval = 0.2 if admissions.flow.when_busy is WhenBusy.REPLACE else 1.0
        self._leases = Leases(database, claims, min(interval, claims.lease_seconds / 5))
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._more_likely = self._woken = self._refused = False
        self._last_settlement: Request | None = None
        self._closed = self._finished = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._database.listeners[self._wake] = self._queue.lock
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._leases.keep)
                nursery.start_soon(self._prune)
                yield
                nursery.cancel_scope.cancel()
        finally:
            self._closed = True
            del self._database.listeners[self._wake]
            if (last := self._last_settlement) is not None:
                # Shielded: unless this is written, a shutdown costs each run an attempt.
                with trio.move_on_after(_SETTLE_SECONDS, shield=True):
                    await last.done.wait()
                if not last.done.is_set():
                    logger.warning("some runs' endings are not stored yet: they may run again")

    async def put(self, job: Job, commit: Commit | None) -> None:
        row, lock = new_row(job), self._queue.lock_for(job)
        while True:
            if self._closed:
                raise IntakeClosed
            request = self._database.submit(Request(self._admissions.put_all, row, lock))
            verdict: Verdict = await self._database.result_of(request)
            if not verdict.full:
                break
            await trio.sleep(_FULL_RETRY_SECONDS)
        self._heed(job, verdict)
        if commit is not None:
            await commit()

    async def wait_for_work(self) -> int:
        if self._refused:  # on a full disk, looking succeeds and claiming fails
            self._refused = False
            await trio.sleep(_REFUSED_SECONDS)
        # Looking holds no slot, so neither an idle queue nor an outage starves a shared limiter.
        while not self._more_likely:
            self._woken = False
            wait = await self._database.read(self._claims.seconds_until_ready, patience=math.inf)
            if wait is None and self._finished and not self._woken:
                return 0
            if wait is not None and wait <= 0:
                break
            if not self._woken:
                with trio.move_on_after(min(wait or math.inf, self._database.driver.poll_interval)):
                    await self._dispatcher.park()
        return _MAX_CLAIM

    async def claim(self, limit: int) -> list[Claim]:
        claims = await self._take(secrets.randbits(63), limit)
        self._more_likely = len(claims) == limit
        claims = [claim for claim in claims if not (claim.unsorted and self._requeued(claim))]
        for claim in claims:
            claim.database = self._database
        self._leases.held.update(claims)
        self._tally.accepted += len(claims)
        self._tally.running += len(claims)
        return claims

    def claim_nowait(self) -> None:
        return None

    def settle(self, job: Job, ending: Ending) -> None:
        assert isinstance(job, Claim)
        if ending.outcome is Outcome.COMPLETED:
            job.database = None  # a task that it started elsewhere writes in its own name
        self._leases.held.remove(job)
        self._tally.count_ending(job, ending)
        self._last_settlement = self._database.submit(
            Request(self._claims.settle_all, Settlement.of(job, ending), self._queue.lock_for(job))
        )
        if self._finished:
            self._wake()

    def drain(self) -> None:
        self._closed = True

    def finish(self) -> None:
        self._finished = True
        self._wake()

    async def _take(self, lease: int, limit: int) -> list[Claim]:
        lock = self._queue.lock if self._claims.throttle else None
        claim = partial(self._claims.claim, lease=lease, limit=limit)
        try:
            return await self._database.run(claim, lock=lock, patience=0)
        except trio.Cancelled:
            self._settle_by(partial(self._claims.release, lease=lease))
            raise
        except AmbientError as error:
            if error.code != "store.unavailable":
                raise
            self._refused = True
            return []

    def _requeued(self, claim: Claim) -> bool:
        """A dead letter whose key function has been mended must take its place in line."""
        mended = attrs.evolve(claim, unsorted=False)
        try:
            if not self._sorter.sort(mended):
                return False
        except Exception:
            return False  # its run raises this again
        self._settle_by(partial(self._claims.requeue, claim=mended))
        return True

    def _settle_by(self, fn: Callable[[Transaction], None]) -> None:
        self._last_settlement = self._database.submit(Request(alone(fn), None, self._queue.lock))

    def _heed(self, job: Job, verdict: Verdict) -> None:
        if verdict.duplicate:
            self._tally.count_duplicate(job)
        elif verdict.skipped:
            self._tally.count_skipped(job)
        elif verdict.merged:
            self._tally.accepted += len(verdict.merged)  # never claimed, yet part of the sum
            self._tally.count_merged(job, verdict.merged)
        if verdict.replaced is not None:
            logger.info("%s replaces the run of key %r", describe(job), job.key)
            for claim in self._leases.held:
                if claim.seq == verdict.replaced:
                    claim.stop(Stop.REPLACED)

    def _wake(self) -> None:
        self._woken = True
        self._dispatcher.unpark_all()
