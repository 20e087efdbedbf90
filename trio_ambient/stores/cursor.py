"""Where a source keeps its position: ``store.cursor(name)`` and ``store.watermark(name)``."""

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import trio

from .._nursery import open_plain_nursery
from ..errors import AmbientError
from ..sources.cron.alarm import CLOCK_SLIP_SECONDS
from .database import Database, DatabaseRequest, alone
from .drivers.driver import Transaction
from .text import number, to_json

_TAKE = """
INSERT INTO ambient_cursors AS c (name, holder, held_until) VALUES (?, ?, ?)
ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until
WHERE c.holder IS NULL OR c.holder = excluded.holder OR c.held_until NOT BETWEEN ? AND ?
RETURNING 1
"""
_RENEW = "UPDATE ambient_cursors SET held_until = ? WHERE name = ? AND holder = ? RETURNING 1"
_WRITE = """
INSERT INTO ambient_cursors (name, value) VALUES (?, ?)
ON CONFLICT (name) DO UPDATE SET value = excluded.value
"""
# One lock for all of a kind. With one each, two replicas that write two could deadlock.
_CURSOR_LOCK = number("cursors")
_WATERMARK_LOCK = number("watermarks")
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class StoreCursor:
    """Any JSON value, under a name. It waits out an outage, where an error would stop a source.

    A cancelled call returns at once, whole or undone.
    """

    def __init__(self, database: Database, name: str, lease: float) -> None:
        self._lease = lease
        self._database = database
        self._name = name
        self._holder: int | None = None

    async def read(self) -> Any:
        """``None`` if nothing has been written."""
        select = "SELECT value FROM ambient_cursors WHERE name = ?"
        found = await self._database.read(lambda tx: tx.value(select, self._name), math.inf)
        return None if found is None else json.loads(found)

    async def write(self, value: Any) -> None:
        text = None if value is None else to_json(value, lambda: f"cursor {self._name!r}")
        write = partial(self._write, text=text, holder=self._holder)
        await self._database.run(write, lock=_CURSOR_LOCK, patience=math.inf)

    async def delete(self) -> None:
        await self.write(None)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Wait until no other process holds this cursor, and hold it for the block.

        If the hold is lost, as in an outage, the block is cancelled and then simply ends.
        """
        holder = secrets.randbits(63)
        try:
            # This polls because a holder that dies writes nothing, so no commit could wake us. Its
            # hold just runs out, and asking every tenth of a lease adds at most that to a failover.
            while (taken_at := await self._extend(holder, take=True)) is None:  # noqa: ASYNC110
                await trio.sleep(self._lease / 10)
            self._holder = holder
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._keep, holder, taken_at, nursery.cancel_scope)
                yield
                nursery.cancel_scope.cancel()
        finally:
            if self._holder == holder:
                self._holder = None
            release = "UPDATE ambient_cursors SET holder = NULL WHERE name = ? AND holder = ?"
            procedure = alone(lambda tx: tx.run(release, self._name, holder))
            self._database.submit(DatabaseRequest(procedure, None, _CURSOR_LOCK))

    async def _keep(self, holder: int, renewed_at: float | None, block: trio.CancelScope) -> None:
        while renewed_at is not None:
            block.deadline = renewed_at + 0.8 * self._lease
            await trio.sleep(self._lease / 5)
            renewed_at = await self._extend(holder, take=False)
        block.cancel()

    async def _extend(self, holder: int, *, take: bool) -> float | None:
        """Gives Trio's time just before we asked, or ``None`` if another holds the cursor."""

        def extend(tx: Transaction) -> bool:
            until = tx.now + self._lease
            if take:
                # A holder that died while the clock was far ahead must not keep it until then.
                plausible = (tx.now, until + CLOCK_SLIP_SECONDS)
                return bool(tx.all(_TAKE, self._name, holder, until, *plausible))
            return bool(tx.all(_RENEW, until, self._name, holder))

        asked_at = trio.current_time()
        return (
            asked_at
            if await self._database.run(extend, lock=_CURSOR_LOCK, patience=math.inf)
            else None
        )

    def _write(self, tx: Transaction, text: str | None, holder: int | None) -> None:
        select = "SELECT holder FROM ambient_cursors WHERE name = ?"
        if holder is not None and tx.value(select, self._name) != holder:
            raise AmbientError(
                "store.lease_lost", f"another process now holds cursor {self._name!r}"
            )
        tx.run(_WRITE, self._name, text)
        if text is None:
            tx.run("DELETE FROM ambient_cursors WHERE name = ? AND holder IS NULL", self._name)


class StoreWatermark:
    """A ``TickWatermark`` that replicas can share, since it does not move backwards.

    The exception is a time that was written while a clock was far ahead.
    It waits out an outage, where an error would stop the schedule. Cancelling returns at once.
    """

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name

    async def read(self) -> datetime | None:
        select = "SELECT microseconds FROM ambient_watermarks WHERE name = ?"
        found = await self._database.read(
            lambda tx: tx.value(select, self._name), patience=math.inf
        )
        return None if found is None else _EPOCH + int(found) * _MICROSECOND

    async def write(self, cursor: datetime) -> None:
        upsert = (
            "INSERT INTO ambient_watermarks AS w (name, microseconds) VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET microseconds = excluded.microseconds"
            " WHERE excluded.microseconds > w.microseconds OR w.microseconds > ?"
        )

        def write(tx: Transaction) -> None:
            far_ahead = max(tx.now, cursor.timestamp()) + CLOCK_SLIP_SECONDS
            tx.run(upsert, self._name, (cursor - _EPOCH) // _MICROSECOND, int(far_ahead * 10**6))

        await self._database.run(write, lock=_WATERMARK_LOCK, patience=math.inf)
