"""A ``ScheduleTable`` in a store."""

import json
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import attrs

from ..sources.cron.alarm import WallClock
from ..sources.cron.schedules import SOURCE_PREFIX, Edit, ScheduleState
from .database import Database
from .drivers.driver import Row, Transaction
from .text import decode_all, name, number

_COLUMNS = "definition, cursor_at, next_tick, revision"
_SAVE = f"""
INSERT INTO ambient_schedules (queue, name, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (queue, name) DO UPDATE SET definition = excluded.definition,
    cursor_at = excluded.cursor_at, next_tick = excluded.next_tick, revision = excluded.revision
"""
_TICKING = "FROM ambient_schedules $indexed_by_ambient_schedules_tick WHERE queue = ? AND next_tick"
_ADVANCE = """
UPDATE ambient_schedules SET cursor_at = ?, next_tick = ?
WHERE queue = ? AND name = ? AND revision = ? AND cursor_at <= ?
"""
_SUCCESS = "FROM ambient_successes WHERE queue = ? AND source = ?"
# A schedule that has been removed, perhaps by its own run, must leave no row.
_NOTE_SUCCESS = """
INSERT INTO ambient_successes (queue, source, succeeded_at) SELECT ?, ?, ?
WHERE ? OR EXISTS (SELECT 1 FROM ambient_schedules WHERE queue = ? AND name = ?)
ON CONFLICT (queue, source) DO UPDATE SET succeeded_at = excluded.succeeded_at
"""


def note_success(tx: Transaction, queue: str, source: str) -> None:
    schedule = source.removeprefix(SOURCE_PREFIX)
    tx.run(_NOTE_SUCCESS, queue, name(source), tx.now, schedule == source, queue, name(schedule))


def last_successes(tx: Transaction, queue: str, sources: Sequence[str]) -> list[float | None]:
    asked = [(queue, name(each)) for each in sources]
    found: dict[str, float] = dict(tx.select_each(f"SELECT source, succeeded_at {_SUCCESS}", asked))
    return [found.get(source) for _, source in asked]


class StoreSchedules:
    """``opened`` gives the database, which an ambient agent may have to open first."""

    def __init__(
        self, opened: Callable[[], AbstractAsyncContextManager[Database]], queue: str
    ) -> None:
        self._opened = opened
        self._queue = name(queue)
        self._lock = number("schedules", self._queue)
        self._topic = str(self._lock)

    async def edit(self, name: str, edit: Edit) -> ScheduleState | None:
        async with self._opened() as database:
            old = await database.run(partial(self._edit, name, edit), lock=self._lock)
            database.notices.hear(self._topic)
            return old

    async def by_name(self, after: str | None, limit: int | None) -> Sequence[ScheduleState]:
        select = f"SELECT {_COLUMNS} FROM ambient_schedules WHERE queue = ? AND name > ?"
        page = (self._queue, name(after or ""), 2**62 if limit is None else limit)
        async with self._opened() as database:
            rows = await database.read(lambda tx: tx.all(f"{select} ORDER BY name LIMIT ?", *page))
        return await decode_all(_decode, rows)

    async def due(self, limit: int) -> tuple[Sequence[ScheduleState], float, float]:
        async with self._opened() as database:
            rows, now, first = await database.read(partial(self._due, limit), math.inf)
        return await decode_all(_decode, rows), now, first

    async def advance(self, schedules: Sequence[ScheduleState]) -> None:
        rows = [
            (each.cursor, each.next_tick, self._queue, name(each.name), each.revision, each.cursor)
            for each in schedules
        ]
        async with self._opened() as database:
            await database.run(
                lambda tx: tx.run_each(_ADVANCE, rows), lock=self._lock, patience=math.inf
            )

    async def names_ahead(self, seconds: float) -> Sequence[str]:
        def find(tx: Transaction) -> list[Row]:
            limit = int(tx.now + seconds)
            select = f"SELECT {_COLUMNS} {_TICKING} > ? AND cursor_at > ?"
            return tx.all(select, self._queue, limit, limit)

        async with self._opened() as database:
            rows = await database.read(find, math.inf)
        return [each.name for each in await decode_all(_decode, rows)]

    @asynccontextmanager
    async def watching(self, on_edit: Callable[[], None]) -> AsyncIterator[None]:
        async with self._opened() as database:
            with database.notices.listening(self._topic, lambda notice: on_edit()):
                yield

    def use_clock(self, clock: WallClock) -> None:
        raise ValueError("a store's schedules follow its own clock: pass `clock` to open_store")

    def _edit(self, text: str, edit: Edit, tx: Transaction) -> ScheduleState | None:
        which, key = "ambient_schedules WHERE queue = ? AND name = ?", (self._queue, name(text))
        row = tx.one(f"SELECT {_COLUMNS} FROM {which}", *key)
        old = None if row is None else _decode(row)
        if (new := edit(old, tx.now)) is None:
            tx.run(f"DELETE FROM {which}", *key)
            tx.run(f"DELETE {_SUCCESS}", self._queue, name(SOURCE_PREFIX + text))
        else:
            fields = attrs.asdict(new)
            position = [fields.pop(column) for column in ("cursor", "next_tick", "revision")]
            tx.run(_SAVE, *key, json.dumps(fields), *position)
        tx.broadcasts.add(self._topic)
        return old

    def _due(self, limit: int, tx: Transaction) -> tuple[list[Row], float, float]:
        first = tx.value(
            f"SELECT next_tick {_TICKING} IS NOT NULL ORDER BY next_tick LIMIT 1", self._queue
        )
        if first is None or first > tx.now:
            return [], tx.now, math.inf if first is None else first
        select = f"SELECT {_COLUMNS} {_TICKING} <= ? ORDER BY next_tick LIMIT ?"
        return tx.all(select, self._queue, int(tx.now), limit), tx.now, first


def _decode(row: Row) -> ScheduleState:
    definition, cursor, next_tick, revision = row
    return ScheduleState(
        **json.loads(definition), cursor=cursor, next_tick=next_tick, revision=revision
    )
