"""An ambient agent's store: one that the user has opened, or a location opened on demand."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext

import attrs
import trio

from ..queue.approvals import Decision
from ..queue.records import RunRecord
from ..run.approval import Approval
from ..run.handle import RunHandle
from ..stores import Store, StoreQueue, open_store
from ..stores.cursor import StoreCursor, StoreWatermark
from ..stores.database import Database
from ..stores.schedules import StoreSchedules
from ..stores.store import check_location, check_queue_name

StoreOrLocation = Store | str | os.PathLike[str]


@attrs.define
class _SharedStore:
    users: int = 0
    store: Store | None = None
    closer: AsyncExitStack = attrs.Factory(AsyncExitStack)
    lock: trio.Lock = attrs.Factory(trio.Lock)


_shared_stores = trio.lowlevel.RunVar[dict[str, _SharedStore] | None](
    "stores opened on demand", None
)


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


class Storage:
    """Also the ``QueueDirectory`` of the agent's handles, so that they work while it is stopped."""

    def __init__(self, store: StoreOrLocation | None, queue: StoreQueue | None, name: str) -> None:
        # `store=` also supplies sessions and watermarks. `queue=` alone supplies only the queue.
        self.supplies_everything = store is not None
        self.queue_name = name if queue is None else queue.name
        self._queue = queue
        self._where: Store | str
        if queue is not None:
            if store is not None and store is not queue._store:
                raise ValueError("`queue` must be of the open store that is passed as `store`")
            self._where = queue._store
        elif isinstance(store, Store):
            self._where = store
        elif isinstance(store, str | os.PathLike):
            self._where = check_location(store)
        else:
            raise TypeError(
                f"store is an open Store, a path or a URL, not a {type(store).__name__}"
            )
        check_queue_name(self.queue_name)

    def opened(self) -> AbstractAsyncContextManager[Store]:
        return (
            _open_on_demand(self._where)
            if isinstance(self._where, str)
            else nullcontext(self._where)
        )

    def queue_in(self, store: Store) -> StoreQueue:
        return self._queue or store.queue(self.queue_name)

    async def record(self, handle: RunHandle) -> RunRecord:
        async with self.opened() as store:
            return await store._directory.record(handle)

    async def final_record(self, handle: RunHandle) -> RunRecord:
        async with self.opened() as store:
            return await store._directory.final_record(handle)

    async def cancel(self, handle: RunHandle) -> bool:
        async with self.opened() as store:
            return await store._directory.cancel(handle)

    async def approvals(self, limit: int, run_id: str | None = None) -> list[Approval]:
        async with self.opened() as store:
            return await store._directory.approvals(self.queue_name, limit, run_id, self)

    async def approval(self, approval_id: str) -> Approval:
        async with self.opened() as store:
            return await store._directory.approval(approval_id, self)

    async def decide(self, approval_id: str, decision: Decision) -> Approval:
        async with self.opened() as store:
            return await store._directory.decide(approval_id, decision)

    def schedules(self) -> StoreSchedules:
        return StoreSchedules(self._database, self.queue_name)

    @asynccontextmanager
    async def _database(self) -> AsyncIterator[Database]:
        async with self.opened() as store:
            yield store._database


@attrs.frozen
class QueueSourceStorage:
    """Names carry the queue's, so that two agents' sources of one name keep apart."""

    _store: Store
    _queue: StoreQueue

    def cursor(self, name: str) -> StoreCursor:
        return self._store.cursor(f"{self._queue.name}/{name}", lease=self._queue._lease)

    def watermark(self, name: str) -> StoreWatermark:
        return self._store.watermark(f"{self._queue.name}/{name}")
