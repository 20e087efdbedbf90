"""``deliver``: from a source, through the filter and the key functions, into the backlog."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..errors import IntakeClosed
from ..events import TriggerEvent
from ..triggers.delivery import Commit
from .job import Job
from .policy import KeyFunction
from .queue import Backlog
from .statistics import Tally

# A trip through the scheduler costs more than all the rest of a delivery, so a source that never
# has to wait lets other tasks run only this often. Every delivery still checks for cancellation.
_DELIVERIES_PER_YIELD = 64


def _plain_function(_: object, field: "attrs.Attribute[Any]", fn: Any) -> None:
    if fn is not None and (not callable(fn) or inspect.iscoroutinefunction(fn)):
        raise TypeError(f"{field.name} must be a plain function of the trigger, not {fn!r}")


def _name(key: Hashable) -> str | None:
    return None if key is None else str(key)


@attrs.frozen
class Sorter:
    """The user's functions that decide whether a trigger runs, and under which key and session."""

    accept: Callable[[TriggerEvent], object] | None = attrs.field(validator=_plain_function)
    key: KeyFunction | None = attrs.field(validator=_plain_function)
    session: KeyFunction | None = attrs.field(validator=_plain_function)
    key_by_source: bool

    def sort(self, job: Job) -> bool:
        """Fill in the key and the session. False if the trigger is filtered out."""
        trigger = job.trigger
        if self.accept is not None and not self.accept(trigger):
            return False
        session = None if self.session is None else _name(self.session(trigger))
        if self.key is not None:
            job.key = _name(self.key(trigger))
        elif self.session is not None:
            job.key = session
        elif self.key_by_source:
            job.key = trigger.source
        job.session = session
        return True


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
