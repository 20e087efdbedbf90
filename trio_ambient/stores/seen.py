"""What a source has already reported, a row for each item. Rows outlast ``retention``."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from ..queue.records import Search, as_date
from . import text
from .database import Database
from .drivers.driver import Row, Transaction
from .queue import inspection

_ROWS_AT_ONCE = 2000  # so that neither the store's thread nor Trio's is kept for long
_SAVE = """
INSERT INTO ambient_seen (source, key, entry) VALUES (?, ?, ?)
ON CONFLICT (source, key) DO UPDATE SET entry = excluded.entry
"""


class StoreSeenItems:
    """``SeenItems`` in a store. It waits out an outage, where an error would stop a source."""

    def __init__(self, database: Database, queue: str, source: str, retention: float) -> None:
        self._database = database
        self._queue, self._name, self._retention = queue, source, retention
        self._source = text.name(f"{queue}/{source}")
        self._lock = text.number("seen")  # with one each, replicas that write two could deadlock

    async def read_all(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        after = ""
        while rows := await self._database.read(partial(self._page, after), math.inf):
            entries.update(json.loads(entry) for _, entry in rows)
            after = rows[-1][0]
        return entries

    async def update(self, entries: Mapping[str, Any]) -> None:
        unwritten = iter(entries.items())
        while some := list(islice(unwritten, _ROWS_AT_ONCE)):
            await self._database.run(partial(self._write, some), lock=self._lock, patience=math.inf)

    async def forgotten_before(self) -> datetime | None:
        def read(tx: Transaction) -> datetime | None:
            newest = Search(source=self._name, limit=1, brief=True)
            for run, _, _ in inspection.find(tx, self._queue, newest)[0].runs:
                return as_date(max(min(run.accepted_at, tx.now - self._retention), 0))
            return None

        return await self._database.read(read, math.inf)

    def _page(self, after: str, tx: Transaction) -> list[Row]:
        select = "SELECT key, entry FROM ambient_seen WHERE source = ? AND key > ?"
        return tx.all(f"{select} ORDER BY key LIMIT ?", self._source, after, _ROWS_AT_ONCE)

    def _write(self, entries: Sequence[tuple[str, Any]], tx: Transaction) -> None:
        saved, deleted = [], []
        for key, value in entries:
            row = (self._source, text.name(key))
            if value is None:
                deleted.append(row)
            else:  # the entry has the whole key, since the column may shorten it
                saved.append((*row, json.dumps([key, value], separators=(",", ":"))))
        tx.run_each(_SAVE, saved)
        tx.run_each("DELETE FROM ambient_seen WHERE source = ? AND key = ?", deleted)
