"""A ``Backlog`` in a database: at least once."""

import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from ..._nursery import open_plain_nursery
from ...errors import IntakeClosed
from ...runtime.flow import WhenBusy
from ...runtime.job import Ending, Job, Stop
from ...runtime.statistics import Tally, describe
from ...triggers.delivery import Commit
from ..batch import Request
from ..database import Database, alone
from ..drivers.driver import Transaction
from .admission import Admissions, Verdict
from .claims import Claims, Settlement
from .leases import Leases
from .rows import Claim, new_row

logger = logging.getLogger("trio_ambient.stores")

_MAX_CLAIM = 128
_FULL_RETRY_SECONDS = 0.1
_SETTLE_SECONDS = 1.0


class StoreBacklog:
    durable = True

    def __init__(
        self,
        database: Database,
        admissions: Admissions,
        claims: Claims,
        tally: Tally,
        prune: Callable[[], Awaitable[None]],
    ) -> None:
        self._database = database
        self._admissions = admissions
        self._claims = claims
        self._queue = claims.queue
        self._tally = tally
        self._prune = prune
        # A renewal is also how a worker learns that another process has replaced its run.
        interval = 0.2 if admissions.flow.when_busy is WhenBusy.REPLACE else 1.0
        self._leases = Leases(database, claims, min(interval, claims.lease_seconds / 5))
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._look_at = -math.inf
        self._last_settlement: Request | None = None
        self._closed = self._finished = self._exhausted = False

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
            request = self._database.submit(self._admissions.put_all, row, lock)
            verdict: Verdict = await self._database.result_of(request)
            if not verdict.full:
                break
            await trio.sleep(_FULL_RETRY_SECONDS)
        self._heed(job, verdict)
        if commit is not None:
            await commit()

    async def wait_for_work(self) -> int:
        while not self._exhausted and trio.current_time() < self._look_at:
            with trio.move_on_at(self._look_at):
                await self._dispatcher.park()
        return 0 if self._exhausted else _MAX_CLAIM

    async def claim(self, limit: int) -> list[Claim]:
        lease = secrets.randbits(63)
        self._look_at = math.inf  # a wake-up from here on lowers it again
        try:
            claims, wait, self._exhausted = await self._database.run(
                partial(self._claim, lease=lease, limit=limit, finished=self._finished),
                lock=self._queue.lock if self._claims.throttle else None,
                patience=math.inf,
            )
        except trio.Cancelled:
            release = alone(partial(self._claims.release, lease=lease))
            self._last_settlement = self._database.submit(release, None, self._queue.lock)
            raise
        wait = min(wait, self._database.driver.poll_interval)
        self._look_at = min(self._look_at, trio.current_time() + wait)
        for claim in claims:
            claim.scope, claim.database = trio.CancelScope(), self._database
        self._leases.held.update(claims)
        self._tally.accepted += len(claims)
        self._tally.running += len(claims)
        return claims

    def settle(self, job: Job, ending: Ending) -> None:
        assert isinstance(job, Claim)
        job.scope = None
        self._leases.held.remove(job)
        self._tally.count_ending(job, ending)
        self._last_settlement = self._database.submit(
            self._claims.settle_all, Settlement.of(job, ending), self._queue.lock_for(job)
        )
        if self._finished:
            self._wake()

    def drain(self) -> None:
        self._closed = True

    def finish(self) -> None:
        self._finished = True
        self._wake()

    def _claim(
        self, tx: Transaction, lease: int, limit: int, finished: bool
    ) -> tuple[list[Claim], float, bool]:
        claims, wait = self._claims.claim(tx, lease, limit)
        return claims, wait, finished and not claims and not self._claims.any_open(tx)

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
        self._look_at = -math.inf
        self._dispatcher.unpark_all()
