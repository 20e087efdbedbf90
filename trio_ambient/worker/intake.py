"""``deliver`` and ``submit``: through the filter and the key functions, into the backlog."""

from functools import partial

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..errors import IntakeClosed
from ..events import TriggerEvent
from ..queue.classifier import Classifier
from ..queue.interface import Backlog, Due, Sender
from ..queue.states import RunState, new_run
from ..queue.statistics import Counters
from ..run.handle import FilteredOut, RunHandle
from ..sources.delivery import Commit, Deliver

# A trip through the scheduler costs more than all the rest of a delivery, so a sender that never
# has to wait lets other tasks run only this often. Every delivery still checks for cancellation.
_DELIVERIES_PER_YIELD = 64


class Intake:
    """The way in for one source, or for one kind of caller of ``submit``."""

    def __init__(
        self,
        name: str,
        backlog: Backlog,
        classifier: Classifier,
        counters: Counters,
        sender: Sender,
        rerun_failed: bool = False,
    ) -> None:
        self.sender = sender
        self._backlog = backlog
        self._classify = classifier.classify if classifier.is_needed else None
        self._counters = counters
        self._filtered_out = FilteredOut(name)
        self._rerun_failed = rerun_failed
        sender.until_yield = _DELIVERIES_PER_YIELD
        self._commits = 0
        self._flushers = trio.lowlevel.ParkingLot()

    async def deliver(
        self, trigger: TriggerEvent, *, commit: Commit | None = None, paced: bool = False
    ) -> RunHandle:
        self.sender.until_yield -= 1
        await (checkpoint_if_cancelled if self.sender.until_yield > 0 else self._yield)()
        if not isinstance(trigger, TriggerEvent):
            raise TypeError(f"deliver takes a TriggerEvent, not {type(trigger).__name__}")
        run = new_run(trigger, self._rerun_failed)
        if paced:
            await self._backlog.pace(run)
        if self.sender.closed:
            raise IntakeClosed
        if self._classify is not None and not self._classify(run):
            handle = self._filter_out(run)
            if commit is not None:
                await commit()
            return handle
        if commit is None:
            return await self._backlog.put(run, self.sender)
        return await self._put_committing(run, commit)

    async def submit(self, run: RunState, due: Due) -> RunHandle:
        self.sender.until_yield -= 1
        await (checkpoint_if_cancelled if self.sender.until_yield > 0 else self._yield)()
        if self.sender.closed:
            raise IntakeClosed
        if self._classify is not None and not self._classify(run):
            return self._filter_out(run)
        return await self._backlog.put(run, self.sender, None, due)

    def with_patience(self, seconds: float) -> Deliver:
        """See ``triggers.delivery.with_patience``.

        Only this way in is paced. The many triggers of one request share a deadline, which their
        waits would add up to.
        """
        self.sender.patience = seconds
        return partial(self.deliver, paced=True)

    async def flush(self) -> None:
        """Wait for deliveries that are recording progress: to stop one now could lose it."""
        while self._commits:
            await self._flushers.park()

    async def _yield(self) -> None:
        self.sender.until_yield = _DELIVERIES_PER_YIELD
        await checkpoint()

    def _filter_out(self, run: RunState) -> RunHandle:
        self._counters.count_filtered(run)
        return RunHandle(run.id, self._filtered_out, run)

    async def _put_committing(self, run: RunState, commit: Commit) -> RunHandle:
        self._commits += 1
        try:
            return await self._backlog.put(run, self.sender, commit)
        finally:
            self._commits -= 1
            self._flushers.unpark_all()
