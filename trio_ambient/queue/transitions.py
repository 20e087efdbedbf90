"""Moves a run from one state to another, and keeps the counts, indexes and lines in step.

A run stands in its key's line and its session's from its admission to its end. It gets past
``BLOCKED`` only at the head of both. Both are in order of admission, so two runs never wait for
each other.
"""

import json
import math
from itertools import takewhile

from .approvals import withdraw_open
from .flow import Flow
from .journal import call_of
from .messages import Ended, Probe
from .ordering import StartOrder
from .states import (
    BACKLOG,
    BLOCKED,
    COMPLETED,
    DEAD,
    DEADLOCK,
    DELAYED,
    FINAL,
    HAS_TIMER,
    NEW,
    READY,
    RESUMED,
    RUNNING,
    SLEEPING,
    STATUS_OF,
    SUSPENDED,
    Parent,
    RunState,
    why_no_result,
)
from .table import KeyQueueName, RunTable

MAX_UNREPORTED = 100_000
"""Past this many dead letters that ``on_dead`` has yet to hear of, new ones are only logged."""

_LONG_WAIT_SECONDS = 60.0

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
    lines = [(kind, name) for kind, name in named if name is not None]
    if run.parent is None or not (lent := run.parent.lent):
        return lines
    # Children that need what an ancestor holds take turns in a line of their own.
    return [
        (kind, f"{name} in {holder}" if (holder := lent.get(f"{kind}:{name}")) else name)
        for kind, name in lines
    ]


TENANTS_KEY = "tenant's key"
"""The kind of line that has one tenant's part of a key's line, in which flow control looks."""


