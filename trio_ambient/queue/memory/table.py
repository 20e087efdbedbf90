"""A ``RunTable`` on dictionaries and heaps."""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from ..approvals import ApprovalState
from ..states import FINAL, SUBMITTED, FailedAttempt, RunState
from ..table import HeapIndex, Index, KeyQueueName, Tenant, Totals, Window

MAX_FINISHED = 1000
MAX_FINISHED_BYTES = 16 * 2**20


class MemoryTable:
    """Keeps the open runs, the latest finished ones, and the latest ``max_remembered`` ids."""

    def __init__(
        self,
        max_remembered: int,
        stopping: Callable[[RunState], None],
        ended: Callable[[RunState], None],
    ) -> None:
        self.totals = Totals()
        self.timers: Index[RunState] = HeapIndex()
        self.resumed: Index[RunState] = HeapIndex()
        self.ready_without_tenant: Index[RunState] = HeapIndex()
        self.turns: Index[Tenant] = HeapIndex()
        self.throttled: Index[Tenant] = HeapIndex()
        self.runs: dict[str, RunState] = {}  # by id. A batch is also under its members' ids
        self.approvals: dict[RunState, list[ApprovalState]] = {}
        self._on_stopping, self._on_ended = stopping, ended
        self._numbers = itertools.count(1)
        self._tenants: dict[str, tuple[Tenant, HeapIndex[RunState]]] = {}
        self._lines: dict[KeyQueueName, OrderedDict[RunState, None]] = {}
        self._windows: OrderedDict[str, Window] = OrderedDict()
        self._remembered: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._max_remembered = max_remembered
        # Submitted runs that are still open, but whose ids no longer fit in `_remembered`.
        self._still_open: dict[tuple[str, str], str] = {}
        self._member_ids: dict[RunState, list[str]] = {}
        self.finished: deque[RunState] = deque()
        self.has_expired_runs = False
        self._finished_bytes = 0
        self._max_finished = min(max_remembered, MAX_FINISHED)

    def ready(self, tenant: Tenant) -> Index[RunState]:
        return self._tenants[tenant.name][1]

    def tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            self._tenants[name] = (Tenant(name), HeapIndex())
        return self._tenants[name][0]

    def release(self, tenant: Tenant) -> None:
        del self._tenants[tenant.name]

    def window(self, scope: str) -> Window:
        if scope not in self._windows:
            self._windows[scope] = Window()
        return self._windows[scope]

    def trim_windows(self, now: float) -> None:
        """Drop expired entries from two windows. Called as often as entries are added."""
        for _ in range(min(2, len(self._windows))):
            scope, window = self._windows.popitem(last=False)
            del window.entries[: bisect.bisect(window.entries, now, key=lambda e: e.expires_at)]
            if window.entries:
                self._windows[scope] = window

    def append_to_key_queue(self, line: KeyQueueName, run: RunState) -> None:
        if line not in self._lines:
            self._lines[line] = OrderedDict()
        self._lines[line][run] = None

    def remove_from_key_queue(self, line: KeyQueueName, run: RunState) -> None:
        del self._lines[line][run]
        if not self._lines[line]:
            del self._lines[line]

    def head_of_key_queue(self, line: KeyQueueName) -> RunState | None:
        return next(iter(self._lines.get(line, ())), None)

    def tail_of_key_queue(self, line: KeyQueueName) -> RunState | None:
        return next(reversed(self._lines.get(line, ())), None)

    def runs_in_key_queue(self, line: KeyQueueName) -> Sequence[RunState]:
        return list(self._lines.get(line, ()))

    def original_of(self, run: RunState) -> str | None:
        trigger = run.triggers[0]
        identity = (trigger.source, trigger.id)
        return self._remembered.get(identity) or self._still_open.get(identity)

    def insert(self, run: RunState) -> None:
        run.number = next(self._numbers)
        self.runs[run.id] = run
        trigger = run.triggers[0]
        self._remember((trigger.source, trigger.id), run.id)

    def join(self, batch: RunState, member: RunState) -> None:
        batch.triggers += member.triggers
        self._remember((member.triggers[0].source, member.triggers[0].id), batch.id)
        if member.number:  # it was a delayed run, whose id is known outside
            self.runs[member.id] = batch
            self._member_ids.setdefault(batch, []).append(member.id)
            self._on_ended(member)

    def forget_triggers(self, run: RunState) -> None:
        for trigger in run.triggers:
            if self._remembered.get((trigger.source, trigger.id)) == run.id:
                del self._remembered[trigger.source, trigger.id]

    def recall_triggers(self, run: RunState) -> bool:
        identities = [(trigger.source, trigger.id) for trigger in run.triggers]
        if any(identity in self._remembered for identity in identities):
            return False
        for identity in identities:
            self._remember(identity, run.id)
        return True

    def add_failure(self, run: RunState, failure: FailedAttempt) -> None:
        run.failures += (failure,)

    def approvals_of(self, run: RunState) -> list[ApprovalState]:
        return self.approvals.setdefault(run, [])

    def stopping(self, run: RunState) -> None:
        self._on_stopping(run)

    def ended(self, run: RunState) -> None:
        finished = self.finished
        finished.append(run)
        self._finished_bytes += run.bytes + (len(run.result) if run.result else 0)
        while len(finished) > self._max_finished or self._finished_bytes > MAX_FINISHED_BYTES:
            self._expire(finished.popleft())
        for trigger in run.triggers if self._still_open else ():
            self._still_open.pop((trigger.source, trigger.id), None)
        self._on_ended(run)

    def reopen(self, run: RunState) -> None:
        """Take a dead letter out of the history, before it is retried or discarded."""
        self.finished.remove(run)
        self._finished_bytes -= run.bytes

    def open_runs(self) -> list[RunState]:
        return [run for id, run in self.runs.items() if run.state not in FINAL and run.id == id]

    def _expire(self, run: RunState) -> None:
        self._finished_bytes -= run.bytes + (len(run.result) if run.result else 0)
        self.totals.counts[run.state] -= 1
        self.has_expired_runs = True
        del self.runs[run.id]
        if run.asked:
            del self.approvals[run]
        if self._member_ids:
            for member_id in self._member_ids.pop(run, ()):
                del self.runs[member_id]

    def _remember(self, identity: tuple[str, str], run_id: str) -> None:
        self._remembered[identity] = run_id
        if len(self._remembered) > self._max_remembered:
            oldest, its_run = self._remembered.popitem(last=False)
            if (
                oldest[0] == SUBMITTED
                and (run := self.runs.get(its_run))
                and run.state not in FINAL
            ):
                self._still_open[oldest] = its_run
