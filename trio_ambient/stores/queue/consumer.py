"""A store's queue, as one worker sees it. A trigger runs at least once."""

import itertools
import logging
import math
import operator
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial

import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from ...queue.admission import PendingLimits
from ...queue.approvals import ApprovalState, FoundApproval
from ...queue.budgets import Account
from ...queue.flow import Flow, WhenBusy
from ...queue.interface import NOW, Attempt, Commit, Consumer, ConsumerTerms, Due, RunRef, Sender
from ...queue.journal import Changes, News, Question
from ...queue.ordering import next_change, startable
from ...queue.records import RunRecord
from ...queue.scheduler import is_suspect
from ...queue.states import (
    CANCELLED,
    COMPLETED,
    DEAD,
    LEASE_LOST,
    OPEN,
    RUNNING,
    SKIPPED,
    Ending,
    Outcome,
    RunState,
)
from ...queue.table import Totals
from ...queue.transitions import key_queues_of
from ...usage import Usage
from ..database import DatabaseRequest, QueueNotice
from ..retention import prune_forever
from . import operations, records
from .ahead import MAX_CLAIM, ClaimsAhead
from .budgets import StoreBudgets
from .changes import Operation
from .client import QueueClient
from .leases import Claim, Isolation, Leases
from .rows import decode_triggers, error_in
from .settings import QueueSettings
from .watcher import QueueWatcher

logger = logging.getLogger("trio_ambient.stores")

_SETTLE_SECONDS = 1.0
_REFUSED_SECONDS = 1.0
# For runs that were claimed ahead. They are quick, so a few slots may get through them all.
_NEW_SLOTS_AT_ONCE = 2
_COUNTED_AS = {Outcome.COMPLETED: COMPLETED, Outcome.FAILED: DEAD, Outcome.CANCELLED: CANCELLED}


