"""The queue in memory, as handles and the console see it."""

import heapq
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import trio
from trio.lowlevel import checkpoint

from ...errors import IntakeClosed
from ...events import Event
from ..admission import PendingLimits
from ..approvals import OPEN, ApprovalState, Decision, FoundApproval, approval_not_found
from ..budgets import spending_of
from ..interface import NOW, Consumer, ConsumerTerms, Due, Queue, RunRef, Sender
from ..records import (
    QueueStatistics,
    RunPage,
    RunRecord,
    Search,
    Spending,
    Step,
    Throughput,
    as_date,
    as_record,
    as_steps,
    checked_period,
    not_found,
    queue_statistics,
    short_id,
    throughput_of,
)
from ..signals import SignalState
from ..states import DEAD, FINAL, INCOMING, ON_REQUEST, STATUS_OF, RunState
from .consumer import MemoryConsumer
from .table import MemoryTable

_SEARCHED_PER_CHECKPOINT = 2000


class MemoryQueue(Queue):
    """It starts empty at each ``consume``, and goes on answering after that has ended."""

    durable = False

    def __init__(self, name: str, limits: PendingLimits, max_remembered: int) -> None:
        self.name = name
        self._limits = limits
        self._max_remembered = max_remembered
        self._consumer = MemoryConsumer(self, None, limits, max_remembered)

    @asynccontextmanager
    async def consume(self, terms: ConsumerTerms) -> AsyncIterator[Consumer]:
        self._consumer = MemoryConsumer(self, terms, self._limits, self._max_remembered)
        async with self._consumer.serving():
            yield self._consumer

    async def put(
        self, runs: Sequence[RunState], sender: Sender, due: Due = NOW
    ) -> Sequence[RunRef]:
        # While a worker is up, runs come in through it, so that they are classified.
        raise IntakeClosed(message=f"{self.name!r} is not running, and has no store")

    @property
    def address(self) -> object:
        return self

    @property
    def table(self) -> MemoryTable:
        return self._consumer.table

    async def can_reach(self, other: Queue) -> bool:
        return isinstance(other, MemoryQueue)

    async def put_signal(self, signal: SignalState) -> None:
        await checkpoint()
        self._consumer.signal(signal)

    async def steps_of(self, run: RunRef, brief: bool) -> list[Step]:
        await checkpoint()
        found, consumer = self._find(run), self._consumer
        entries = consumer.table.entries_of(found)
        return as_steps(entries, found.state in FINAL, consumer.epoch, brief=brief)

    async def get_run(self, run: RunRef) -> RunRecord:
        await checkpoint()
        return self._record_of(self._find(run))

    async def wait_for_end(self, run: RunRef) -> RunRecord:
        await checkpoint()
        found = self._find(run)
        while (found := found.joined or found).state not in FINAL:
            await self._consumer.awaited.setdefault(found, trio.Event()).wait()
        return self._record_of(found)

    async def cancel(self, run: RunRef) -> bool:
        await checkpoint()
        consumer = self._consumer
        now = consumer.now()
        was_open = consumer.scheduler.cancel(self._find(run), ON_REQUEST, now)
        consumer.changed()
        return was_open

    async def retry(self, run: RunRef) -> int:
        await checkpoint()
        found, consumer = self._find(run), self._consumer
        if consumer.closed:
            raise IntakeClosed(message="its ambient agent has stopped, and has no store")
        consumer.scheduler.retry(found, now := consumer.now())
        consumer.table.reopen(found)
        consumer.counters.accepted += found.size  # as with a store: the failure stays counted
        if found.state == INCOMING:
            consumer.classify(found, now)
        consumer.changed()
        return found.number

    async def discard(self, run: RunRef) -> None:
        await checkpoint()
        found, consumer = self._find(run), self._consumer
        if found.state == DEAD:
            consumer.table.reopen(found)
        consumer.scheduler.discard(found, trio.current_time())
        consumer.counters.cancelled -= found.size  # its triggers were counted already, as failed

    async def search(self, search: Search) -> RunPage:
        await checkpoint()
        found: list[RunState] = []
        runs = self.table.runs.copy()
        if search.parent_id is not None:
            children = sorted(self.table.children_of(search.parent_id), key=lambda run: run.number)
            runs = {run.id: run for run in children}
        for index, (run_id, run) in enumerate(reversed(runs.items()), 1):
            if not index % _SEARCHED_PER_CHECKPOINT:
                await checkpoint()
            # A batch is also listed under its members' ids, which are passed over.
            if run.id == run_id and _matches(run, search):
                # Children in several queues may share a number, and a page must not part those.
                if len(found) >= search.limit and run.number != found[-1].number:
                    return RunPage(list(map(self._record_of, found)), found[-1].number)
                found.append(run)
        return RunPage(list(map(self._record_of, found)), None)

    async def events_of(self, run: RunRecord, skip: int = 0) -> list[Event]:
        await checkpoint()
        return []

    async def statistics(self) -> QueueStatistics:
        await checkpoint()
        table = self._consumer.table

        def age_of_oldest(states: Sequence[str]) -> float | None:
            runs = table.runs.values() if any(map(table.totals.counts.get, states)) else ()
            oldest = next((run for run in runs if run.state in states), None)
            return None if oldest is None else trio.current_time() - oldest.accepted_at

        return queue_statistics(table.totals, age_of_oldest, self._consumer.epoch)

    async def last_successes(self, sources: Sequence[str]) -> dict[str, datetime | None]:
        await checkpoint()
        known, epoch = self._consumer.successes, self._consumer.epoch
        return {each: as_date(epoch + known[each]) if each in known else None for each in sources}

    async def throughput(self, seconds: float | timedelta = 900.0) -> Throughput:
        seconds = checked_period(seconds)
        await checkpoint()
        table, epoch = self._consumer.table, self._consumer.epoch
        ends = [(epoch + (run.finished_at or 0.0), run.state) for run in table.finished]
        now = epoch + trio.current_time()
        return throughput_of(ends, now - seconds, now, is_all=not table.has_expired_runs)

    async def spending(self, name: str | None = None) -> Spending:
        await checkpoint()
        return spending_of(name, self._used)

    async def find_approvals(self, limit: int, run_id: str | None) -> list[FoundApproval]:
        await checkpoint()
        approvals, now = self._consumer.table.approvals, trio.current_time()
        if run_id is not None:
            found = approvals.get(self._find(run_id), [])[:limit]
        else:
            every = (each for its in approvals.values() for each in its)
            still_open = (each for each in every if each.status_at(now) == OPEN)
            found = heapq.nsmallest(limit, still_open, lambda each: each.ticket)
        return list(map(self._consumer.found, found))

    async def find_approval(self, approval_id: str) -> FoundApproval:
        await checkpoint()
        return self._consumer.found(self._find_approval(approval_id)[1])

    async def decide(self, approval_id: str, decision: Decision) -> FoundApproval:
        await checkpoint()
        consumer = self._consumer
        now = consumer.now()
        run, _ = self._find_approval(approval_id)
        decided = consumer.scheduler.decide(run, approval_id, decision, now)
        consumer.changed()
        return consumer.found(decided)

    def _find(self, run: RunRef) -> RunState:
        runs, found = self.table.runs, None
        if isinstance(run, RunState):
            found = run
        elif isinstance(run, str):
            found = runs.get(run)
        else:
            found = next((each for each in runs.values() if each.number == run), None)
        if found is None:
            raise not_found(run)
        return found.joined or found

    def _find_approval(self, approval_id: str) -> tuple[RunState, ApprovalState]:
        for run, approvals in self._consumer.table.approvals.items():
            for approval in approvals:
                if approval.id == approval_id:
                    return run, approval
        raise approval_not_found(approval_id)

    def _record_of(self, run: RunState) -> RunRecord:
        queue = self._queue_of(run)
        wait = queue._consumer.scheduler.waiting_for(run, trio.current_time())
        return as_record(run, queue.name, wait, queue._consumer.epoch)

    def _queue_of(self, run: RunState) -> "MemoryQueue":
        """A search for a run's children also finds those in other queues."""
        if run.parent is None or run.id in self.table.runs:
            return self
        parent = self.table.runs.get(run.parent.run_id)
        entry = parent and self.table.entry(parent, run.parent.key)
        return entry.queue if entry else self

    def _used(self, is_shared: bool, scope: str) -> int:
        return self._consumer.windows(is_shared).used(scope, trio.current_time())


def _matches(run: RunState, search: Search) -> bool:
    return (
        run.number < search.below
        and search.status in (None, STATUS_OF[run.state])
        and search.short_id in (None, short_id(run.id))
        and search.key in (None, run.key)
        and search.tenant in (None, run.tenant)
        and any(search.source in (None, each.source) for each in run.triggers)
        and any(search.trigger_id in (None, str(each.id)) for each in run.triggers)
    )
