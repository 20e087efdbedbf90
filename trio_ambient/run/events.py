"""``handle.events()``: a run's stored events, merged with those that it emits in this process.

Stored events are read from the session, so any process can have them, once each and in order. The
process that runs the attempt also offers its readers each event at once, with the id of the stored
event before it. By that id a reader knows where a partial event belongs, and whether it has missed
anything that it must read from the session first.
"""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import attrs
import trio

from .._nursery import open_plain_nursery
from ..errors import AmbientError
from ..events import Event
from ..queue.records import RunRecord

StoredEvents = Callable[[RunRecord, int], Awaitable[list[Event]]]
"""Gives a run's stored events, but for so many at the start."""

STATE_RECORDS = "trio_ambient_state"
"""The key of the metadata in which a session keeps what a replay must read from its state."""

_MAX_OFFERED = 4096
_FIRST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 1.0

_readers = trio.lowlevel.RunVar[dict[str, set["EventReader"]] | None]("event readers", None)


class _Offered(NamedTuple):
    event: Event
    follows: str | None  # the id of the stored event before it, if it came through a session


def offer(run_id: str, event: Event, follows: str | None = None) -> None:
    """It never waits, so a slow reader cannot slow the run."""
    if readers := _readers.get():
        for reader in readers.get(run_id, ()):
            reader._take(_Offered(event, follows))


def without_state_records(event: Event) -> Event | None:
    """They quote the state, and are no news to a reader. ``None`` if the event has nothing else."""
    if not event.custom_metadata or STATE_RECORDS not in event.custom_metadata:
        return event
    return attrs.evolve(event, custom_metadata=None) if event.actions.state_delta else None


def break_off(run_id: str) -> None:
    """An attempt has ended early. The next one's text must not be read as the rest of its own."""
    if readers := _readers.get():
        for reader in readers.get(run_id, ()):
            if reader._writers:
                reader._writers.clear()
                reader._take(
                    _Offered(Event(invocation_id=run_id, partial=True, interrupted=True), None)
                )


@asynccontextmanager
async def open_reader(
    record: Callable[[], Awaitable[RunRecord]],
    final_record: Callable[[], Awaitable[RunRecord]],
    stored_events: StoredEvents,
    after: str | None,
) -> AsyncIterator["EventReader"]:
    reader = EventReader(await record(), record, stored_events)
    try:
        await reader._skip_through(after)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(reader._watch_for_end, final_record)
            yield reader
            nursery.cancel_scope.cancel()
    finally:
        reader._end_reading()


class EventReader(trio.abc.ReceiveChannel[Event]):
    """For one task. A cancelled ``receive`` loses nothing."""

    def __init__(
        self, run: RunRecord, record: Callable[[], Awaitable[RunRecord]], stored: StoredEvents
    ) -> None:
        self.last_stored_id: str | None = None  # of those that it has given
        self._run = run
        self._record = record
        self._stored_events = stored
        self._read_count = 0
        self._read: deque[Event] = deque()  # from the session, and yet to be given
        self._offered: deque[_Offered] = deque()
        self._newest_offered: Event | None = None
        self._has_overflowed = False
        self._given: set[str] = set()
        self._writers: set[str] = set()  # the authors that are in the middle of a text
        self._news = trio.Event()
        self._pause = _FIRST_POLL_SECONDS
        self._has_ended = self._has_read_all = self._is_closed = False
        self._error: AmbientError | None = None
        self._listen()

    async def receive(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._is_closed:
            if self._offered:
                event = await self._next_offered()
            elif self._read:
                event = self._unless_given(self._read.popleft())
            else:
                event = await self._wait_for_more()
            if event is not None:
                return event
        raise trio.ClosedResourceError

    async def aclose(self) -> None:
        self._end_reading()
        await trio.lowlevel.checkpoint()

    async def _next_offered(self) -> Event | None:
        event, follows = first = self._offered[0]
        if follows is not None and follows not in self._given and not self._read:
            await self._read_session()
        if self._read and follows not in self._given:
            return self._unless_given(self._read.popleft())
        if not self._offered or self._offered[0] is not first:
            return None  # they overflowed meanwhile
        self._offered.popleft()
        if follows is None:
            return event
        if follows not in self._given:  # the session is kept where this reader cannot look
            self._given.add(follows)
            self.last_stored_id = follows
        if event.partial:
            return event if follows == self.last_stored_id else None
        return self._unless_given(event)

    def _unless_given(self, stored: Event) -> Event | None:
        if stored.id in self._given:
            return None
        self._given.add(stored.id)
        self.last_stored_id = stored.id
        return without_state_records(stored)

    async def _wait_for_more(self) -> Event | None:
        if self._error is not None:
            raise self._error
        if self._has_read_all:
            raise trio.EndOfChannel
        if not self._has_ended:
            # This polls, since to wake other processes every run would pay at every event.
            self._news = trio.Event()
            with trio.move_on_after(self._pause):
                await self._news.wait()
        if not self._offered:
            has_ended = self._has_ended
            await self._read_session()
            self._has_read_all = has_ended
        return None

    async def _read_session(self) -> None:
        if self._run.started_at is None:  # until then, it may get labels or join a batch
            run = await self._record()
            self._stop_listening()
            self._run = run
            self._listen()
        events = await self._stored_events(self._run, self._read_count)
        self._read_count += len(events)
        self._read += events
        longer = min(1.5 * self._pause, _LONGEST_POLL_SECONDS)
        self._pause = _FIRST_POLL_SECONDS if events else longer

    async def _skip_through(self, after: str | None) -> None:
        await self._read_session()
        while after is not None and after not in self._given:
            if not self._read:
                raise ValueError(f"run {self._run.id} has no stored event with the id in `after`")
            self._unless_given(self._read.popleft())

    async def _watch_for_end(self, final_record: Callable[[], Awaitable[RunRecord]]) -> None:
        try:
            await final_record()
        except AmbientError as error:  # such as when the run has been erased
            self._error = error
        self._has_ended = True
        self._news.set()

    def _take(self, offered: _Offered) -> None:
        event = offered.event
        if offered.follows is None and event is self._newest_offered:
            self._newest_offered = None
            return  # its turn has offered it, and has now passed it on to the run
        self._newest_offered = None if offered.follows is None else event
        if event.content or event.interrupted:
            is_writing = event.partial and not event.interrupted
            (self._writers.add if is_writing else self._writers.discard)(event.author)
        if len(self._offered) == _MAX_OFFERED:
            self._offered.clear()
            self._has_overflowed = True
        # Partial events after a gap would read as other text, so they wait for the whole event.
        self._has_overflowed &= event.partial
        if not self._has_overflowed:
            self._offered.append(offered)
            self._news.set()

    def _listen(self) -> None:
        if (readers := _readers.get()) is None:
            _readers.set(readers := {})
        readers.setdefault(self._run.id, set()).add(self)

    def _stop_listening(self) -> None:
        readers = _readers.get() or {}
        readers.get(self._run.id, set()).discard(self)
        if not readers.get(self._run.id, True):
            del readers[self._run.id]

    def _end_reading(self) -> None:
        self._stop_listening()
        self._is_closed = True
        self._news.set()
