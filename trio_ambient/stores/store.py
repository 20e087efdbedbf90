"""``open_store``: the queue, sessions and watermarks in one database."""

import os
import re
import secrets
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from datetime import datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path

import attrs
import trio

from ..errors import AmbientError, missing_extra
from ..events import Event
from ..queue.interface import worker_name
from ..queue.records import QueueStatistics, RunPage, RunRecord, Search, check_limit
from ..run.approval import Approval, as_approval
from ..run.handle import RunHandle
from ..sessions import Session, SessionService
from ..sessions.users import tenant_and_user
from ..values import in_seconds
from . import session_rows, text
from .cursor import StoreCursor, StoreWatermark
from .database import Database
from .drivers.driver import Driver
from .drivers.sqlite import SqliteDriver
from .erasure import Erased, Match, erase
from .queue import inspection, records
from .queue.client import QueueClient
from .queue.leases import Isolation
from .queue.queue import ALL_QUEUES, StoreQueue
from .queue.rows import QueueName
from .queue.settings import MAX_BACKLOG
from .seen import StoreSeenItems
from .sessions import StoreSessions

_WEEK = 7 * 24 * 3600.0


class Store:
    """What ``open_store`` gives. A cancelled call returns at once, whole or undone.

    Where a method takes a run's ``number``, it takes its id too.
    """

    def __init__(self, database: Database, retention: float) -> None:
        self._database = database
        self._retention = retention
        # The random part tells this process from an earlier one that had the same id.
        self._worker = f"{worker_name()}:{secrets.token_hex(3)}"
        self._isolation = Isolation()
        # One client for each queue, so that operations from many tasks share a procedure.
        self._client = lru_cache(256)(lambda name: QueueClient(database, QueueName(name), None))
        self._opened = lambda: nullcontext(self)
        self._all = StoreQueue(self._opened, ALL_QUEUES)
        self.sessions: SessionService = StoreSessions(database, retention)

    def queue(
        self, name: str, *, max_backlog: int = MAX_BACKLOG, lease: float | timedelta = 10.0
    ) -> StoreQueue:
        """``lease`` is how many seconds a dead worker's runs wait to be taken up again."""
        check_queue_name(name)
        return StoreQueue(self._opened, name, max_backlog, in_seconds(lease))

    def watermark(self, name: str) -> StoreWatermark:
        """Where a ``CronTrigger`` records its latest tick."""
        return StoreWatermark(self._database, text.name(name))

    def cursor(self, name: str, *, lease: float | timedelta = 10.0) -> StoreCursor:
        """Where a source records how far it has read. A dead process holds it for ``lease`` s."""
        return StoreCursor(self._database, text.name(name), in_seconds(lease))

    def handle(self, run_id: str) -> RunHandle:
        """For a run of any queue. An unknown id raises ``run.not_found`` when it is used."""
        return RunHandle(self._all, run_id)

    async def approvals(
        self, *, queue: str | None = None, limit: int = 50, run_id: str | None = None
    ) -> list[Approval]:
        """The open approvals, oldest first. With ``run_id``, all that this run has asked for."""
        check_limit(limit)
        found = await self._one_or_all(queue).find_approvals(limit, run_id)
        return [as_approval(each, self._all) for each in found]

    async def approval(self, approval_id: str) -> Approval:
        """Open or not, for as long as its run is kept. Otherwise raises ``approval.not_found``."""
        return as_approval(await self._all.find_approval(approval_id), self._all)

    async def queues(self) -> dict[str, QueueStatistics]:
        """Every queue that holds a run, finished or not."""
        return await self._all._read(records.all_statistics)

    async def queue_names(self) -> list[str]:
        """Every queue that has ever held a run, or has a schedule, in alphabetical order."""
        return await self._all._read(inspection.queue_names)

    async def runs(
        self, *, status: str | None = None, queue: str | None = None, limit: int = 50
    ) -> list[RunRecord]:
        """The latest runs, newest first."""
        return (await self.find_runs(status=status, queue=queue, limit=limit)).runs

    async def find_runs(
        self,
        *,
        queue: str | None = None,
        status: str | None = None,
        source: str | None = None,
        key: Hashable = None,
        tenant: Hashable = None,
        trigger_id: str | None = None,
        short_id: str | None = None,
        before: int | None = None,
        limit: int = 50,
        brief: bool = False,
        parent_id: str | None = None,
    ) -> RunPage:
        """A page of the runs that pass every filter, newest first, with numbers below ``before``.

        ``source`` and ``trigger_id`` match any of a batch's triggers. ``short_id`` is the last 8
        digits of a run's id. ``brief`` is for a list: a long payload or result may be cut to a
        text, and a trigger is sure to have only its ``source`` and ``id``.
        """
        search = Search(
            status, source, key, tenant, trigger_id, before, limit, short_id, brief, parent_id
        )
        return await self._one_or_all(queue).search(search)

    async def dead_letters(self, *, queue: str | None = None) -> list[int]:
        """Their numbers, oldest first."""
        return await self._database.read(lambda tx: records.dead_letters(tx, queue))

    async def get_run(self, number: int | str) -> RunRecord:
        return await self._all.get_run(number)

    async def events_of(self, run: RunRecord) -> list[Event]:
        """What the run's attempts stored in this store's sessions."""
        return await self._all.events_of(run)

    async def find_sessions(
        self, session_id: str, *, app_name: str | None = None, user_id: str | None = None
    ) -> list[Session]:
        """The sessions with this id, of any tenant, and any app and user unless those are given."""
        found = await self._database.read(lambda tx: session_rows.addresses_with_id(tx, session_id))
        wanted = [
            at
            for at in found
            if app_name in (at[0], None) and user_id in (at[1], tenant_and_user(at[1])[1], None)
        ]
        return [session for address in wanted if (session := await self.sessions.get(*address))]

    async def retry(self, number: int | str) -> int:
        """Queue a dead letter again, with fresh attempts. Returns its number, which it keeps."""
        return await self._all.retry(number)

    async def discard(self, number: int | str) -> None:
        """Give up on a dead letter, which then expires like any finished run."""
        await self._all.discard(number)

    async def erase(
        self,
        *,
        queue: str | None = None,
        tenant: Hashable = None,
        user_id: Hashable = None,
        session_id: Hashable = None,
        key: Hashable = None,
    ) -> Erased:
        """Cancel the runs that match every argument given, and delete all that belongs to them.

        That is their children, triggers, journals, approvals, signals, sessions and ``user:``
        state. One argument besides ``queue`` is needed. It waits for the runs to stop and to undo
        their steps, and then rewrites a SQLite file. If it is cancelled or raises, part of that is
        done: call it again.
        """
        return await erase(self._database, Match(queue, tenant, user_id, session_id, key))

    def _one_or_all(self, queue: str | None) -> StoreQueue:
        return self._all if queue is None else StoreQueue(self._opened, queue)

    def __repr__(self) -> str:
        return f"<Store {self._database.driver.name}>"


