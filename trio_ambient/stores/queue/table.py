"""A ``RunTable`` that lasts for one transaction.

Rows are read when the scheduler first needs them, and ``save`` writes all that changed in one
statement for each table. The ``prefetch`` methods only gather those reads into fewer statements:
without them, every answer would be the same.
"""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from ...queue.approvals import ApprovalState
from ...queue.flow import NO_FLOW, Flow
from ...queue.journal import Entry
from ...queue.messages import Message
from ...queue.signals import SignalName, SignalState
from ...queue.states import HAS_TIMER, OPEN, RESUMED, FailedAttempt, RunState
from ...queue.table import Index, KeyQueueName, Tenant, Window, scope_of
from ...queue.transitions import TENANTS_KEY, key_queues_of
from ..drivers.driver import Row, Transaction
from ..text import name, readable
from . import rows
from .approvals import ApprovalRows
from .journal import JournalRows, SignalRows
from .paging import START, PagedIndex, SortKey
from .rows import COLUMNS, NOT_BEFORE, POSITION, RANK, TICKET, Forget, TriggerRows
from .settings import has_tenants
from .tenants import TenantRows, WindowRows

Entries = list[tuple[float, int, RunState]]

_BY_NUMBER = f"SELECT {COLUMNS} FROM ambient_runs WHERE number $in_list"
_BY_ID = f"SELECT {COLUMNS} FROM ambient_runs WHERE id = ? AND queue || '' = ?"
_EARLIEST_CHILD = """
SELECT signals_since FROM ambient_runs $indexed_by_ambient_runs_signals
WHERE queue = ? AND signals_since IS NOT NULL ORDER BY signals_since LIMIT 1
"""
_READY = f"""
SELECT {COLUMNS} FROM ambient_runs $indexed_by_ambient_runs_ready
WHERE queue = ? AND tenant_name = ? AND state = 'ready' AND (rank, ticket) > (?, ?)
ORDER BY rank, ticket LIMIT ?
"""
_TIMERS = f"""
SELECT {COLUMNS} FROM ambient_runs $indexed_by_ambient_runs_timer
WHERE queue = ? AND (state = 'delayed' OR state = 'sleeping' OR state = 'suspended')
    AND (not_before, ticket) > (?, ?)
ORDER BY not_before, ticket LIMIT ?
"""
_UNREPORTED = f"""
SELECT {COLUMNS} FROM ambient_runs $indexed_by_ambient_runs_unreported
WHERE queue = ? AND state = 'dead' AND not_before IS NOT NULL AND (not_before + 0, ticket) > (?, ?)
ORDER BY not_before + 0, ticket LIMIT ?
"""
_RESUMED = f"""
SELECT {COLUMNS} FROM ambient_runs $indexed_by_ambient_runs_state
WHERE queue = ? AND state = 'resumed' AND number + 0 > ? ORDER BY number + 0 LIMIT ?
"""
# A line is read from its front (+1) or from its back (-1).
_LINE = {
    (kind, direction): f"""
    SELECT {COLUMNS} FROM ambient_runs $indexed_by_ambient_runs_{column}
    WHERE queue = ? AND {column}_name = ? {condition} AND position {beyond} ?
    ORDER BY position {order} LIMIT ?
    """
    for kind, column, condition in (
        ("key", "key", ""),
        ("session", "session", ""),
        (TENANTS_KEY, "key", "AND tenant_name || '' = ?"),
    )
    for direction, beyond, order in ((1, ">", ""), (-1, "<", "DESC"))
}
_SAVE_TOTALS = """
INSERT INTO ambient_queues (name, totals) VALUES (?, ?)
ON CONFLICT (name) DO UPDATE SET totals = excluded.totals
"""


