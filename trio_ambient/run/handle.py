"""``RunHandle``: the way to a run, wherever it is kept."""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import trio

from ..events import Event
from ..queue.interface import Queue, RunRef
from ..queue.records import RunRecord, Step, as_record, result_of
from ..queue.states import FILTERED, SIGNALLED, SKIPPED, RunState
from .events import EventReader, StoredEvents, open_reader
from .parts import run_under_way

if TYPE_CHECKING:  # `typing` has no defaults before Python 3.13
    import typing_extensions

    Result_co = typing_extensions.TypeVar("Result_co", default=Any, covariant=True)
else:
    Result_co = TypeVar("Result_co", covariant=True)


class HandleTerms(NamedTuple):
    """What an ambient agent knows of its runs, and its queue does not."""

    result_type: Any = Any
    stored_events: StoredEvents | None = None


NO_TERMS = HandleTerms()


class RunHandle(Generic[Result_co]):
    """What ``submit`` and ``deliver`` give. ``id`` is the run's, for life.

    The handle of a trigger that has joined a batch follows the batch's run.
    """

    __slots__ = ("_queue", "_run", "_terms", "id")

    def __init__(self, queue: Queue, run: RunRef, terms: HandleTerms = NO_TERMS) -> None:
        self.id: str = run.id if isinstance(run, RunState) else str(run)
        self._queue = queue
        self._terms = terms
        self._run = run  # in memory, the run itself, so that we outlast the queue's bounded history

    async def record(self) -> RunRecord:
        """The run as it is now. Cancelling changes nothing."""
        return await self._queue.get_run(self._run)

    async def result(self) -> Result_co:
        """Wait, through retries and suspensions, for what the run gives.

        From an ambient agent's handle, that is of the class that its handler is annotated to
        return, or else JSON. Raises ``run.dead``, ``run.cancelled`` or ``run.skipped`` if it did
        not complete.

        Cancelling the wait leaves the run alone. Inside another run, it gives up that run's slot,
        and raises ``run.deadlock`` if the two would wait for each other.
        """
        caller = run_under_way()
        record = await (self._final_record() if caller is None else caller._wait_for_end(self))
        return cast("Result_co", result_of(record, self._terms.result_type))

    def events(
        self, after: str | None = None
    ) -> AbstractAsyncContextManager[trio.abc.ReceiveChannel[Event]]:
        """Read, inside ``async with``, the run's stored events and then new ones, until it ends.

        They start after the stored event whose id is ``after``; an unknown id is a ``ValueError``.
        In the process that runs the attempt, those that are not stored come too, from now on:
        partial events, and a handler's. A slow reader misses some of those, and never slows the
        run. Leaving the block, or being cancelled, leaves the run alone.
        """
        return self._open_events(after)

    async def steps(self, *, brief: bool = False) -> list[Step]:
        """The run's steps and waits so far, in the order in which they began.

        ``brief`` is for a display: a long value may be a text that starts like it, and a ``map``
        has only its first 20 results.
        """
        return await self._queue.steps_of(self._run, brief)

    async def cancel(self) -> bool:
        """Cancel the run for good. True if it had not ended; it may still be cleaning up.

        If this call is itself cancelled, it has had its whole effect or none.
        """
        return await self._queue.cancel(self._run)

    def _open_events(self, after: str | None) -> AbstractAsyncContextManager[EventReader]:
        stored_events = self._terms.stored_events or self._queue.events_of
        return open_reader(self.record, self._final_record, stored_events, after)

    async def _final_record(self) -> RunRecord:
        return await self._queue.wait_for_end(self._run)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<RunHandle {self.id}>"


def on_terms(terms: HandleTerms, handles: list[RunHandle]) -> list[RunHandle]:
    for handle in handles:
        handle._terms = terms
    return handles


class FilteredOut(RunHandle):
    """The handle of a trigger that ``accept`` refused, or that was a signal. It has no run."""

    __slots__ = ()
    _run: RunState

    async def record(self) -> RunRecord:
        await trio.lowlevel.checkpoint()
        run = self._run
        run.state, run.note = SKIPPED, SIGNALLED if run.signal else FILTERED
        run.accepted_at = run.finished_at = run.triggers[0].received_at.timestamp()
        return as_record(run, self._queue.name, None)

    _final_record = record

    async def steps(self, *, brief: bool = False) -> list[Step]:
        await trio.lowlevel.checkpoint()
        return []

    async def cancel(self) -> bool:
        await trio.lowlevel.checkpoint()
        return False
