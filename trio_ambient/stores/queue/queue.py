"""``store.queue(name)``."""

import math
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any

import attrs
import trio

from ...queue.admission import PendingLimits
from ...queue.classifier import Classifier
from ...queue.interface import Due, Sender
from ...queue.records import QueueStatistics, Spending, Throughput, check_period
from ...queue.states import RunState
from ...queue.statistics import Counters
from ...run.handle import QueueDirectory, RunHandle
from ...run.retry import Retry
from ...run.run import running_host, submission_to
from ...sources.cron import Schedules
from ..schedules import StoreSchedules
from . import inspection, records
from .backlog import StoreBacklog
from .client import QueueClient
from .directory import StoreDirectory
from .isolation import Isolation
from .operations import LeaseTerms

MAX_BACKLOG_BYTES = 8 * 2**30

# Without a Retry a failure is final, but a death is not: the run may never have started.
_DEATHS_WITHOUT_RETRY = 5


@attrs.frozen(eq=False)
class SharedByQueues:
    """What all the queues of one open store have in common."""

    directory: StoreDirectory
    retention: float
    worker: str
    isolation: Isolation = attrs.Factory(Isolation)


@attrs.frozen
class StoreQueue:
    """One queue of a store. Any number of processes may submit to it and work on it."""

    _store: Any = attrs.field(repr=False)
    _shared: SharedByQueues = attrs.field(repr=False)
    name: str
    _max_backlog: int = attrs.field(validator=attrs.validators.ge(1))
    _lease: float = attrs.field(validator=attrs.validators.gt(0))

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        priority: float | None = None,
    ) -> RunHandle:
        """Queue a run, as ``AmbientAgent.submit`` does, whether or not any worker is up.

        It meets the workers' filter, keys and flow control when one of them sees it. If cancelled,
        it may have been queued: pass an ``id`` to make a repeat harmless.
        """
        run, due = submission_to(self.name, payload, id, delay, at, priority)
        return RunHandle(
            await self._put(run, due, self._limits(None, None)), self._shared.directory
        )

    async def statistics(self) -> QueueStatistics:
        """The durable totals, of all processes. Cancelling changes nothing."""
        client = self._client
        return await client.database.read(partial(records.statistics, queue=client.queue.stored))

    async def throughput(self, seconds: float = 900.0) -> Throughput:
        """The runs that finished in the last ``seconds``. Cancelling changes nothing.

        Only the latest 5,000 are counted: on a busier queue, the period is as short as theirs.
        """
        check_period(seconds)
        queue = self._client.queue.stored
        return await self._client.database.read(lambda t: inspection.throughput(t, queue, seconds))

    async def spending(self) -> Spending:
        """What counts against the workers' ``Budget`` now. Cancelling changes nothing."""
        client = self._client
        return await client.database.read(partial(inspection.spending, queue=client.queue.stored))

    @property
    def schedules(self) -> Schedules:
        """This queue's schedules. Any ambient agent that runs on it delivers their ticks."""
        return Schedules(StoreSchedules(lambda: nullcontext(self._client.database), self.name))

    @property
    def _client(self) -> QueueClient:
        return self._shared.directory.client(self.name)

    def _limits(self, max_pending: int | None, max_bytes: int | None) -> PendingLimits:
        return PendingLimits(
            max_pending or math.inf, max_bytes or MAX_BACKLOG_BYTES, self._max_backlog
        )

    async def _put(self, run: RunState, due: Due, limits: PendingLimits) -> str:
        await trio.lowlevel.checkpoint_if_cancelled()
        host = running_host()
        sender = Sender(is_own_run=host is not None and host.queue == self.name)
        return (await self._client.put(run, sender, limits, due)).run_id

    def _backlog(
        self,
        classifier: Classifier,
        counters: Counters,
        limits: PendingLimits,
        retry: Retry | None,
        directory: QueueDirectory,
        intake_only: bool,
    ) -> StoreBacklog:
        shared, bare = self._shared, self._client
        terms = LeaseTerms(
            shared.worker, self._lease, retry.attempts if retry else _DEATHS_WITHOUT_RETRY
        )
        return StoreBacklog(
            QueueClient(bare.database, bare.queue, classifier.flow),
            directory,
            shared.isolation,
            classifier,
            counters,
            limits,
            None if intake_only else terms,
            shared.retention,
        )