class SqlTable:
    """A queue's rows, as far as they are needed.

    What is known to be needed is asked for at once, in one round trip: the ``changing`` runs, the
    ids of the new runs that are ``offered`` with their bodies, and the first ``starts`` ready runs.
    """

    def __init__(
        self,
        tx: Transaction,
        queue: str,
        flow: Flow | None,
        *,
        starts: int = 0,
        changing: Sequence[int] = (),
        offered: Sequence[tuple[RunState, str]] = (),
    ) -> None:
        self._tx = tx
        self._queue = queue
        self.sender_has_tenants: bool | None = None  # of the runs that are being put, if it knows
        self._knows_flow = flow is not None
        self._flow = flow = flow or NO_FLOW
        self._page = page = starts or 1
        self.triggers = TriggerRows(tx, queue, self._has_tenants)
        self._take_numbers = tx.ask_for_run_numbers(len(offered))
        read_originals = self.triggers.offer(offered)
        read_changing = tx.ask(_BY_NUMBER, list(changing)) if changing else list
        is_one_tenant = starts and not flow.tenants
        read_first_ready = tx.ask(_READY, queue, "", *START, page) if is_one_tenant else None
        self._stored_totals = tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue)
        self.totals = totals = rows.totals_of(self._stored_totals)
        read_originals()
        self.ended_runs: list[RunState] = []
        self.stopping_runs: list[RunState] = []
        self.woken_runs: list[RunState] = []
        self.sent: list[tuple[str, Message | Forget]] = []
        self.journal = JournalRows(tx)
        self._signals = SignalRows(tx, queue)
        self._by_id: dict[str, RunState | None] = {}
        self._approvals = ApprovalRows(tx, queue)
        self._tenants = TenantRows(tx, queue)
        self._windows = WindowRows(tx, queue, page + 1)
        self._loaded: dict[int, tuple[RunState, Row]] = {}  # each with its values when loaded
        self._new: list[RunState] = []
        self._failures: list[tuple[RunState, FailedAttempt]] = []
        self._ready: dict[str, PagedIndex[RunState]] = {}
        self._lines: dict[tuple[KeyQueueName, int], PagedIndex[RunState]] = {}
        self._directions = (1, -1) if flow.compares_triggers else (1,)
        has_timers = any(totals.counts[state] for state in HAS_TIMER)
        read_ready = partial(self._read_ready, None) if totals.ready_without_tenant else None
        self.timers: Index[RunState] = PagedIndex(self.read_timers if has_timers else None, 8)
        self.unreported: Index[RunState] = PagedIndex(self._read_unreported)
        self.resumed: Index[RunState] = PagedIndex(
            self._read_resumed if totals.counts[RESUMED] else None, page
        )
        self.ready_without_tenant: Index[RunState] = (ready := PagedIndex(read_ready, page))
        self.turns: Index[Tenant] = PagedIndex(
            self._read_turns if totals.tenants_in_turn else None, page
        )
        self.throttled: Index[Tenant] = PagedIndex(self._read_throttled)
        if read_first_ready is not None:
            ready.fill(self._as_ready(read_first_ready()), page)
        self.prefetch_for([run for run, _ in offered], list(map(self._adopt, read_changing())))

    def run(self, number: int) -> RunState | None:
        if number not in self._loaded:
            self.load([number])
        return self._loaded[number][0] if number in self._loaded else None

    def load(self, numbers: Collection[int]) -> list[RunState]:
        """Those of these runs that exist. They must be of this queue."""
        if wanted := [number for number in numbers if number not in self._loaded]:
            for row in self._tx.all(_BY_NUMBER, wanted):
                self._adopt(row)
        return [self._loaded[number][0] for number in numbers if number in self._loaded]

    def load_by_ids(self, run_ids: Iterable[str]) -> None:
        wanted = [run_id for run_id in run_ids if run_id not in self._by_id]
        self._by_id.update(dict.fromkeys(wanted))
        found = self._tx.select_each(_BY_ID, [(name(each), self._queue) for each in wanted])
        self._by_id.update({run.id: run for run in map(self._adopt, found)})

    def prefetch_for(self, arriving: Sequence[RunState], leaving: Sequence[RunState]) -> None:
        """Read the lines and the tenants that these runs are about to enter or leave."""
        self._prefetch_lines(leaving, 1, 2)  # the run itself, and the one that follows it
        for direction in self._directions:
            self._prefetch_lines(arriving, direction, 1)
        if tenants := {run.tenant for run in (*arriving, *leaving) if run.tenant is not None}:
            self._tenants.prefetch(tenants)
            self._prefetch_windows(tenants, 1)

    def forget_runs(self, numbers: Iterable[int]) -> None:
        """These are being deleted, so ``save`` must not write them again."""
        for number in numbers:
            self._loaded.pop(number, None)

    def originals_of_classified(self, runs: Sequence[RunState]) -> dict[str, str | None]:
        """An id is each tenant's own, so only now can we be sure if an incoming run repeats one."""
        runs = sorted(runs, key=lambda run: run.number)  # the first to come, even if due later
        originals = self.triggers.originals_of_classified(runs)
        return {run.id: original for run, original in zip(runs, originals, strict=True)}

    def replace_by_alias(self, duplicate: RunState, original: str) -> None:
        redirect = "UPDATE ambient_run_aliases SET run_id = ? WHERE run_id = ?"
        self._tx.run(redirect, original, duplicate.id)
        alias = (duplicate.id, original, self._tx.now)
        self._tx.insert("ambient_run_aliases", ("alias", "run_id", "checked_at"), [alias])
        self._tx.run("DELETE FROM ambient_run_triggers WHERE run = ?", duplicate.number)
        self._tx.run("DELETE FROM ambient_runs WHERE number = ?", duplicate.number)
        self.forget_runs([duplicate.number])
        self.ended_runs.append(duplicate)  # whoever awaits it must now follow the original

    def save(self) -> None:
        tx = self._tx
        if self._new:
            for run, number in zip(self._new, self._take_numbers(len(self._new)), strict=True):
                run.number = number
        changed = [
            run
            for run, before in self._loaded.values()
            if rows.snapshot_of(run) != before and run.joined is None
        ]
        rows.save_runs(tx, self._queue, (*changed, *self._new))
        self.triggers.save()
        failures = [(run.number, json.dumps(failure)) for run, failure in self._failures]
        tx.insert("ambient_failures", ("run", "failure"), failures)
        self.journal.save()
        rows.save_messages(tx, self.sent)
        self._approvals.save()
        self._tenants.save()
        self._windows.save()
        text = rows.text_of(self.totals)
        if text != self._stored_totals and (
            self._stored_totals or self._new or self.totals.signals or self.totals.options
        ):
            tx.run(_SAVE_TOTALS, self._queue, text)

    # What follows is `RunTable`.

    @property
    def address(self) -> str:
        return readable(self._queue)

    def ready(self, tenant: Tenant) -> PagedIndex[RunState]:
        if tenant.name not in self._ready:
            self._ready[tenant.name] = PagedIndex(partial(self._read_ready, tenant.name))
        return self._ready[tenant.name]

    def tenant(self, name: str) -> Tenant:
        return self._tenants.get(name)

    def release(self, tenant: Tenant) -> None:
        """``save`` deletes the tenants that are idle by then."""

    def window(self, scope: str) -> Window:
        return self._windows.get(scope)

    def append_to_key_queue(self, line: KeyQueueName, run: RunState) -> None:
        for direction in self._directions:
            self._line(line, direction).add(run, direction * (run.position or 0), 0)

    def remove_from_key_queue(self, line: KeyQueueName, run: RunState) -> None:
        for direction in self._directions:
            self._line(line, direction).discard(run)

    def head_of_key_queue(self, line: KeyQueueName) -> RunState | None:
        return self._line(line, 1).first()

    def tail_of_key_queue(self, line: KeyQueueName) -> RunState | None:
        return self._line(line, -1).first()

    def runs_in_key_queue(self, line: KeyQueueName) -> Sequence[RunState]:
        return self._line(line, 1).all()

    def newest_in_key_queue(self, line: KeyQueueName) -> Iterable[RunState]:
        """None are at hand, and against a store's far larger bounds they count for little."""
        return ()

    def original_of(self, run: RunState) -> str | None:
        return self.triggers.original_of(run)

    def insert(self, run: RunState) -> None:
        self._new.append(run)
        self._by_id[run.id] = run
        self.triggers.add(run, 0, run)

    def join(self, batch: RunState, member: RunState) -> None:
        self.triggers.add(batch, batch.size, member)
        if member.number:
            self.ended_runs.append(member)  # whoever awaits it must now follow the batch

    def forget_triggers(self, run: RunState) -> None:
        self.triggers.forget(run)

    def recall_triggers(self, run: RunState) -> bool:
        return self.triggers.recall(run)

    def add_failure(self, run: RunState, failure: FailedAttempt) -> None:
        self._failures.append((run, failure))

    def approvals_of(self, run: RunState) -> list[ApprovalState]:
        return self._approvals.of(run)

    def stopping(self, run: RunState) -> None:
        self.stopping_runs.append(run)

    def ended(self, run: RunState) -> None:
        self.ended_runs.append(run)

    def reopen(self, run: RunState) -> None:
        """Its row is all there is of it."""

    def woken(self, run: RunState) -> None:
        self.totals.wakes += 1
        self.woken_runs.append(run)

    def run_by_id(self, run_id: str) -> RunState | None:
        self.load_by_ids([run_id])
        return self._by_id[run_id]

    def result_of(self, run: RunState) -> str | None:
        select = "SELECT result FROM ambient_runs WHERE number = ?"
        # It was stored by an earlier transaction only if the run had to wait for its children.
        return run.result or (self._tx.value(select, run.number) if run.has_journal else None)

    def send(self, address: str, message: Message | Forget) -> None:
        self.sent.append((address, message))

    def entry(self, run: RunState, key: str) -> Entry | None:
        return self.journal.get(run, key)

    def prefetch_entries(self, run: RunState, keys: Sequence[str]) -> None:
        self.journal.prefetch((run, key) for key in keys)

    def entries_of(self, run: RunState, since: int | None = None) -> Sequence[Entry]:
        return self.journal.of(run, since)

    def put_entry(self, run: RunState, entry: Entry) -> None:
        self.journal.put(run, entry)

    def has_signal(self, tenant: str | None, signal_id: str) -> bool:
        return self._signals.has(tenant, signal_id)

    def add_signal(self, signal: SignalState) -> None:
        self._signals.add(signal)

    def signals(self, name: SignalName, since: float, limit: int) -> Sequence[SignalState]:
        return self._signals.named(name, since, limit)

    def drop_signals(self, before: float, limit: int) -> Sequence[int]:
        places = [(self._queue, state) for state in OPEN if self.totals.counts[state]]
        self.load(rows.numbers_in_state(self._tx, places, 1))
        # All that are loaded, since the row of one that has just moved still has its old state.
        known = [*(run for run, _ in self._loaded.values()), *self._new]
        times = [run.first_signal_time for run in known if run.state in OPEN]
        times += (since for (since,) in self._tx.all(_EARLIEST_CHILD, self._queue))
        return self._signals.drop(min([before, rows.NEVER, *times]), limit)

    def await_signals(self, run: RunState, names: Sequence[SignalName]) -> None:
        self._signals.set_awaited(run, names)

    def take_signal_waiters(self, name: SignalName) -> Sequence[RunState]:
        return self.load(self._signals.take_waiters(name))

    # What follows reads rows.

    def _has_tenants(self) -> bool | None:
        if self._knows_flow:
            return self._flow.tenants is not None
        recorded = has_tenants(self._tx, self._queue)
        return self.sender_has_tenants if recorded is None else self.sender_has_tenants or recorded

    def _adopt(self, row: Row) -> RunState:
        """One object for each run, however it was found."""
        if (known := self._loaded.get(row[0])) is not None:
            return known[0]
        run = rows.run_of(row)
        self._loaded[run.number] = (run, rows.snapshot_of(run))
        return run

    def _line(self, line: KeyQueueName, direction: int) -> PagedIndex[RunState]:
        if (index := self._lines.get((line, direction))) is None:
            index = PagedIndex(partial(self._read_line, line, direction))
            self._lines[line, direction] = index
        return index

    def _read_line(self, line: KeyQueueName, direction: int, after: SortKey, limit: int) -> Entries:
        names = [name(line[1])]
        if line[0] == TENANTS_KEY:
            key, tenant = json.loads(line[1])
            names = [name(key), rows.tenant_name(tenant)]
        place = (self._queue, *names, direction * int(after[0]), limit)
        found = self._tx.all(_LINE[line[0], direction], *place)
        return [(direction * row[POSITION], 0, self._adopt(row)) for row in found]

    def _prefetch_lines(self, runs: Sequence[RunState], direction: int, limit: int) -> None:
        pages: dict[str, dict[str, Entries]] = {}
        for run in runs:
            for kind, text in (
                key_queues_of(run) if run.key is not None or run.session is not None else ()
            ):
                if self._line((kind, text), direction).is_unread:
                    pages.setdefault(kind, {})[text] = []
        for kind, by_name in pages.items():
            start = direction * int(START[0])
            asked = [(self._queue, name(text), start, limit) for text in by_name]
            for row in self._tx.select_each(_LINE[kind, direction], asked):
                run = self._adopt(row)
                by_name[dict(key_queues_of(run))[kind]].append((direction * row[POSITION], 0, run))
            for text, entries in by_name.items():
                self._lines[(kind, text), direction].fill(entries, limit)

    def _read_ready(self, tenant: str | None, after: SortKey, limit: int) -> Entries:
        found = self._tx.all(_READY, self._queue, rows.tenant_name(tenant), *after, limit)
        return self._as_ready(found)

    def _as_ready(self, found: list[Row]) -> Entries:
        return [(row[RANK], row[TICKET], self._adopt(row)) for row in found]

    def _read_resumed(self, after: SortKey, limit: int) -> Entries:
        found = self._tx.all(_RESUMED, self._queue, int(after[0]), limit)
        return [(row[0], 0, self._adopt(row)) for row in found]

    def _read_unreported(self, after: SortKey, limit: int) -> Entries:
        found = self._tx.all(_UNREPORTED, self._queue, *after, limit)
        return [(row[NOT_BEFORE], row[TICKET], self._adopt(row)) for row in found]

    def read_timers(self, after: SortKey, limit: int) -> Entries:
        found = self._tx.all(_TIMERS, self._queue, *after, limit)
        entries = [(row[NOT_BEFORE], row[TICKET], self._adopt(row)) for row in found]
        self.prefetch_for([run for due, _, run in entries if due <= self._tx.now], ())
        return entries

    def _read_turns(self, after: SortKey, limit: int) -> list[tuple[float, int, Tenant]]:
        entries = self._tenants.next_in_turn(after, limit)
        each = math.ceil(self._page / max(len(entries), 1))
        unread = {tenant.name: self.ready(tenant) for _, _, tenant in entries}
        pages: dict[str, Entries] = {t: [] for t, index in unread.items() if index.is_unread}
        asked = [(self._queue, rows.tenant_name(text), *START, each) for text in pages]
        for row in self._tx.select_each(_READY, asked):
            pages[(run := self._adopt(row)).tenant or ""].append((row[RANK], row[TICKET], run))
        for its_name, page in pages.items():
            unread[its_name].fill(page, each)
        self._prefetch_windows(unread, each + 1)
        return entries

    def _read_throttled(self, after: SortKey, limit: int) -> list[tuple[float, int, Tenant]]:
        entries = self._tenants.next_throttled(after, limit)
        self._prefetch_windows([each.name for due, _, each in entries if due <= self._tx.now], 2)
        return entries

    def _prefetch_windows(self, tenants: Iterable[str], page: int) -> None:
        if self._flow.tenants and (throttle := self._flow.tenants.throttle):
            scopes = [scope_of("starts", tenant) for tenant in tenants]
            self._windows.prefetch(scopes, throttle.runs, page)
