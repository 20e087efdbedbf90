"""A ``ScheduleTable`` that lasts as long as its ambient agent."""

import bisect
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from json.encoder import encode_basestring_ascii

import trio

from .alarm import WallClock
from .schedules import Edit, ScheduleState
from .trigger import system_clock


class MemorySchedules:
    def __init__(self) -> None:
        self._clock: WallClock = system_clock
        self._by_name: dict[str, ScheduleState] = {}
        self._by_tick: list[tuple[int, str]] = []  # sorted; without those that are paused
        self._watchers: set[Callable[[], None]] = set()

    async def edit(self, name: str, edit: Edit) -> ScheduleState | None:
        await trio.lowlevel.checkpoint()
        old = self._by_name.get(name)
        self._put(name, edit(old, self._clock().timestamp()))
        for on_edit in self._watchers:
            on_edit()
        return old

    async def by_name(self, after: str | None, limit: int | None) -> Sequence[ScheduleState]:
        await trio.lowlevel.checkpoint()
        start = _order(after or "")
        names = sorted((name for name in self._by_name if _order(name) > start), key=_order)
        return [self._by_name[name] for name in names[:limit]]

    async def due(self, limit: int) -> tuple[Sequence[ScheduleState], float, float]:
        await trio.lowlevel.checkpoint_if_cancelled()
        now = self._clock().timestamp()
        due = [self._by_name[name] for tick, name in self._by_tick[:limit] if tick <= now]
        return due, now, self._by_tick[0][0] if self._by_tick else math.inf

    async def advance(self, schedules: Sequence[ScheduleState]) -> None:
        for new in schedules:
            if (old := self._by_name.get(new.name)) and old.revision == new.revision:
                self._put(new.name, new)

    @asynccontextmanager
    async def watching(self, on_edit: Callable[[], None]) -> AsyncIterator[None]:
        self._watchers.add(on_edit)
        try:
            yield
        finally:
            self._watchers.remove(on_edit)

    def use_clock(self, clock: WallClock) -> None:
        self._clock = clock

    def _put(self, name: str, new: ScheduleState | None) -> None:
        if (old := self._by_name.pop(name, None)) and old.next_tick is not None:
            del self._by_tick[bisect.bisect_left(self._by_tick, (old.next_tick, name))]
        if new is not None:
            self._by_name[name] = new
            if new.next_tick is not None:
                bisect.insort(self._by_tick, (new.next_tick, name))


def _order(name: str) -> str:
    """As in a store, which keeps names escaped."""
    return encode_basestring_ascii(name)[1:-1]
