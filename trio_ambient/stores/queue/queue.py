"""A store's queue, as senders, handles and the console see it."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import trio

from ...errors import AmbientError
from ...events import Event, TriggerEvent, wire
from ...queue.admission import PendingLimits
from ...queue.approvals import Decision, FoundApproval, approval_not_found
from ...queue.interface import NOW, Consumer, ConsumerTerms, Due, Queue, RunRef, Sender
from ...queue.records import (
    QueueStatistics,
    RunPage,
    RunRecord,
    Search,
    Spending,
    Step,
    Throughput,
    as_date,
    as_steps,
    checked_period,
    not_found,
)
from ...queue.signals import SignalLimits, SignalState, checked_signal
from ...queue.states import FINAL, RunState
from ...run.follow_ups import put_once, put_unclassified, run_to_submit
from ...run.handle import RunHandle
from ...run.intake import checked_due, put_all
from ...run.signals import send_signal
from ...sources.cron import Schedules
from .. import session_rows, text
from ..database import PATIENCE_SECONDS, Database, DatabaseRequest, Procedure
from ..drivers.driver import Transaction
from ..schedules import StoreSchedules, last_successes
from . import approvals, inbox, inspection, journal, operations, records
from .changes import Operation
from .client import QueueClient
from .consumer import StoreConsumer
from .rows import QueueName, body_of
from .settings import MAX_BACKLOG, MAX_BACKLOG_BYTES, Program, QueueSettings, has_tenants

if TYPE_CHECKING:
    from ..store import Store

T = TypeVar("T")

ALL_QUEUES = ""
"""No queue has this name. A search of it, or for its approvals, covers the whole store."""

# Without a Retry a failure is final, but a crash is not: the run may never have started.
_CRASHES_WITHOUT_RETRY = 5


@attrs.frozen
class StoreQueue(Queue):
    """One queue of a store. Any number of processes may submit to it and work on it.

    A run's id, or an approval's, is also found if it is of another queue of the same store.
    """

    durable = True

    _opened: Callable[[], AbstractAsyncContextManager["Store"]] = attrs.field(repr=False)
    name: str
    _max_backlog: int = attrs.field(default=MAX_BACKLOG, validator=attrs.validators.ge(1))
    _lease: float = attrs.field(default=10.0, validator=attrs.validators.gt(0))
    _max_pending: float = math.inf
    _max_pending_bytes: int = MAX_BACKLOG_BYTES
    _has_tenants: bool | None = None  # if we know without asking the store
    _program: Program | None = None  # set if nobody chose the name, so another's may be the same
    _app_name: str | None = None  # see `QueueSettings`

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
    ) -> RunHandle:
        """Queue a run, as ``AmbientAgent.submit`` does, whether or not any worker is up.

        It meets the workers' filter, keys and flow control when one of them sees it. If cancelled,
        it may have been queued: pass an ``id`` to make a repeat harmless.
        """
        handles = await self.submit_many([payload], ids=[id], delay=delay, at=at, priority=priority)
        return handles[0]

    async def submit_many(
        self,
        payloads: Iterable[Any],
        *,
        ids: Iterable[str | None] | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
    ) -> list[RunHandle]:
        """``submit`` each payload, in order, with many to a commit.

        If this is cancelled or raises, the first payloads may have been queued: pass ``ids``, one
        for each payload, to make a repeat harmless.
        """
        put_some, make_run = (
            partial(put_once, self, partial(put_unclassified, self)),
            partial(run_to_submit, self.name, priority),
        )
        return await put_all(put_some, payloads, ids, checked_due(delay, at), make_run)

    async def signal(
        self,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        tenant: object = None,
        owner: object = None,
    ) -> None:
        """Send a signal, as ``AmbientAgent.signal`` does, whether or not any worker is up."""
        needs_tenant = tenant is None and bool(await self._read(has_tenants, text.name(self.name)))
        signal = checked_signal(name, payload, id, tenant, needs_tenant, owner)
        await send_signal(self, signal, payload)

    @property
    def schedules(self) -> Schedules:
        """This queue's schedules. Any ambient agent that runs on it delivers their ticks."""
        return Schedules(self._schedule_table())

    async def put(
        self, runs: Sequence[RunState], sender: Sender, due: Due = NOW
    ) -> Sequence[RunRef]:
        async with self._opened() as store:
            if self._program is not None:
                await self._program.check(store._database, QueueName(self.name))
            accepted = await store._client(self.name).put(
                runs, sender, self._limits, due, has_tenants=self._has_tenants
            )
        return [each.run_id for each in accepted]

    @property
    def address(self) -> str:
        return self.name

    async def can_reach(self, other: Queue) -> bool:
        if not isinstance(other, StoreQueue):
            return False
        async with self._database() as ours, other._database() as theirs:
            return ours is theirs or ours.driver.name == theirs.driver.name

    def text_of(self, trigger: TriggerEvent) -> str:
        return body_of(trigger)

    async def put_signal(self, signal: SignalState) -> None:
        limits = SignalLimits(self._max_backlog, self._max_pending_bytes)
        async with self._opened() as store:
            # What a client submitted before this signal must be accepted before it.
            await inbox.take_all(store._database)
            await store._client(self.name).ask(Operation(operations.signal, (signal, limits)))

    async def steps_of(self, run: RunRef, brief: bool) -> list[Step]:
        read = journal.brief_entries_of if brief else journal.entries_of
        async with self._database() as database:
            found = await _locate(database, run)
            entries = await database.read(lambda tx: read(tx, found.number))
        return as_steps(entries, found.state in FINAL, brief=brief)

    async def get_run(self, run: RunRef) -> RunRecord:
        async with self._database() as database:
            return await _read_run(database, run, records.read_each)

    async def wait_for_end(self, run: RunRef) -> RunRecord:
        run_id = str(run)
        async with self._opened() as store:
            database, notices = store._database, store._database.notices
            while True:
                with notices.awaiting(run_id) as may_have_ended:
                    found = await _locate(database, run_id, math.inf)
                    if found.state in FINAL:
                        read = records.read_each_outcome
                        record = await _read_run(database, found.number, read, math.inf)
                        if record.status in FINAL:
                            return record
                    elif found.id != run_id:
                        run_id = found.id  # it has joined a batch
                    elif await _will_hear_of_end(store, found):
                        await may_have_ended.wait()
                if crowd := notices.runs_awaited // 100:
                    # On SQLite, any other process's commit wakes all who wait. Bound that cost.
                    await trio.sleep(0 if database.driver.broadcasts else min(0.02 * crowd, 1))

    async def cancel(self, run: RunRef) -> bool:
        while (was_open := await self._change(run, operations.cancel)) is None:
            pass  # it has just joined a batch, which is what must be cancelled
        return bool(was_open)

    async def retry(self, run: RunRef) -> int:
        return int(await self._change(run, operations.retry))

    async def discard(self, run: RunRef) -> None:
        await self._change(run, operations.discard)

    async def search(self, search: Search) -> RunPage:
        undecoded, older = await self._read(inspection.find, self.name or None, search)
        return RunPage(await undecoded.records(), older)

    async def events_of(self, run: RunRecord, skip: int = 0) -> list[Event]:
        bodies = await self._read(session_rows.events_of, run.id, skip)
        return await text.decode_all(wire.loads, bodies)

    async def statistics(self) -> QueueStatistics:
        return await self._read(records.statistics, text.name(self.name))

    async def last_successes(self, sources: Sequence[str]) -> dict[str, datetime | None]:
        times = await self._read(last_successes, text.name(self.name), sources)
        dates = [None if time is None else as_date(time) for time in times]
        return dict(zip(sources, dates, strict=True))

    async def throughput(self, seconds: float | timedelta = 900.0) -> Throughput:
        seconds = checked_period(seconds)
        return await self._read(inspection.throughput, text.name(self.name), seconds)

    async def spending(self, name: str | None = None) -> Spending:
        return await self._read(inspection.spending, text.name(self.name), name)

    async def find_approvals(self, limit: int, run_id: str | None) -> list[FoundApproval]:
        def read(tx: Transaction) -> list[FoundApproval]:
            if run_id is None:
                found = approvals.oldest_open(
                    tx, records.stored_queues(tx, self.name or None), limit
                )
            elif run := records.locate(tx, [run_id])[0]:
                found = approvals.of_run(tx, run.number)[:limit]
            else:
                raise not_found(run_id)
            return [FoundApproval(state, text.readable(queue), tx.now) for state, queue, _ in found]

        return await self._read(read)

    async def find_approval(self, approval_id: str) -> FoundApproval:
        def read(tx: Transaction) -> FoundApproval:
            if (found := approvals.find(tx, approval_id)) is None:
                raise approval_not_found(approval_id)
            return FoundApproval(found[0], text.readable(found[1]), tx.now)

        return await self._read(read)

    async def decide(self, approval_id: str, decision: Decision) -> FoundApproval:
        async with self._opened():
            found = await self.find_approval(approval_id)
            decide = (operations.decide, approval_id, decision)
            state, now = await self._change(found.state.run_id, *decide)
        return FoundApproval(state, found.queue, now)

    @asynccontextmanager
    async def consume(self, terms: ConsumerTerms) -> AsyncIterator[Consumer]:
        async with self._opened() as store:
            flow = attrs.evolve(terms.classifier.flow, options=terms.classifier.digest)
            terms = attrs.evolve(terms, classifier=attrs.evolve(terms.classifier, flow=flow))
            queue = QueueName(self.name)
            if self._program is not None:
                await self._program.take(store._database, queue)
            bounds = int(min(self._max_pending, self._max_backlog)), int(self._max_pending_bytes)
            max_attempts = terms.max_attempts or _CRASHES_WITHOUT_RETRY
            consumer = StoreConsumer(
                QueueClient(store._database, queue, flow),
                terms,
                operations.LeaseTerms(store._worker, self._lease, max_attempts),
                self._limits,
                store._isolation,
                QueueSettings(store._retention, *bounds, bool(flow.tenants), self._app_name),
            )
            async with consumer.serving():
                yield consumer

    @property
    def _limits(self) -> PendingLimits:
        return PendingLimits(self._max_pending, self._max_pending_bytes, self._max_backlog)

    def _bounded(self, runs: int | None, size: int | None) -> "StoreQueue":
        """This queue, with an ambient agent's ``max_pending`` and ``max_pending_bytes``."""
        return attrs.evolve(
            self, max_pending=runs or math.inf, max_pending_bytes=size or MAX_BACKLOG_BYTES
        )

    def _with_tenants(self, has_tenants: bool) -> "StoreQueue":
        return attrs.evolve(self, has_tenants=has_tenants)

    def _named_after(self, handler: object) -> "StoreQueue":
        return attrs.evolve(self, program=Program.of(handler))

    def _with_sessions_of(self, app_name: str) -> "StoreQueue":
        return attrs.evolve(self, app_name=text.name(app_name))

    def _schedule_table(self) -> StoreSchedules:
        return StoreSchedules(self._database, self.name)

    @asynccontextmanager
    async def _database(self) -> AsyncIterator[Database]:
        async with self._opened() as store:
            yield store._database

    async def _read(self, fn: Callable[..., T], *arguments: object) -> T:
        async with self._database() as database:
            await inbox.take_all(database)
            return await database.read(lambda tx: fn(tx, *arguments))

    async def _change(self, run: RunRef, operation: Callable[..., Any], *arguments: object) -> Any:
        """Apply ``operation(change, number, *arguments)`` under the lock of the run's queue."""
        async with self._opened() as store:
            found = await _locate(store._database, run)
            change = Operation(operation, (found.number, *arguments), found.number)
            return await store._client(text.readable(found.queue)).ask(change)