@asynccontextmanager
async def open_store(
    location: str | os.PathLike[str],
    *,
    retention: float | timedelta = _WEEK,
    create: bool = True,
    clock: Callable[[], datetime] | None = None,
) -> AsyncIterator[Store]:
    """Open a SQLite file, or a ``postgresql://`` URL, creating or migrating its tables.

    Finished runs and per-trigger sessions are deleted after ``retention`` seconds. In tests,
    ``clock`` takes the place of the database's own. On exit, cancelled or not, the store's thread
    gets half a second to finish and is then interrupted.
    """
    if not (retention := in_seconds(retention)) > 0:
        raise ValueError(f"retention must be positive, not {retention!r}")
    database = Database(driver_for(os.fspath(location)), clock)
    async with database.opened(create):
        yield Store(database, retention)


StoreOrLocation = Store | str | os.PathLike[str]


def queue_of(store: StoreOrLocation | None, queue: StoreQueue | None, name: str) -> StoreQueue:
    """The queue that an ambient agent's ``store``, ``queue`` and ``name`` stand for."""
    if queue is not None:
        if store is not None and getattr(store, "_opened", None) is not queue._opened:
            raise ValueError("`queue` must be of the open store that is passed as `store`")
        return queue
    if isinstance(store, Store):
        return store.queue(name)
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store is an open Store, a path or a URL, not a {type(store).__name__}")
    location = check_location(store)
    check_queue_name(name)
    return StoreQueue(partial(_open_on_demand, location), name)


@attrs.define
class _SharedStore:
    users: int = 0
    store: Store | None = None
    closer: AsyncExitStack = attrs.Factory(AsyncExitStack)
    lock: trio.Lock = attrs.Factory(trio.Lock)


_shared_stores = trio.lowlevel.RunVar[dict[str, _SharedStore] | None]("stores", None)


@asynccontextmanager
async def _open_on_demand(location: str) -> AsyncIterator[Store]:
    """The first user opens it and the last closes it, so all of a program's agents share one."""
    if (stores := _shared_stores.get()) is None:
        _shared_stores.set(stores := {})
    shared = stores.setdefault(location, _SharedStore())
    shared.users += 1
    try:
        if shared.store is None:
            async with shared.lock:
                if shared.store is None:
                    shared.store = await shared.closer.enter_async_context(open_store(location))
        yield shared.store
    finally:
        shared.users -= 1
        if not shared.users:
            del stores[location]
            await shared.closer.aclose()


@attrs.frozen
class QueueStorage:
    """A ``SourceStorage``. Its names carry the queue's, so that two agents' sources keep apart."""

    _store: Store
    _queue: StoreQueue
    source_names: Sequence[str]

    def cursor(self, name: str) -> StoreCursor:
        return self._store.cursor(f"{self._queue.name}/{name}", lease=self._queue._lease)

    def watermark(self, name: str) -> StoreWatermark:
        return self._store.watermark(f"{self._queue.name}/{name}")

    def seen(self, name: str) -> StoreSeenItems:
        return StoreSeenItems(self._store._database, self._queue.name, name, self._store._retention)

    @property
    def files(self) -> Sequence[Path]:
        return self._store._database.driver.files


def check_queue_name(name: str) -> None:
    if not 0 < len(text.name(name)) <= text.MAX_NAME:
        raise ValueError(f"a queue's name cannot be empty or this long: {name!r}")


def check_location(location: str | os.PathLike[str]) -> str:
    """Raises what ``open_store`` would before it connects."""
    driver_for(os.fspath(location))
    return os.fspath(location)


def driver_for(location: str, *, may_share: bool = False) -> Driver:
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from .drivers.postgres import PostgresDriver
        except ModuleNotFoundError as error:
            raise missing_extra("postgres", "a PostgreSQL store") from error
        return PostgresDriver(location)
    if re.search(r"^\w{2,}(\+\w+)?:/|password=", location) or location in ("", ":memory:"):
        # The location is left out of the message, since it may hold a password.
        raise AmbientError("store.bad_url", "a store is a file's path or a postgresql:// URL")
    return SqliteDriver(Path(location), may_share=may_share)
