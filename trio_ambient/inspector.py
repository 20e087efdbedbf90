"""``ambient.inspector``: one ambient agent's queue, alike in memory and in a store."""

import time

import trio

from .agents import AgentInvoker, Runner
from .ambient.storage import Storage
from .errors import AmbientError
from .events import Event
from .queue.classifier import Classifier
from .queue.memory.inspection import MemoryInspection
from .queue.records import (
    QueueStatistics,
    RunPage,
    RunRecord,
    Search,
    Spending,
    Throughput,
    check_period,
    not_found,
    queue_statistics,
    throughput_of,
)
from .queue.table import Totals
from .stores import Store


class Inspector:
    """Looks into an ambient agent's queue, and retries or discards its dead letters.

    ``queue`` is the queue's name, ``durable`` says whether it is in a store, and ``budget`` is the
    agent's. In memory it knows the open runs and the latest finished ones, of the latest ``run``.
    Where a method takes a run's ``number``, it takes its id too. A cancelled call has had its whole
    effect or none.
    """

    def __init__(
        self,
        name: str,
        storage: Storage | None,
        classifier: Classifier,
        invoker: AgentInvoker | None,
        user_id: str,
    ) -> None:
        self.queue = name if storage is None else storage.queue_name
        self.durable = storage is not None
        self.budget = classifier.flow.budget
        self._storage = storage
        self._classifier = classifier
        self._runner = invoker if isinstance(invoker, Runner) else None
        self._user_id = user_id
        self._memory: MemoryInspection | None = None  # set by each `run` without a store

    async def find_runs(
        self,
        *,
        status: str | None = None,
        source: str | None = None,
        key: str | None = None,
        tenant: str | None = None,
        trigger_id: str | None = None,
        before: int | None = None,
        limit: int = 50,
    ) -> RunPage:
        """A page of the runs that pass every filter, as ``Store.find_runs`` gives."""
        search = Search(status, source, key, tenant, trigger_id, before, limit)
        if self._storage is not None:
            async with self._storage.opened() as store:
                return await store._directory.find(self.queue, search)
        await trio.lowlevel.checkpoint()
        return RunPage([], None) if self._memory is None else await self._memory.find(search)

    async def get_run(self, number: int | str) -> RunRecord:
        """Raises ``run.not_found`` for an unknown run, and for one of another queue."""
        if self._storage is None:
            return (await self._memory_for(number)).get(number)
        async with self._storage.opened() as store:
            return await self._own_run(store, number)

    async def events_of(self, run: RunRecord) -> list[Event]:
        """What the run's attempts stored in its session. A handler's runs have none."""
        if self._storage is not None:
            async with self._storage.opened() as store:
                in_store = self._runner is None or self._runner.sessions is store.sessions
                if in_store or self._storage.supplies_everything:
                    return await store.events_of(run)
        await trio.lowlevel.checkpoint()
        if (runner := self._runner) is None:
            return []
        session = await runner.sessions.get(runner.app_name, self._user_id, run.session_id)
        return [e for e in session.events if e.invocation_id == run.id] if session else []

    async def retry(self, number: int | str) -> int:
        """Queue a dead letter again, with fresh attempts. Returns its number, which it keeps.

        Without a store, raises ``IntakeClosed`` once the agent has stopped.
        """
        if self._storage is None:
            return (await self._memory_for(number)).retry(number, self._classifier)
        async with self._storage.opened() as store:
            return await store.retry((await self._own_run(store, number)).number)

    async def discard(self, number: int | str) -> None:
        """Give up on a dead letter, which then counts as cancelled."""
        if self._storage is None:
            (await self._memory_for(number)).discard(number)
        else:
            async with self._storage.opened() as store:
                await store.discard((await self._own_run(store, number)).number)

    async def statistics(self) -> QueueStatistics:
        """How many runs the queue has of each status."""
        if self._storage is not None:
            async with self._storage.opened() as store:
                return await self._storage.queue_in(store).statistics()
        await trio.lowlevel.checkpoint()
        return self._memory.statistics() if self._memory else queue_statistics(Totals(), None)

    async def throughput(self, seconds: float = 900.0) -> Throughput:
        """The runs that finished lately, as ``StoreQueue.throughput`` gives."""
        check_period(seconds)
        if self._storage is not None:
            async with self._storage.opened() as store:
                return await self._storage.queue_in(store).throughput(seconds)
        await trio.lowlevel.checkpoint()
        if self._memory is None:
            return throughput_of([], (now := time.time()) - seconds, now, is_all=True)
        return self._memory.throughput(seconds)

    async def spending(self) -> Spending:
        """What counts against ``budget`` now."""
        if self._storage is not None:
            async with self._storage.opened() as store:
                return await self._storage.queue_in(store).spending()
        await trio.lowlevel.checkpoint()
        return self._memory.spending() if self._memory else Spending()

    async def _memory_for(self, number: int | str) -> MemoryInspection:
        await trio.lowlevel.checkpoint()
        if self._memory is None:
            raise not_found(number)
        return self._memory

    async def _own_run(self, store: Store, number: int | str) -> RunRecord:
        try:
            run = await store.get_run(number)
        except AmbientError as error:
            if error.code != "store.no_such_run":
                raise
            raise not_found(number) from None
        if run.queue != self.queue:
            raise not_found(number)
        return run
