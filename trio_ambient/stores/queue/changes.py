"""Everything that changes a queue goes through one procedure, under that queue's lock.

So a group of deliveries, endings and a claim shares its reads and its writes, and no two replicas
decide on the same rows at once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from ...errors import AmbientError
from ...queue.flow import NO_FLOW, Flow
from ...queue.scheduler import Scheduler
from ...queue.states import INCOMING, RESUMED, RunState
from ...queue.table import Totals
from ..database import QueueNotice
from ..drivers.driver import Transaction
from .clock import mend_if_clock_went_back
from .rows import QueueName
from .table import SqlTable


@attrs.define
class QueueChange:
    """What an operation works with."""

    tx: Transaction
    queue: QueueName
    table: SqlTable
    scheduler: Scheduler
    now: float
    needs_bodies: list[RunState] = attrs.Factory(list)
    bodies: Callable[[], dict[int, list[str]]] = dict  # of those runs, once they are saved

    def run(self, number: int) -> RunState | None:
        return self.table.run(number)


@attrs.define
class Operation:
    """``apply(change, *arguments)``, with what it will need, so that all can be read at once."""

    apply: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    number: int | None = None  # the run that it changes
    # New runs, each with its trigger as JSON. The operation is passed a list of their copies.
    offers: Sequence[tuple[RunState, str]] = ()
    starts: int = 0


@attrs.frozen(eq=False)
class QueueProcedure:
    """Only a procedure that has the workers' ``flow`` lets time pass, since that may admit runs."""

    queue: QueueName
    flow: Flow | None

    def __call__(self, tx: Transaction, operations: Sequence[Operation]) -> list[Any]:
        flow = self.flow or NO_FLOW
        # Copies, because a procedure that is rolled back runs again.
        offers = [[(copy_of_new(run), body) for run, body in op.offers] for op in operations]
        read_table = partial(
            SqlTable,
            tx,
            self.queue.stored,
            self.flow,
            starts=sum(op.starts for op in operations),
            changing=[op.number for op in operations if op.number is not None],
            offered=[offer for its in offers for offer in its],
        )
        table = read_table()
        if redating := mend_if_clock_went_back(tx, self.queue, table.totals):
            table = read_table()
        had_work, timer = _kinds_of_work(table.totals), table.totals.next_timer
        change = QueueChange(tx, self.queue, table, Scheduler(table, flow), tx.now)
        if redating:
            redating.apply(change)
        if self.flow is not None and tx.now >= timer:
            change.scheduler.fire_timers(tx.now)

        results: list[Any] = [None] * len(operations)
        # Claims go last, so that they can start what the others have made ready.
        for index, op in sorted(enumerate(operations), key=lambda each: each[1].starts > 0):
            new = [run for run, _ in offers[index]]
            arguments = (new, *op.arguments) if new else op.arguments
            try:
                results[index] = op.apply(change, *arguments)
            except AmbientError as refusal:
                results[index] = refusal
        table.save()
        change.bodies = table.triggers.ask_for_bodies(change.needs_bodies)

        sent_to = {QueueName(queue).topic: queue for queue in {queue for queue, _ in table.sent}}
        has_new_work = any(map(bool.__gt__, _kinds_of_work(table.totals), had_work))
        if has_new_work or table.totals.next_timer < timer or table.woken_runs or sent_to:
            tx.broadcasts.update((self.queue.topic, *sent_to))
        tx.broadcasts.update(run.id for run in table.ended_runs if run.awaited)
        happened = (table.ended_runs, table.stopping_runs, table.woken_runs, sent_to)
        tx.notices.append(QueueNotice(self.queue.topic, table.totals, tx.now, self, *happened))
        return results


def copy_of_new(run: RunState) -> RunState:
    copy = RunState(run.id, run.rerun_failed, run.bytes)
    copy.triggers = run.triggers
    copy.take_labels(run)
    copy.parent, copy.signals_since = run.parent, run.signals_since
    copy.submitted_by = run.submitted_by
    return copy


def _kinds_of_work(totals: Totals) -> tuple[bool, ...]:
    """A worker goes on claiming until it sees these false, so only a turn to true is broadcast."""
    counts = totals.counts
    levels = (
        totals.ready_without_tenant,
        totals.tenants_in_turn,
        counts[RESUMED],
        counts[INCOMING],
        totals.mislabelled is not None,
    )
    return tuple(level > 0 for level in levels)
