"""``ambient.inspector``: one ambient agent's queue, alike in memory and in a store."""

from collections.abc import Hashable
from datetime import timedelta

from .agents import AgentInvoker, Runner
from .errors import AmbientError
from .events import Event
from .queue.interface import Queue
from .queue.records import (
    QueueStatistics,
    RunPage,
    RunRecord,
    Search,
    Spending,
    Throughput,
    not_found,
)
from .usage import Budget
from .worker.turns import RunnerTriggerConfig


class Inspector:
    """Looks into an ambient agent's queue, and retries or discards its dead letters.

    ``queue`` is the queue's name, ``durable`` says whether it is in a store, and ``budget`` and
    ``has_tenants`` are the agent's. In memory it knows the open runs and the latest finished ones,
    of the latest ``run``. Where a method takes a run's ``number``, it takes its id too. A cancelled
    call has had its whole effect or none.
    """

    def __init__(
        self,
        queue: Queue,
        budget: Budget | None,
        invoker: AgentInvoker | None,
        config: RunnerTriggerConfig,
        has_tenants: bool,
    ) -> None:
        self.queue = queue.name
        self.durable = queue.durable
        self.budget = budget
        self.has_tenants = has_tenants
        self._queue = queue
        self._config = config
        # A runner whose sessions the queue cannot read.
        self._runner: Runner | None = None
        if isinstance(invoker, Runner) and (invoker._was_given_sessions or not queue.durable):
            self._runner = invoker

    async def find_runs(
        self,
        *,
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
        """A page of the runs that pass every filter, as ``Store.find_runs`` gives."""
        search = Search(
            status, source, key, tenant, trigger_id, before, limit, short_id, brief, parent_id
        )
        return await self._queue.search(search)

    async def get_run(self, number: int | str) -> RunRecord:
        """Raises ``run.not_found`` for an unknown run, and for one of another queue."""
        try:
            run = await self._queue.get_run(number)
        except AmbientError as error:
            if error.code != "store.no_such_run":
                raise
            raise not_found(number) from None
        if run.queue != self.queue:
            raise not_found(number)
        return run

    async def events_of(self, run: RunRecord) -> list[Event]:
        """What the run's attempts stored in its session. A handler's runs have none."""
        return await self._events_from(run, 0)

    async def retry(self, number: int | str) -> int:
        """Queue a dead letter again, with fresh attempts. Returns its number, which it keeps.

        Without a store, raises ``IntakeClosed`` once the agent has stopped.
        """
        return await self._queue.retry((await self.get_run(number)).number)

    async def discard(self, number: int | str) -> None:
        """Give up on a dead letter, which then counts as cancelled."""
        await self._queue.discard((await self.get_run(number)).number)

    async def statistics(self) -> QueueStatistics:
        """How many runs the queue has of each status."""
        return await self._queue.statistics()

    async def throughput(self, seconds: float | timedelta = 900.0) -> Throughput:
        """The runs that completed lately, as ``StoreQueue.throughput`` gives."""
        return await self._queue.throughput(seconds)

    async def spending(self) -> Spending:
        """What counts against ``budget`` now."""
        return await self._queue.spending(None if self.budget is None else self.budget.name)

    async def _events_from(self, run: RunRecord, skip: int) -> list[Event]:
        if (events := await self._queue.events_of(run, skip)) or (runner := self._runner) is None:
            return events
        user_id = self._config.session_user(run.tenant, run.user_id)
        session = await runner.sessions.get(runner.app_name, user_id, run.session_id)
        return [e for e in session.events if e.invocation_id == run.id][skip:] if session else []
