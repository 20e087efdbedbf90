"""``deliver``: from a source, through the filter and the key functions, into the backlog."""

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..errors import IntakeClosed
from ..events import TriggerEvent
from ..triggers.delivery import Commit
from .job import Job
from .queue import Backlog
from .sorter import Sorter
from .statistics import Tally

# A trip through the scheduler costs more than all the rest of a delivery, so a source that never
# has to wait lets other tasks run only this often. Every delivery still checks for cancellation.
_DELIVERIES_PER_YIELD = 64


class Intake:
    """One source's way in."""

    def __init__(self, backlog: Backlog, sorter: Sorter, tally: Tally, rerun_failed: bool) -> None:
        self._backlog = backlog
        self._sorter = sorter
        self._tally = tally
        self._rerun_failed = rerun_failed
        self._deliveries = 0
        self._commits = 0
        self._flushers = trio.lowlevel.ParkingLot()
        self.closed = False

    async def deliver(self, trigger: TriggerEvent, *, commit: Commit | None = None) -> None:
        self._deliveries += 1
        if self._deliveries % _DELIVERIES_PER_YIELD:
            await checkpoint_if_cancelled()
        else:
            await checkpoint()
        if self.closed:
            raise IntakeClosed
        if not isinstance(trigger, TriggerEvent):
            raise TypeError(f"deliver takes a TriggerEvent, not {type(trigger).__name__}")
        job = Job(trigger, self._rerun_failed)
        try:
            wanted = self._sorter.sort(job)
        except Exception:
            # One odd payload must not end the source. Its run raises this again, and fails.
            wanted = job.unsorted = True
        if not wanted:
            self._tally.count_filtered(job)
            if commit is not None:
                await commit()
        elif commit is None:
            await self._backlog.put(job, None)
        else:
            await self._put_committing(job, commit)

    async def flush(self) -> None:
        """Wait for deliveries that are recording progress: to stop one now could lose it."""
        while self._commits:
            await self._flushers.park()

    async def _put_committing(self, job: Job, commit: Commit) -> None:
        self._commits += 1
        try:
            await self._backlog.put(job, commit)
        finally:
            self._commits -= 1
            self._flushers.unpark_all()
