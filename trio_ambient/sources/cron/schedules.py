"""Schedules that are added and removed while a program runs. They are rows, not tasks."""

import bisect
import builtins
import json
import math
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any, Protocol
from zoneinfo import ZoneInfo

import attrs
import trio

from ...errors import AmbientError
from .alarm import WallClock
from .ticks import MissedTickPolicy, payload_as_json
from .trigger import find_zone, system_clock
from .zoned import ZonedPattern, shared_pattern

MAX_NAME = 200
SOURCE_PREFIX = "schedule:"
_MAX_MEASURED = 1000


@attrs.frozen(kw_only=True)
class Schedule:
    """One of ``schedules.list()``.

    Attributes:
        name: What ``pause``, ``resume`` and ``remove`` find it by.
        expression: Its cron expression.
        timezone: The zone in which that is read.
        payload: What was passed to ``add``, for its ticks to carry.
        missed_tick_policy: What becomes of ticks that were missed.
        paused: Whether it is paused.
        next_tick: ``None`` while it is paused.
    """

    name: str
    expression: str
    timezone: str
    payload: Any = attrs.field(repr=False)
    missed_tick_policy: MissedTickPolicy
    paused: bool
    next_tick: datetime | None


@attrs.frozen(kw_only=True)
class ScheduleState:
    """A schedule as it is kept. Times are whole Unix seconds."""

    name: str
    expression: str
    timezone: str
    payload: str  # as JSON
    policy: str
    cursor: int = 0  # every tick up to here has been dealt with
    next_tick: int | None = None  # `None` while paused
    revision: int = 0  # new at each change by a user, which a tick under way must not undo

    @property
    def pattern(self) -> ZonedPattern:
        return shared_pattern(self.expression, find_zone(self.timezone))

    def ticking_after(self, cursor: int) -> "ScheduleState":
        return attrs.evolve(self, cursor=cursor, next_tick=self.pattern.next_tick(cursor))


Edit = Callable[[ScheduleState | None, float], ScheduleState | None]
"""From a schedule, if there is one, and the time, to what takes its place. It must be pure."""


class ScheduleTable(Protocol):
    """One queue's schedules, in memory or in a store."""

    async def edit(self, name: str, edit: Edit) -> ScheduleState | None:
        """Gives the schedule as it was before."""

    async def by_name(self, after: str | None, limit: int | None) -> Sequence[ScheduleState]: ...

    async def due(self, limit: int) -> tuple[Sequence[ScheduleState], float, float]:
        """The earliest that are due, the time, and when the first of all is due."""

    async def advance(self, schedules: Sequence[ScheduleState]) -> None:
        """Keep these cursors, unless a schedule has another revision or is further on."""

    async def names_ahead(self, seconds: float) -> Sequence[str]:
        """Those whose cursors are more than this far in the future, and that are not paused."""

    def watching(self, on_edit: Callable[[], None]) -> AbstractAsyncContextManager[None]:
        """Call ``on_edit`` whenever any process may have edited one."""

    def use_clock(self, clock: WallClock) -> None: ...


class Schedules:
    """``ambient.schedules`` and ``store.queue(name).schedules``.

    Each tick is a trigger whose source is ``schedule:<name>``. A cancelled call has had its whole
    effect or none.
    """

    def __init__(self, table: ScheduleTable) -> None:
        self._table = table

    async def add(
        self,
        name: str,
        expression: str,
        *,
        timezone: str | ZoneInfo = "UTC",
        payload: Any = None,
        missed_tick_policy: MissedTickPolicy = MissedTickPolicy.SKIP,
    ) -> None:
        """Add a schedule, or replace the one with this name. The arguments are a ``CronTrigger``'s.

        One whose times do not change keeps its position, so a program can add it at every start and
        still catch up on what it missed. One that is paused stays paused.
        """
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise ValueError(f"a schedule's name is a text of 1 to {MAX_NAME} characters: {name!r}")
        if not isinstance(expression, str):
            raise TypeError(f"expression must be a str, got {expression!r}")
        new = ScheduleState(
            name=name,
            expression=" ".join(expression.split()),
            timezone=str(find_zone(timezone)),
            payload=payload_as_json(payload, name),
            policy=MissedTickPolicy(missed_tick_policy).value,
            revision=secrets.randbits(62),
        )
        _ = new.pattern  # a bad expression raises here, in the caller's task
        await self._table.edit(name, partial(_replaced_by, new))

    async def list(
        self, *, after: str | None = None, limit: int | None = None
    ) -> builtins.list[Schedule]:
        """By name. For a page of them, pass ``limit``, and the last name seen as ``after``."""
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be positive, not {limit!r}")
        return [_as_schedule(each) for each in await self._table.by_name(after, limit)]

    async def pause(self, name: str) -> None:
        """Raises ``schedule.not_found`` for an unknown name."""
        await self._edit_existing(name, lambda old, now: attrs.evolve(old, next_tick=None))

    async def resume(self, name: str) -> None:
        """The ticks of the pause are not made up for. Raises as ``pause`` does."""
        await self._edit_existing(
            name, lambda old, now: old if old.next_tick else old.ticking_after(int(now))
        )

    async def remove(self, name: str) -> bool:
        """False if there was none. Runs that its ticks have queued are left alone."""
        return await self._table.edit(name, lambda old, now: None) is not None

    async def _sources(self) -> builtins.list[str]:
        """Of those that metrics cover. A paused one is meant to be silent."""
        first = await self._table.by_name(None, _MAX_MEASURED)
        return [SOURCE_PREFIX + each.name for each in first if each.next_tick is not None]

    def use_clock(self, clock: WallClock) -> None:
        """For tests in memory: tell the time by ``clock``. A store uses that of ``open_store``."""
        self._table.use_clock(clock)

    async def _edit_existing(
        self, name: str, edit: Callable[[ScheduleState, float], ScheduleState]
    ) -> None:
        revision = secrets.randbits(62)

        def if_it_exists(old: ScheduleState | None, now: float) -> ScheduleState | None:
            return old and attrs.evolve(edit(old, now), revision=revision)

        if await self._table.edit(name, if_it_exists) is None:
            raise schedule_not_found(name)


def schedule_not_found(name: str) -> AmbientError:
    return AmbientError("schedule.not_found", f"there is no schedule {name!r}")


def _replaced_by(new: ScheduleState, old: ScheduleState | None, now: float) -> ScheduleState:
    if old and old.next_tick is None:
        return attrs.evolve(new, cursor=old.cursor)
    if old and (old.expression, old.timezone) == (new.expression, new.timezone):
        return new.ticking_after(old.cursor)
    return new.ticking_after(int(now))


def _as_schedule(state: ScheduleState) -> Schedule:
    return Schedule(
        name=state.name,
        expression=state.expression,
        timezone=state.timezone,
        payload=json.loads(state.payload),
        missed_tick_policy=MissedTickPolicy(state.policy),
        paused=state.next_tick is None,
        next_tick=None if state.next_tick is None else _local(state, state.next_tick),
    )


def _local(state: ScheduleState, time: int) -> datetime:
    try:
        return datetime.fromtimestamp(time, find_zone(state.timezone))
    except ValueError:  # a zone that only another host knows must not hide the whole list
        return datetime.fromtimestamp(time, UTC)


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

    async def names_ahead(self, seconds: float) -> Sequence[str]:
        await trio.lowlevel.checkpoint()
        limit = self._clock().timestamp() + seconds
        later = self._by_tick[bisect.bisect_left(self._by_tick, (limit,)) :]
        return [name for _, name in later if self._by_name[name].cursor > limit]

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
