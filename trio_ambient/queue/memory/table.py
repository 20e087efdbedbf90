"""A ``RunTable`` on dictionaries and heaps."""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from ..approvals import ApprovalState
from ..journal import CHILD, Entry
from ..messages import Message
from ..signals import SignalName, SignalState
from ..states import FINAL, SUBMITTED, FailedAttempt, RunState
from ..table import HeapIndex, Index, KeyQueueName, Tenant, Totals, Window, Windows

MAX_FINISHED = 1000
MAX_FINISHED_BYTES = 16 * 2**20
_ENTRY_BYTES = 400
_CHILD_BYTES = 1500

_Identity = tuple[str, str, str | None]  # a trigger's source, id and tenant


@attrs.define
class _Journal:
    entries: dict[str, Entry] = attrs.Factory(dict)
    children: OrderedDict[str, Entry] = attrs.Factory(OrderedDict)  # those of them, by revision
    bytes: int = 0


class MemoryTable:
    """Keeps the open runs, the latest finished ones, and the latest ``max_remembered`` ids.

    A child is kept for as long as its parent, and counts among its parent's bytes.
    """

    def __init__(
        self,
        address: Any,
        max_remembered: int,
        stopping: Callable[[RunState], None],
        ended: Callable[[RunState], None],
        woken: Callable[[RunState], None],
    ) -> None:
        self.address = address
        self.outbox: deque[tuple[Any, Message]] = deque()
        self._on_woken = woken
        self.totals = Totals()
        self.timers: Index[RunState] = HeapIndex()
        self.unreported: Index[RunState] = HeapIndex()
        self.resumed: Index[RunState] = HeapIndex()
        self.ready_without_tenant: Index[RunState] = HeapIndex()
        self.turns: Index[Tenant] = HeapIndex()
        self.throttled: Index[Tenant] = HeapIndex()
        self.runs: dict[str, RunState] = {}  # by id. A batch is also under its members' ids
        self.approvals: dict[RunState, list[ApprovalState]] = {}
        self._on_stopping, self._on_ended = stopping, ended
        self.last_number = 0
        self._tenants: dict[str, tuple[Tenant, HeapIndex[RunState]]] = {}
        self._lines: dict[KeyQueueName, OrderedDict[RunState, None]] = {}
        self.windows = Windows()
        self._remembered: OrderedDict[_Identity, str] = OrderedDict()
        self._max_remembered = max_remembered
        # Submitted runs that are still open, but whose ids no longer fit in `_remembered`.
        self._still_open: dict[_Identity, str] = {}
        self._member_ids: dict[RunState, list[str]] = {}
        self.finished: deque[RunState] = deque()
        self.has_expired_runs = False
        self._finished_bytes = 0
        self._max_finished = min(max_remembered, MAX_FINISHED)
        self._journals: dict[RunState, _Journal] = {}
        self._by_parent: dict[str, list[RunState]] = {}  # by their parent's id
        self._signals: dict[SignalName, list[SignalState]] = {}
        self._signals_in_order: deque[SignalState] = deque()
        self._signal_ids: set[tuple[str | None, str | None]] = set()
        self._signal_waiters: dict[SignalName, dict[RunState, None]] = {}
        self._awaited_signals: dict[RunState, Sequence[SignalName]] = {}

    def ready(self, tenant: Tenant) -> Index[RunState]:
        return self._tenants[tenant.name][1]

    def tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            self._tenants[name] = (Tenant(name), HeapIndex())
        return self._tenants[name][0]

    def release(self, tenant: Tenant) -> None:
        del self._tenants[tenant.name]

    def window(self, scope: str) -> Window:
        return self.windows.get(scope)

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

    def newest_in_key_queue(self, line: KeyQueueName) -> Iterable[RunState]:
        return reversed(self._lines.get(line, ()))

    def original_of(self, run: RunState) -> str | None:
        identity = (run.triggers[0].source, run.triggers[0].id, run.tenant)
        return self._remembered.get(identity) or self._still_open.get(identity)

    def insert(self, run: RunState) -> None:
        run.number = self.last_number = self.last_number + 1
        self.runs[run.id] = run
        if run.parent is None:
            self._remember((run.triggers[0].source, run.triggers[0].id, run.tenant), run.id)
        else:
            # The children of one run are listed together, so their numbers must differ.
            theirs = run.parent.queue.table
            run.number = max(run.number, theirs.last_number + (theirs is not self))
            self.last_number = theirs.last_number = run.number
            self._by_parent.setdefault(run.parent.run_id, []).append(run)

    def join(self, batch: RunState, member: RunState) -> None:
        batch.triggers += member.triggers
        self._remember(_identities_of(member)[0], batch.id)
        if member.number:  # it was a delayed run, whose id is known outside
            self.runs[member.id] = batch
            self._member_ids.setdefault(batch, []).append(member.id)
            self._on_ended(member)

    def forget_triggers(self, run: RunState) -> None:
        for identity in _identities_of(run):
            if self._remembered.get(identity) == run.id:
                del self._remembered[identity]

    def recall_triggers(self, run: RunState) -> bool:
        identities = _identities_of(run)
        if all(identity in self._remembered for identity in identities):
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
        if run.parent is not None:
            if run.parent.run_id not in self._by_parent:  # its parent has gone first
                self._forget(run)
            self._on_ended(run)
            return
        finished = self.finished
        finished.append(run)
        self._finished_bytes += self._bytes_of(run)
        while len(finished) > self._max_finished or self._finished_bytes > MAX_FINISHED_BYTES:
            self._expire(finished.popleft())
        for identity in _identities_of(run) if self._still_open else ():
            self._still_open.pop(identity, None)
        self._on_ended(run)

    def reopen(self, run: RunState) -> None:
        if run.parent is None:
            self.finished.remove(run)
            self._finished_bytes -= self._bytes_of(run)

    def woken(self, run: RunState) -> None:
        self._on_woken(run)

    def run_by_id(self, run_id: str) -> RunState | None:
        return self.runs.get(run_id)

    def result_of(self, run: RunState) -> str | None:
        return run.result

    def send(self, address: Any, message: Message) -> None:
        self.outbox.append((address, message))

    def entry(self, run: RunState, key: str) -> Entry | None:
        return journal.entries.get(key) if (journal := self._journals.get(run)) else None

    def prefetch_entries(self, run: RunState, keys: Sequence[str]) -> None:
        """They are all at hand."""

    def entries_of(self, run: RunState, since: int | None = None) -> Sequence[Entry]:
        if (journal := self._journals.get(run)) is None:
            return []
        if since is None:
            return list(journal.entries.values())
        newest_first = reversed(journal.children.values())
        return list(itertools.takewhile(lambda entry: entry.revision > since, newest_first))

    def put_entry(self, run: RunState, entry: Entry) -> None:
        if (journal := self._journals.get(run)) is None:
            journal = self._journals[run] = _Journal()
        old = journal.entries.get(entry.key)
        journal.entries[entry.key] = entry
        if run.state not in FINAL:  # the bytes of a finished run have been counted
            journal.bytes += len(entry.value or "") + (0 if old else _ENTRY_BYTES)
        if entry.kind == CHILD:
            journal.children[entry.key] = entry
            if old is None or old.revision != entry.revision:
                journal.children.move_to_end(entry.key)
            if old is None:
                journal.bytes += _CHILD_BYTES

    def has_signal(self, tenant: str | None, signal_id: str) -> bool:
        return (tenant, signal_id) in self._signal_ids

    def add_signal(self, signal: SignalState) -> None:
        self._signals.setdefault((signal.tenant, signal.name), []).append(signal)
        self._signals_in_order.append(signal)
        if signal.id is not None:
            self._signal_ids.add((signal.tenant, signal.id))

    def signals(self, name: SignalName, since: float, limit: int) -> Sequence[SignalState]:
        named = self._signals.get(name, [])
        first = bisect.bisect_left(named, since, key=lambda each: each.sent_at)
        return named[first : first + limit]

    def drop_signals(self, before: float, limit: int) -> Sequence[int]:
        before = min([before, *(run.first_signal_time for run in self.open_runs())])
        signals = self._signals_in_order
        sizes: list[int] = []
        while signals and signals[0].sent_at < before and len(sizes) < limit:
            signal = signals.popleft()
            self._signal_ids.discard((signal.tenant, signal.id))
            del self._signals[name := (signal.tenant, signal.name)][0]
            if not self._signals[name]:
                del self._signals[name]
            sizes.append(signal.bytes)
        return sizes

    def await_signals(self, run: RunState, names: Sequence[SignalName]) -> None:
        for name in self._awaited_signals.pop(run, ()):
            if (waiters := self._signal_waiters.get(name)) is not None:
                waiters.pop(run, None)
                if not waiters:
                    del self._signal_waiters[name]
        for name in names:
            self._signal_waiters.setdefault(name, {})[run] = None
            self._awaited_signals[run] = names

    def take_signal_waiters(self, name: SignalName) -> Sequence[RunState]:
        return list(self._signal_waiters.pop(name, ()))

    def children_of(self, parent_id: str) -> list[RunState]:
        """In whichever queues they are."""
        journal = self._journals.get(parent) if (parent := self.runs.get(parent_id)) else None
        tables = (
            {self, *(each.queue.table for each in journal.children.values())} if journal else {self}
        )
        return [run for table in tables for run in table._by_parent.get(parent_id, ())]

    def forget_children(self, parent_id: str) -> None:
        for child in self._by_parent.pop(parent_id, ()):
            if child.state in FINAL:
                self._forget(child)

    def open_runs(self) -> list[RunState]:
        return [run for id, run in self.runs.items() if run.state not in FINAL and run.id == id]

    def _expire(self, run: RunState) -> None:
        self._finished_bytes -= self._bytes_of(run)
        self.has_expired_runs = True
        self._forget(run)

    def _bytes_of(self, run: RunState) -> int:
        size = run.bytes + (len(run.result) if run.result else 0)
        return (
            size + self._journals[run].bytes if run.has_journal and run in self._journals else size
        )

    def _forget(self, run: RunState) -> None:
        self.totals.counts[run.state] -= 1
        if run.has_journal and (journal := self._journals.pop(run, None)):
            for queue in {child.queue for child in journal.children.values()}:
                queue.table.forget_children(run.id)
        del self.runs[run.id]
        if self.approvals:
            self.approvals.pop(run, None)
        if self._member_ids:
            for member_id in self._member_ids.pop(run, ()):
                del self.runs[member_id]

    def _remember(self, identity: _Identity, run_id: str) -> None:
        self._remembered[identity] = run_id
        if len(self._remembered) > self._max_remembered:
            oldest, its_run = self._remembered.popitem(last=False)
            if (
                oldest[0] == SUBMITTED
                and (run := self.runs.get(its_run))
                and run.state not in FINAL
            ):
                self._still_open[oldest] = its_run


def _identities_of(run: RunState) -> list[_Identity]:
    return [(trigger.source, trigger.id, run.tenant) for trigger in run.triggers]