async def _read_run(
    database: Database, run: RunRef, read: Procedure, patience: float = PATIENCE_SECONDS
) -> RunRecord:
    for _ in range(2):  # it may join a batch between two of the read's statements
        request = DatabaseRequest(read, run, writes=False)
        undecoded: records.UndecodedRuns | None = await database.ask(request, patience)
        if undecoded is not None:
            return (await undecoded.records())[0]
        await inbox.take_all(database, patience)
    raise _not_found(run)


async def _locate(
    database: Database, run: RunRef, patience: float = PATIENCE_SECONDS
) -> records.Located:
    for _ in range(2):  # it may still be in the inbox
        request = DatabaseRequest(records.locate, run, writes=False)
        found: records.Located | None = await database.ask(request, patience)
        if found is not None:
            return found
        await inbox.take_all(database, patience)
    raise _not_found(run)


async def _will_hear_of_end(store: "Store", found: records.Located) -> bool:
    if not store._database.driver.broadcasts:
        return True
    announce = Operation(operations.announce_end, (found.number,), found.number)
    return bool(await store._client(text.readable(found.queue)).ask(announce, math.inf))


def _not_found(run: RunRef) -> AmbientError:
    if isinstance(run, int):
        return AmbientError("store.no_such_run", f"there is no run {run}")
    return not_found(run)
