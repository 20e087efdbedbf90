"""How far a source has read: where that is kept, and how it is recorded after delivery."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NoReturn

import trio

from ..events import TriggerEvent
from .delivery import Commit, Deliver, deliver_or_dead_letter
from .source import EventSource
from .storage import Cursor, SourceStorage


class MemoryCursor:
    """A cursor that lasts as long as this object. It keeps JSON text, as a store would."""

    def __init__(self) -> None:
        self._text = "null"

    async def read(self) -> Any:
        await trio.lowlevel.checkpoint()
        return json.loads(self._text)

    async def write(self, value: Any) -> None:
        await trio.lowlevel.checkpoint()
        self._text = json.dumps(value)

    async def delete(self) -> None:
        await self.write(None)


class NothingSeen:
    """The ``SeenItems`` of a source that has no store: each run starts afresh."""

    async def read_all(self) -> dict[str, Any]:
        await trio.lowlevel.checkpoint()
        return {}

    async def update(self, entries: Mapping[str, Any]) -> None:
        await trio.lowlevel.checkpoint()

    async def forgotten_before(self) -> None:
        await trio.lowlevel.checkpoint()


class CursorSource(EventSource):
    """A source whose position is in the user's cursor, or else in a store's, or else in memory."""

    def __init__(self, name: str, cursor: Cursor | None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a source's name is a non-empty string, not {name!r}")
        if cursor is not None and not (hasattr(cursor, "read") and hasattr(cursor, "write")):
            raise TypeError(
                "cursor is where the position is kept, such as store.cursor(name), "
                f"not a {type(cursor).__name__}"
            )
        self.name = name
        self.cursor = cursor
        self._from_store: Cursor | None = None
        self._in_memory = MemoryCursor()

    def use_store(self, storage: SourceStorage) -> None:
        """Keep the position in ``storage`` from the next ``run`` on, unless a cursor was given."""
        if self.cursor is None or self.cursor is self._from_store:
            self.cursor = self._from_store = storage.cursor(self.name)

    def _current_cursor(self) -> Cursor:
        return self._in_memory if self.cursor is None else self.cursor


def hold(cursor: Cursor) -> AbstractAsyncContextManager[object]:
    """``cursor.hold()``, or nothing for a cursor that replicas do not share."""
    return getattr(cursor, "hold", nullcontext)()


async def run_while_holding(cursor: Cursor, work: Callable[[], Awaitable[object]]) -> NoReturn:
    """Run ``work`` in one replica at a time, and again whenever a lost hold is regained."""
    while True:
        async with hold(cursor):
            await work()


class Handover:
    """Delivers, then records. A stop between the two causes a repeat.

    Without a store, a trigger that was accepted and recorded can still be dropped from the queue.
    """

    def __init__(self) -> None:
        self._under_way = trio.Lock()

    async def deliver_then_record(
        self, deliver: Deliver, triggers: Iterable[TriggerEvent], record: Commit
    ) -> None:
        """If cancelled, some triggers may be accepted and their progress not recorded."""
        async with self._under_way:
            for trigger in triggers:
                await deliver_or_dead_letter(deliver, trigger, no_commit)
            await record()

    async def flush(self) -> None:
        """Wait for the record of what was accepted, so that an orderly stop repeats nothing."""
        async with self._under_way:
            pass


async def no_commit() -> None:
    """A ``commit`` for a source that records its progress only after delivery.

    The in-memory queue would await a real one before acceptance. This one still makes ``subscribe``
    wait for its reader, and not fill a buffer.
    """
