"""Moves a run from one state to another, and keeps the counts, indexes and lines in step.

A run stands in its key's line and its session's from its admission to its end. It gets past
``BLOCKED`` only at the head of both. Both are in order of admission, so two runs never wait for
each other.
"""

from .approvals import withdraw_open
from .ordering import StartOrder
from .states import (
    BACKLOG,
    BLOCKED,
    DELAYED,
    FINAL,
    HAS_TIMER,
    NEW,
    READY,
    RESUMED,
    RUNNING,
    SLEEPING,
    STATUS_OF,
    RunState,
)
from .table import KeyQueueName, RunTable

_STATES = [NEW, *STATUS_OF]
_IN_BACKLOG = {state: int(state in BACKLOG) for state in _STATES}
_HOLDS_BYTES = {state: int(state not in {NEW, DELAYED, RUNNING, *FINAL}) for state in _STATES}
# How each move changes the backlog and its bytes, worked out once: a run makes at least three.
_CHANGES = {
    old: {
        new: (_IN_BACKLOG[new] - _IN_BACKLOG[old], _HOLDS_BYTES[new] - _HOLDS_BYTES[old])
        for new in _STATES
    }
    for old in _STATES
}


def key_queues_of(run: RunState) -> list[KeyQueueName]:
    named = (("key", run.key), ("session", run.session))
    return [(kind, name) for kind, name in named if name is not None]


class Transitions:
    def __init__(self, table: RunTable, order: StartOrder) -> None:
        self._table = table
        self._totals = table.totals
        self._order = order

    def move(self, run: RunState, new: str, now: float) -> None:
        """The one place where a state changes. Set ``rank`` or ``not_before`` first."""
        table, totals, old = self._table, self._totals, run.state
        run.state = new
        counts = totals.counts
        counts[old] -= 1
        counts[new] += 1
        in_backlog, in_bytes = _CHANGES[old][new]
        if in_backlog or in_bytes:
            totals.backlog += in_backlog
            totals.bytes += in_bytes * run.bytes
        elif old == RUNNING and run.tenant is None:
            return  # a run that ends was in no index, and enters none

        if old == READY:
            if run.tenant is None:
                table.ready_without_tenant.discard(run)
                totals.ready_without_tenant -= 1
        elif old in HAS_TIMER:
            table.timers.discard(run)
            totals.delayed_bytes -= run.bytes * (old == DELAYED)
        elif old == RESUMED:
            table.resumed.discard(run)

        if new == READY:
            run.ticket = totals.tickets = totals.tickets + 1
            if run.tenant is None:
                table.ready_without_tenant.add(run, run.rank or 0.0, run.ticket)
                totals.ready_without_tenant += 1
        elif new in HAS_TIMER:
            assert run.not_before is not None
            totals.delayed_bytes += run.bytes * (new == DELAYED)
            run.ticket = totals.next_ticket()
            table.timers.add(run, run.not_before, run.ticket)
            totals.next_timer = min(totals.next_timer, run.not_before)
        elif new == RESUMED:
            table.resumed.add(run, run.number, 0)

        if run.tenant is not None:
            self._move_in_tenant(run, run.tenant, old, now)

    def make_ready(self, run: RunState, now: float) -> None:
        run.rank = now - run.head_start if run.head_start else now
        self.move(run, READY, now)

    def join_key_queues(self, run: RunState, now: float) -> None:
        run.position = self._totals.next_ticket()
        for line in key_queues_of(run):
            self._table.append_to_key_queue(line, run)
        if not self._advance_if_first(run, now):
            self.move(run, BLOCKED, now)

    def set_timer(self, run: RunState, not_before: float, now: float) -> None:
        """Change when a run that is already in its lines may start."""
        run.not_before = not_before
        if run.state == SLEEPING:
            self._advance_if_first(run, now)

    def end(self, run: RunState, state: str, now: float, note: str | None = None) -> None:
        run.finished_at, run.note = now, note
        self.move(run, state, now)
        if run.position is not None:
            self._leave_key_queues(run, now)
        if run.asked:
            withdraw_open(self._table.approvals_of(run), now)
        self._table.ended(run)

    def blocker_of(self, run: RunState) -> RunState | None:
        for line in key_queues_of(run):
            if (first := self._table.head_of_key_queue(line)) is not run:
                return first
        return None

    def _leave_key_queues(self, run: RunState, now: float) -> None:
        lines = key_queues_of(run)
        for line in lines:
            self._table.remove_from_key_queue(line, run)
        run.position = None
        for line in lines:
            if (first := self._table.head_of_key_queue(line)) and first.state == BLOCKED:
                self._advance_if_first(first, now)

    def _advance_if_first(self, run: RunState, now: float) -> bool:
        if self.blocker_of(run) is not None:
            return False
        if run.not_before is not None and now < run.not_before:
            self.move(run, SLEEPING, now)
        else:
            self.make_ready(run, now)
        return True

    def _move_in_tenant(self, run: RunState, name: str, old: str, now: float) -> None:
        tenant, new = self._table.tenant(name), run.state
        tenant.backlog += _IN_BACKLOG[new] - _IN_BACKLOG[old]
        tenant.running += (new == RUNNING) - (old == RUNNING)
        tenant.ready += (new == READY) - (old == READY)
        if old == READY:
            self._table.ready(tenant).discard(run)
        if new == READY:
            self._table.ready(tenant).add(run, run.rank or 0.0, run.ticket or 0)
        self._order.review(tenant, now)
        if tenant.is_idle:
            self._table.release(tenant)
