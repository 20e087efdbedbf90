"""Finds, awaits and cancels the runs of the in-memory queue."""

import heapq
import time
from collections.abc import Callable, Iterator

import trio

from ...run.approval import Approval, as_approval
from ...run.handle import RunHandle
from ..approvals import OPEN, ApprovalState, Decision, approval_not_found
from ..records import RunRecord, as_record, not_found
from ..scheduler import Scheduler
from ..states import FINAL, ON_REQUEST, RunState
from .table import MemoryTable


class MemoryDirectory:
    """A ``RunDirectory``. It goes on answering after its ambient agent has stopped."""

    def __init__(
        self,
        name: str,
        table: MemoryTable,
        scheduler: Scheduler,
        now: Callable[[], float],
        changed: Callable[[], None],
    ) -> None:
        self.awaited: dict[RunState, trio.Event] = {}
        self.before_waiting: Callable[[], None] = lambda: None  # for `testing.run_once`
        self._name = name
        self._table = table
        self._scheduler = scheduler
        self._now = now
        self._changed = changed
        self.epoch = time.time() - trio.current_time()

    async def record(self, handle: RunHandle) -> RunRecord:
        await trio.lowlevel.checkpoint()
        return self.record_of(self._find(handle))

    async def final_record(self, handle: RunHandle) -> RunRecord:
        await trio.lowlevel.checkpoint()
        while (run := self._find(handle)).state not in FINAL:
            handle._run = run  # the history may have moved on by the time that we wake
            self.before_waiting()
            await self.awaited.setdefault(run, trio.Event()).wait()
        return self.record_of(run)

    async def cancel(self, handle: RunHandle) -> bool:
        await trio.lowlevel.checkpoint()
        now = self._now()
        was_open = self._scheduler.cancel(self._find(handle), ON_REQUEST, now)
        self._changed()
        return was_open

    async def approvals(self, limit: int, run_id: str | None = None) -> list[Approval]:
        await trio.lowlevel.checkpoint()
        if run_id is not None:
            run = self._find(RunHandle(run_id, self))
            return [self.show(each) for each in self._table.approvals.get(run, [])[:limit]]
        now = trio.current_time()
        found = (each for _, each in self._all_approvals() if each.status_at(now) == OPEN)
        return [self.show(each) for each in heapq.nsmallest(limit, found, lambda a: a.ticket)]

    async def approval(self, approval_id: str) -> Approval:
        await trio.lowlevel.checkpoint()
        return self.show(self._find_approval(approval_id)[1])

    async def decide(self, approval_id: str, decision: Decision) -> Approval:
        await trio.lowlevel.checkpoint()
        now = self._now()
        run, _ = self._find_approval(approval_id)
        decided = self._scheduler.decide(run, approval_id, decision, now)
        self._changed()
        return self.show(decided)

    def show(self, state: ApprovalState) -> Approval:
        return as_approval(state, self._name, self, trio.current_time(), self.epoch)

    def wake_waiters(self, run: RunState) -> None:
        if (ended := self.awaited.pop(run, None)) is not None:
            ended.set()

    def _find(self, handle: RunHandle) -> RunState:
        if (run := handle._run or self._table.runs.get(handle.id)) is None:
            raise not_found(handle.id)
        return run.joined or run

    def _all_approvals(self) -> Iterator[tuple[RunState, ApprovalState]]:
        return ((run, each) for run, its in self._table.approvals.items() for each in its)

    def _find_approval(self, approval_id: str) -> tuple[RunState, ApprovalState]:
        for run, approval in self._all_approvals():
            if approval.id == approval_id:
                return run, approval
        raise approval_not_found(approval_id)

    def record_of(self, run: RunState) -> RunRecord:
        wait = self._scheduler.waiting_for(run, trio.current_time())
        return as_record(run, self._name, wait, self.epoch)