class Transitions:
    def __init__(self, table: RunTable, flow: Flow, order: StartOrder) -> None:
        self._has_tenants_lines = flow.tenants is not None and flow.compares_triggers
        self._tenants_max_pending = (flow.tenants and flow.tenants.max_pending) or math.inf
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
            if run.is_set_aside and in_backlog:
                run.is_set_aside = False
                totals.set_aside -= 1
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
            if _waits_long(run, now):
                self._set_aside_with_its_lines(run)
        elif new == RESUMED:
            table.resumed.add(run, run.number, 0)

        if run.tenant is not None:
            self._move_in_tenant(run, run.tenant, old, now)

    def make_ready(self, run: RunState, now: float) -> None:
        totals, run.rank = self._totals, now
        if run.head_start:
            run.rank, totals.has_priorities = now - run.head_start, True
        elif totals.has_priorities and not totals.counts[READY]:
            totals.has_priorities = False
        self.move(run, READY, now)

    def join_key_queues(self, run: RunState, now: float) -> None:
        run.position = self._totals.next_ticket()
        for line in self._all_lines_of(run):
            self._table.append_to_key_queue(line, run)
        self.take_place(run, now)

    def take_place(self, run: RunState, now: float) -> None:
        """Give a run that stands in its lines the state that goes with its place there."""
        if (blocker := self.blocker_of(run)) is None:
            self._advance(run, now)
        else:
            self.move(run, BLOCKED, now)
            if _waits_long(blocker, now):
                self._set_aside(run)
            if run.parent is not None:
                self._look_for_deadlock(run, run.parent)

    def change_key_while_running(self, run: RunState, key: str | None, now: float) -> None:
        """It goes on, and those that come after it in its new line wait."""
        if run.position is not None:
            self.leave_key_queues(run, now)
        run.key, run.position = key, self._totals.next_ticket()
        for line in self._all_lines_of(run):
            self._table.append_to_key_queue(line, run)

    def rivals_of(self, run: RunState) -> KeyQueueName:
        """The line of the runs that this one may join or displace: never another tenant's."""
        line = key_queues_of(run)[0]
        return (TENANTS_KEY, json.dumps([line[1], run.tenant])) if self._has_tenants_lines else line

    def set_idle(self, run: RunState, is_idle: bool, now: float) -> None:
        """A running run that has given up its slot does not count against its tenant's limit."""
        if run.idle != is_idle and run.tenant is not None:
            run.idle = is_idle
            tenant = self._table.tenant(run.tenant)
            tenant.running += -1 if is_idle else 1
            self._order.review(tenant, now)
            if tenant.is_idle:
                self._table.release(tenant)

    def set_timer(self, run: RunState, not_before: float, now: float) -> None:
        """Change when a run that is already in its lines may start."""
        run.not_before = not_before
        if run.state == SLEEPING:
            self._advance_if_first(run, now)

    def end(self, run: RunState, state: str, now: float, note: str | None = None) -> None:
        run.finished_at, run.note = now, note
        if state == COMPLETED:
            self._totals.last_success = now
        elif state == DEAD:
            run.not_before = None
            if self._totals.reports_dead and self._totals.unreported < MAX_UNREPORTED:
                self.set_report_time(run, now)
        self.move(run, state, now)
        if run.position is not None:
            self.leave_key_queues(run, now)
        if run.asked:
            self.withdraw_approvals(run, now)
        if run.awaits_signals:
            run.awaits_signals = False
            self._table.await_signals(run, ())
        if run.parent is not None:
            self._tell_parent(run, run.parent)
        self._table.ended(run)

    def set_report_time(self, run: RunState, time: float | None) -> None:
        """When ``on_dead`` is next to hear of a dead letter, if it has not."""
        totals, index = self._totals, self._table.unreported
        totals.unreported += (time is not None) - (run.not_before is not None)
        if run.not_before is not None:
            index.discard(run)
        run.not_before = time
        if time is not None:
            run.ticket = totals.next_ticket()
            index.add(run, time, run.ticket)
            totals.next_report = min(totals.next_report, time)

    def withdraw_approvals(self, run: RunState, now: float) -> None:
        if run.asked:
            withdraw_open(self._table.approvals_of(run), now)

    def blocker_of(self, run: RunState) -> RunState | None:
        for line in key_queues_of(run):
            if (first := self._table.head_of_key_queue(line)) is not run:
                return first
        return None

    def _tell_parent(self, run: RunState, parent: Parent) -> None:
        code, why = why_no_result(run.id, run.state, run.note, run.last_error) or (None, None)
        is_completed = run.state == COMPLETED
        ended = Ended(
            parent.run_id,
            parent.key,
            run.id,
            error_code="run.deadlock" if run.note == DEADLOCK else code,
            error=why,
            result=self._table.result_of(run) if is_completed else None,
            usage=(run.input_tokens, run.output_tokens, run.usd),
            has_undo=is_completed and run.has_undo,
            not_undone=run.not_undone,
        )
        self._table.send(parent.queue, ended)

    def _look_for_deadlock(self, run: RunState, parent: Parent) -> None:
        # One probe serves all the children of a `map` that stand behind the same run.
        call = f"{parent.run_id} {call_of(parent.key)[0]}"
        for line in key_queues_of(run):
            first = self._table.head_of_key_queue(line)
            if first is None or first is run or first.probed_for == call:
                continue
            if first.open_children or first.state == BLOCKED:
                first.probed_for, address = call, self._table.address
                self._table.send(address, Probe(first.id, address, run.id, parent.ancestors))

    def _all_lines_of(self, run: RunState) -> list[KeyQueueName]:
        if self._has_tenants_lines and run.key is not None:
            return [*key_queues_of(run), self.rivals_of(run)]
        return key_queues_of(run)

    def leave_key_queues(self, run: RunState, now: float) -> None:
        for line in self._all_lines_of(run):
            self._table.remove_from_key_queue(line, run)
        run.position = None
        for line in key_queues_of(run):
            if (first := self._table.head_of_key_queue(line)) and first.state == BLOCKED:
                self._advance_if_first(first, now)

    def _advance_if_first(self, run: RunState, now: float) -> None:
        if self.blocker_of(run) is None:
            self._advance(run, now)

    def _advance(self, run: RunState, now: float) -> None:
        if run.not_before is not None and now < run.not_before:
            self.move(run, SLEEPING, now)
        else:
            self.make_ready(run, now)

    def _set_aside(self, run: RunState) -> None:
        """Until it starts, it will not count against the bound that all senders share."""
        self._totals.set_aside += not run.is_set_aside
        run.is_set_aside = True

    def _set_aside_with_its_lines(self, run: RunState) -> None:
        if run.state == SLEEPING:
            self._set_aside(run)
        for line in key_queues_of(run) if run.position is not None else ():
            newest = self._table.newest_in_key_queue(line)
            for other in takewhile(lambda each: each is not run and not each.is_set_aside, newest):
                self._set_aside(other)

    def _move_in_tenant(self, run: RunState, name: str, old: str, now: float) -> None:
        tenant, new = self._table.tenant(name), run.state
        tenant.backlog += _IN_BACKLOG[new] - _IN_BACKLOG[old]
        if _IN_BACKLOG[new] > _IN_BACKLOG[old] and tenant.backlog > self._tenants_max_pending:
            self._set_aside(run)  # it could not be refused, as a follow-up or a retry cannot
        tenant.running += (new == RUNNING) - (old == RUNNING)
        tenant.ready += (new == READY) - (old == READY)
        if old == READY:
            self._table.ready(tenant).discard(run)
        if new == READY:
            self._table.ready(tenant).add(run, run.rank or 0.0, run.ticket or 0)
        self._order.review(tenant, now)
        if tenant.is_idle:
            self._table.release(tenant)


def _waits_long(run: RunState, now: float) -> bool:
    """Whether senders should not be held up for it. For a spent budget, they should."""
    if run.state != SLEEPING:
        return run.state == SUSPENDED
    is_long = (run.not_before or 0.0) > now + _LONG_WAIT_SECONDS
    return is_long and run.gathering_since is None and (run.reason != "budget" or bool(run.tenant))