class StoreConsumer(Consumer):
    def __init__(
        self,
        client: QueueClient,
        terms: ConsumerTerms,
        lease_terms: operations.LeaseTerms,
        limits: PendingLimits,
        isolation: Isolation,
        settings: QueueSettings,
    ) -> None:
        classifier, counters = terms.classifier, terms.counters
        self._client = client
        self._isolation = isolation
        self._flow: Flow = classifier.flow
        self._counters = counters
        self._limits = limits
        self._settings = settings
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._reporter = trio.lowlevel.ParkingLot()
        self._settled = trio.lowlevel.ParkingLot()
        self._watcher = QueueWatcher(client, classifier, self._look_again)
        self._budgets = StoreBudgets(client, self._flow)
        self._is_worker = not terms.intake_only
        self._terms = lease_terms
        interval = 0.2 if self._flow.when_busy is WhenBusy.REPLACE else 1.0
        self._leases = Leases(client, self._terms, min(interval, self._terms.lease_seconds / 5))
        # Runs that this process put back to wait. Its statistics count them as pending.
        self._deferred: dict[int, RunState] = {}
        self._last_settlement: DatabaseRequest | None = None
        self._suspect_is_next = self._refused = self._sources_ended = self._is_draining = False
        self._wanted: dict[str, trio.Event] = {}  # to be claimed out of turn: see `see_through`
        self._puts_under_way = 0
        self._ahead = ClaimsAhead(
            self._may_claim_ahead,
            self._may_have_work,
            self._claim,
            lambda claim: self._release(claim, Ending(Outcome.CANCELLED)),
            self._dispatcher.unpark_all,
        )

    @property
    def depth(self) -> int:
        return sum(self._watcher.totals.counts[state] for state in OPEN if state != RUNNING)

    @property
    def room(self) -> int:
        most = min(self._limits.runs, self._limits.open_runs - self._watcher.totals.counts[RUNNING])
        return int(most) - self._watcher.totals.pending

    @property
    def epoch(self) -> float:
        return 0.0

    def now(self) -> float:
        return self._watcher.now

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            with self._client.database.notices.listening(self._client.queue.topic, self._hear):
                if self._is_worker:
                    await self._watcher.relabeller.adopt_options()
                async with open_plain_nursery() as nursery:
                    nursery.start_soon(prune_forever, self._client, self._settings)
                    if self._is_worker:
                        nursery.start_soon(self._leases.keep)
                        nursery.start_soon(self._ahead.run)
                        nursery.start_soon(self._budgets.wake_runs_of_other_budgets)
                    nursery.start_soon(self._watcher.run)
                    yield
                    nursery.cancel_scope.cancel()
        finally:
            self._isolation.release(self)
            if (last := self._last_settlement) is not None:
                # Shielded: unless this is written, a shutdown costs each run an attempt.
                with trio.move_on_after(_SETTLE_SECONDS, shield=True):
                    await last.done.wait()
                if not last.done.is_set():
                    logger.warning("some runs' endings are not stored yet: they may run again")

    def put_nowait(self, run: RunState, sender: Sender, due: Due = NOW) -> None:
        """Every run waits for its commit."""

    async def put(
        self, runs: Sequence[RunState], sender: Sender, due: Due = NOW
    ) -> Sequence[RunRef]:
        with sender.waiting():
            if self._watcher.is_behind and any(map(key_queues_of, runs)):
                await self._watcher.let_incoming_go_first()
            self._puts_under_way += 1
            self._ahead.look_again()  # a run that is claimed as it is accepted is written once less
            try:
                accepted = await self._client.put(runs, sender, self._limits, due)
            finally:
                self._puts_under_way -= 1
        for run, each in zip(runs, accepted, strict=False):
            if each.is_duplicate:
                self._counters.count_duplicate(run)
        return [each.run_id for each in accepted]

    async def put_and_commit(self, run: RunState, sender: Sender, commit: Commit) -> RunRef:
        [accepted] = await self.put([run], sender)
        await commit()
        return accepted

    async def wait_for_work(self) -> int:
        # Waiting holds no slot, so neither an idle queue nor an outage starves a shared limiter.
        watcher, ahead = self._watcher, self._ahead
        while True:
            if self._is_draining and not self._wanted:
                # What waits is safe where it is.
                if self._sources_ended and not self._leases.held:
                    return 0
                await self._dispatcher.park()
            elif ahead.ready and not self._wanted:
                return min(len(ahead.ready), _NEW_SLOTS_AT_ONCE)
            elif self._sources_ended and not self._wanted and self._is_empty():
                return 0
            elif ahead.is_on:
                await self._dispatcher.park()
            elif self._refused and not self._is_draining:
                # On a full disk the queue shows work but every claim fails. So as not to spin:
                await trio.sleep(_REFUSED_SECONDS)
                self._refused = False
            elif self._suspect_is_next and not self._is_draining:
                self._suspect_is_next = False
                await self._isolation.reserve(self)
                return MAX_CLAIM
            elif self._isolation.is_reserved:
                await self._isolation.wait_until_free()
            elif self._wanted:
                return len(self._wanted)
            elif startable(watcher.totals, self._flow, now := watcher.now):
                await watcher.let_relabelling_go_first()
                return MAX_CLAIM
            else:
                change = next_change(watcher.totals, self._flow, now)
                with trio.move_on_at(watcher.trio_time_of(change) if change > now else math.inf):
                    await self._dispatcher.park()

    async def claim(self, limit: int) -> list[Claim]:
        if self._ahead.is_on:
            return list(itertools.islice(iter(self.claim_nowait, None), limit))
        return list(map(self._count_start, await self._claim(limit)))

    async def wait_for_claim(self) -> bool:
        if is_on := self._ahead.is_on:
            await self._ahead.wait_for_claim()
        return is_on

    def claim_nowait(self) -> Claim | None:
        ready = self._ahead.ready
        return self._count_start(ready.popleft()) if ready and not self._is_draining else None

    def settle(self, attempt: Attempt, ending: Ending) -> None:
        assert isinstance(attempt, Claim)
        run = attempt.run
        if ending.outcome is Outcome.COMPLETED:
            # A task that the run started may outlive it. Its writes must not need this lease.
            attempt.database = None
        elif attempt.stopped == LEASE_LOST:
            ending = Ending(Outcome.CANCELLED)  # as at a shutdown, which costs no attempt
        if run.ending is None:
            self._counters.running -= run.size
            if (state := _COUNTED_AS.get(ending.outcome)) is not None and ending.wait is None:
                self._counters.count_end(run, state, attempt.stopped)
            else:
                self._deferred[run.number] = RunState(run.id, size=run.size)
        self._release(attempt, ending)
        self._ahead.count_ending()

    def note_success(self, source: str) -> None:
        self._client.send(Operation(operations.note_success, (source,)))

    def record(self, attempt: Attempt, changes: Changes) -> Callable[[], Awaitable[float]]:
        size = sum(len(entry.value or "") for entry in changes.entries)
        size += sum(len(child.body) for child in changes.start)
        request = self._client.send(_of(attempt, operations.record, changes), size)

        async def committed() -> float:
            await request.done.wait()
            if isinstance(request.result, Exception):
                raise request.result
            return float(request.result)

        return committed

    async def news(self, attempt: Attempt, question: Question) -> News:
        if question.signals:
            await self._watcher.let_inbox_go_first()
        news: News = await self._client.ask(_of(attempt, operations.news, question), math.inf)
        return news

    def set_idle(self, attempt: Attempt, is_idle: bool) -> None:
        if attempt.run.tenant is not None and attempt.outcome is None:
            self._client.send(_of(attempt, operations.set_idle, is_idle))

    def waiting_for_room(self) -> AbstractContextManager[object]:
        return nullcontext()

    async def see_through(self, run_id: str) -> None:
        await self._watcher.let_incoming_go_first()
        if self._is_worker:
            tried = self._wanted.setdefault(run_id, trio.Event())
            self._dispatcher.unpark_all()
            await tried.wait()
        while any(claim.run.id == run_id for claim in self._leases.held):
            await self._settled.park()

    def spend(self, attempt: Attempt, usage: Usage) -> None:
        run = attempt.run
        self._budgets.spend(run.tenant, usage)
        self._client.send(Operation(operations.add_usage, (run.number, usage), run.number))

    async def admit_request(self, accounts: Sequence[Account]) -> float:
        return await self._budgets.admit_request(accounts)

    async def request_approval(self, attempt: Attempt, asked: ApprovalState) -> FoundApproval:
        state, now = await self._client.ask(_of(attempt, operations.request_approval, asked))
        return FoundApproval(state, self._client.queue.text, now)

    async def withdraw_approval(self, attempt: Attempt, place: str) -> None:
        await self._client.ask(_of(attempt, operations.withdraw_approval, place))

    async def wait_for_dead_letter(self) -> None:
        watcher = self._watcher
        while watcher.now < watcher.totals.next_report:
            with trio.move_on_at(watcher.trio_time_of(watcher.totals.next_report)):
                await self._reporter.park()

    async def take_dead_letter(self, hold: float) -> RunRecord | None:
        take = Operation(operations.take_dead_letter, (hold,))
        if (number := await self._client.ask(take, math.inf)) is None:
            return None
        read = partial(records.read, numbers=[number])
        return next(iter(await (await self._client.database.read(read, math.inf)).records()), None)

    async def put_off_report(self, record: RunRecord, seconds: float | None) -> None:
        put_off = Operation(operations.put_off_report, (record.number, seconds), record.number)
        await self._client.ask(put_off, math.inf)

    def is_busy(self) -> bool:
        return bool(self._leases.held)

    async def wait_for_change(self) -> None:
        await self._settled.park()

    def drain(self, deadline: float) -> None:
        self._is_draining = True
        self._client.refuse_closed_senders()
        self._ahead.look_again()

    def finish(self) -> None:
        self._sources_ended = True
        self._dispatcher.unpark_all()

    def _may_claim_ahead(self) -> bool:
        """Not where it matters which run starts next, or whether one has started."""
        flow, totals = self._flow, self._watcher.totals
        if flow.compares_triggers or flow.throttle or flow.tenants or totals.has_priorities:
            return False
        is_held_up = self._refused or self._suspect_is_next or self._isolation.is_reserved
        return not (is_held_up or self._is_draining or totals.mislabelled or totals.relabelling)

    def _may_have_work(self) -> bool:
        watcher = self._watcher
        is_coming = self._puts_under_way and self.room > 0 and not watcher.is_behind
        return bool(is_coming or startable(watcher.totals, self._flow, watcher.now))

    def _look_again(self) -> None:
        self._dispatcher.unpark_all()
        self._ahead.look_again()

    async def _claim(self, limit: int) -> list[Claim]:
        isolation = self._isolation
        alone = isolation.is_reserved_for(self)
        if (isolation.is_reserved and not alone) or (self._is_draining and not self._wanted):
            return []
        isolation.count(+1)
        only, lease = list(itertools.islice(self._wanted, limit)), secrets.randbits(63)
        self._leases.being_claimed.add(lease)
        try:
            claims = await self._take(lease, limit, alone, only)
            if claims and not self._counters.running:
                self._ahead.pace.extend_period()
            isolation.count(len(claims))
            self._leases.held.update(claims)
        finally:
            self._leases.being_claimed.remove(lease)
            isolation.count(-1)
            isolation.release(self)
        if alone and claims and is_suspect(claims[0].run):
            isolation.hand_to(claims[0])
        for run_id in only:
            self._wanted.pop(run_id).set()
        return claims

    def _count_start(self, claim: Claim) -> Claim:
        run = claim.run
        if run.ending is None:  # or it only undoes its steps, and is counted for how it ended
            self._counters.running += run.size
            if self._deferred.pop(run.number, None) is None:
                self._counters.accepted += run.size
        return claim

    def _release(self, claim: Claim, ending: Ending) -> None:
        self._leases.held.remove(claim)
        self._settled.unpark_all()
        self._isolation.count(-1)
        self._isolation.release(claim)
        if self._is_draining:
            self._dispatcher.unpark_all()
        is_crash = claim.stalled and ending.outcome is not Outcome.COMPLETED
        arguments = (claim.run.number, claim.run.lease, self._terms if is_crash else ending)
        settle = Operation(operations.settle, arguments, claim.run.number)
        self._last_settlement = self._client.send(settle, len(ending.result or ""))

    async def _take(
        self, lease: int, limit: int, suspects: bool, only: Sequence[str]
    ) -> list[Claim]:
        arguments = (self._terms, lease, limit, suspects, only)
        claim = Operation(operations.claim, arguments, starts=limit)
        try:
            claimed: operations.Claimed = await self._client.ask(claim, patience=0)
            await decode_triggers(claimed.runs, claimed.bodies())
        except (trio.Cancelled, AmbientError) as error:
            # The claim may have been committed all the same.
            self._last_settlement = self._client.send(Operation(operations.release, (lease,)))
            if getattr(error, "code", None) != "store.unavailable":
                raise
            self._refused = True
            return []
        self._suspect_is_next = claimed.suspect_is_next
        database, now = self._client.database, trio.current_time()
        return [
            Claim(
                run,
                run.attempts,
                self,
                error=error_in(run),
                renewed=claimed.began,
                claimed_at=now,
                database=database,
            )
            for run in claimed.runs
        ]

    def _is_empty(self) -> bool:
        watcher = self._watcher
        return watcher.has_totals and not any(watcher.totals.counts[state] for state in OPEN)

    def _hear(self, notice: QueueNotice | None) -> None:
        before = self._watcher.totals
        self._watcher.hear(notice)
        if notice is None:
            return
        self._budgets.hear(notice.totals)
        if any(map(operator.lt, _load(notice.totals), _load(before))):
            self._client.wake_senders()
        for run in notice.stopping:
            for claim in self._leases.held:
                if claim.run.number == run.number and run.stop is not None:
                    claim.stop(run.stop)
        if notice.totals.next_report < before.next_report:
            self._reporter.unpark_all()
        if notice.totals.wakes != before.wakes:
            self._pass_on_wakes(notice.woken, notice.totals.wakes - before.wakes)
        for run in notice.ended:
            self._count_end(run, notice.origin is self._client.procedure)
        if self._deferred and (last := self._last_settlement) and last.done.is_set():
            self._forget_deferred(len(self._deferred) - self.depth - notice.totals.counts[RUNNING])

    def _pass_on_wakes(self, woken: Sequence[RunState], count: int) -> None:
        """If another process has woken some, we cannot tell which."""
        numbers = {run.number for run in woken}
        for claim in self._leases.held:
            if claim.on_news is not None and (count != len(woken) or claim.run.number in numbers):
                claim.on_news()

    def _count_end(self, run: RunState, is_our_doing: bool) -> None:
        """Counts those that ended without being claimed. ``settle`` counts the others."""
        if self._deferred.pop(run.number, None) is not None:
            self._counters.count_end(run, run.state, run.note)
        elif run.state == SKIPPED and is_our_doing:
            self._counters.accepted += run.size
            self._counters.count_end(run, run.state, run.note)

    def _forget_deferred(self, count: int) -> None:
        """Other processes have finished that many. Here they count as released claims."""
        for number in list(itertools.islice(self._deferred, max(count, 0))):
            self._counters.count_end(self._deferred.pop(number), CANCELLED, None)


def _of(attempt: Attempt, apply: Callable[..., object], argument: object) -> Operation:
    """An operation that needs the attempt's lease."""
    return Operation(apply, (attempt.run.number, attempt.run.lease, argument), attempt.run.number)


def _load(totals: Totals) -> tuple[int, ...]:
    """What the queue's bounds count."""
    open_runs = totals.pending + totals.counts[RUNNING]
    return totals.pending, open_runs, totals.bytes, totals.delayed_bytes
