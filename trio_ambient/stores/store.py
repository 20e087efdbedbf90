"""``open_store``: the queue, sessions and watermarks in one database."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from ..errors import AmbientError, missing_extra
from ..events import Event, wire
from ..runtime.job import invocation_id
from ..sessions import Session, SessionService
from . import session_rows, text
from .database import Database
from .drivers.driver import Driver
from .drivers.sqlite import SqliteDriver
from .queue import records
from .queue.queue import StoreQueue
from .queue.records import QueueStatistics, RunRecord
from .queue.rows import Queue
from .sessions import StoreSessions
from .watermark import StoreWatermark

_WEEK = 7 * 24 * 3600.0


class Store:
    """What ``open_store`` gives. A cancelled call returns at once, whole or undone."""

    def __init__(self, database: Database, retention: float) -> None:
        self._database = database
        self._retention = retention
        self.sessions: SessionService = StoreSessions(database, retention)

    def queue(self, name: str, *, max_backlog: int = 100_000, lease: float = 10.0) -> StoreQueue:
        """``lease`` is how many seconds a dead worker's triggers wait to be taken up again."""
        queue = Queue(text.name(name))
        if not 0 < len(queue.name) <= text.MAX_NAME:
            raise ValueError(f"a queue's name cannot be empty or this long: {name!r}")
        return StoreQueue(self._database, queue, max_backlog, lease, self._retention)

    def watermark(self, name: str) -> StoreWatermark:
        return StoreWatermark(self._database, text.name(name))

    async def queues(self) -> dict[str, QueueStatistics]:
        """Every queue that holds a trigger, finished or not."""
        return await self._database.read(
            lambda tx: {
                records.readable(queue): records.queue_statistics(tx, queue)
                for queue in records.queue_names(tx)
            }
        )

    async def runs(
        self, *, status: str | None = None, queue: str | None = None, limit: int = 50
    ) -> list[RunRecord]:
        """The latest triggers, newest first."""
        if status is not None and status not in records.STATES_BY_STATUS:
            raise ValueError(f"status is one of {list(records.STATES_BY_STATUS)}, not {status!r}")
        if limit < 1:
            raise ValueError(f"limit must be positive, not {limit!r}")
        stored = None if queue is None else text.name(queue)
        rows = await self._database.read(lambda tx: records.list_runs(tx, stored, status, limit))
        return await text.decode_all(records.as_record, rows)

    async def dead_letters(self, *, queue: str | None = None) -> list[int]:
        """Their numbers, oldest first."""
        stored = None if queue is None else text.name(queue)
        return await self._database.read(lambda tx: records.dead_letters(tx, stored))

    async def get_run(self, number: int) -> RunRecord:
        return await self._database.read(partial(records.get_run, number=number))

    async def events_of(self, run: RunRecord) -> list[Event]:
        """What the run's attempts stored in this store's sessions."""
        invocation = invocation_id(run.trigger)
        bodies = await self._database.read(lambda tx: session_rows.events_of(tx, invocation))
        return await text.decode_all(wire.loads, bodies)

    async def find_sessions(
        self, session_id: str, *, app_name: str | None = None, user_id: str | None = None
    ) -> list[Session]:
        """The sessions with this id, of any app and user unless those are given."""
        given = {"id": session_id, "app_name": app_name, "user_id": user_id}
        wanted = {column: value for column, value in given.items() if value is not None}
        addresses = await self._database.read(lambda tx: session_rows.addresses(tx, wanted))
        return [found for address in addresses if (found := await self.sessions.get(*address))]

    async def retry(self, number: int) -> int:
        """Queue a dead letter again, with fresh attempts. Returns its new number."""
        queue = Queue(text.name((await self.get_run(number)).queue))
        revive = partial(records.revive, queue=queue, number=number)
        return await self._database.run(revive, lock=queue.lock)

    async def discard(self, number: int) -> None:
        """Give up on a dead letter, which then expires like any finished trigger."""
        await self._database.run(partial(records.discard, number=number))

    def __repr__(self) -> str:
        return f"<Store {self._database.driver.name}>"


@asynccontextmanager
async def open_store(
    location: str | os.PathLike[str], *, retention: float = _WEEK, create: bool = True
) -> AsyncIterator[Store]:
    """Open a SQLite file, or a ``postgresql://`` URL, creating or migrating its tables.

    Finished triggers and per-trigger sessions are deleted after ``retention`` seconds. On exit,
    cancelled or not, the store's thread gets half a second to finish and is then interrupted.
    """
    if not retention > 0:
        raise ValueError(f"retention must be positive, not {retention!r}")
    database = Database(_driver_for(os.fspath(location)))
    async with database.opened(create):
        yield Store(database, retention)


def _driver_for(location: str) -> Driver:
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from .drivers.postgres import PostgresDriver
        except ModuleNotFoundError as error:
            raise missing_extra("postgres", "a PostgreSQL store") from error
        return PostgresDriver(location)
    if re.search(r"^\w{2,}(\+\w+)?:/|password=", location) or location in ("", ":memory:"):
        # Not quoted: it may hold a password.
        raise AmbientError("store.bad_url", "a store is a file's path or a postgresql:// URL")
    return SqliteDriver(Path(location))
