"""Which ready run starts next.

1. A run whose answer has come goes first, past every limit but the slots.
2. Otherwise the queue's throttle must allow a start.
3. Tenants take turns, one run each. One that is at a limit steps out until it is below it.
4. Within a tenant, the run that became ready first goes first, less its head start.

A run that was behind another of its key becomes ready only when that one ends. It then goes to the
back, so a busy key gets one turn at a time like any other.
"""

import math

from .flow import Flow
from .states import READY, RESUMED, RunState
from .table import RunTable, Tenant, Totals, scope_of


def startable(totals: Totals, flow: Flow, now: float) -> int:
    """At most how many runs may start now."""
    resumed = totals.counts[RESUMED]
    if flow.throttle and now < totals.throttled_until:
        return resumed
    return resumed + (
        totals.counts[READY] if totals.tenants_in_turn else totals.ready_without_tenant
    )


def next_change(totals: Totals, flow: Flow, now: float) -> float:
    """When time alone may next make a run startable."""
    if flow.throttle and totals.counts[READY] and now < totals.throttled_until:
        return min(totals.next_timer, totals.throttled_until)
    return totals.next_timer


class StartOrder:
    def __init__(self, table: RunTable, flow: Flow) -> None:
        self._table = table
        self._totals = table.totals
        self._throttle = flow.throttle
        self._limits = flow.tenants
        self.counts_every_start = bool(flow.throttle or flow.tenants)

    def next_run(self, now: float) -> RunState | None:
        table, totals = self._table, self._totals
        if totals.counts[RESUMED]:
            return table.resumed.first()
        if self._throttle and now < self._note_throttle():
            return None
        tenant = self._next_tenant(now) if totals.tenants_in_turn else None
        if tenant is not None and (
            not totals.ready_without_tenant or (tenant.turn or 0) < totals.turn_without_tenant
        ):
            return table.ready(tenant).first()
        return table.ready_without_tenant.first() if totals.ready_without_tenant else None

    def count_start(self, run: RunState, now: float) -> None:
        """Charge a ready run's start to the throttles, and end its tenant's turn."""
        if self._throttle:
            self._table.window("starts").add(1, now, self._throttle.per)
            self._note_throttle()
        if run.tenant is None:
            self._totals.turn_without_tenant = self._totals.tickets + 1
            return
        self._step_out(self._table.tenant(run.tenant))
        if self._limits and (throttle := self._limits.throttle):
            self._table.window(scope_of("starts", run.tenant)).add(1, now, throttle.per)

    def review(self, tenant: Tenant, now: float) -> None:
        """Put the tenant in the round, among the throttled, or in neither, as its counts say."""
        most = self._limits.max_running if self._limits else None
        if not tenant.ready or tenant.running >= (most or math.inf):
            self._step_out(tenant)
        elif now < (free_at := self._free_at(tenant)):
            self._step_out(tenant)
            tenant.throttled_until, tenant.ticket = free_at, self._totals.next_ticket()
            self._table.throttled.add(tenant, free_at, tenant.ticket)
            self._totals.next_timer = min(self._totals.next_timer, free_at)
        elif tenant.turn is None:
            self._step_out(tenant)
            tenant.turn = self._totals.next_ticket()
            self._table.turns.add(tenant, tenant.turn, 0)
            self._totals.tenants_in_turn += 1

    def _next_tenant(self, now: float) -> Tenant | None:
        # Check the limits again: the command does not know them, and may have queued this tenant.
        while self._totals.tenants_in_turn and (tenant := self._table.turns.first()):
            self.review(tenant, now)
            if tenant.turn is not None:
                return tenant
        return None

    def _step_out(self, tenant: Tenant) -> None:
        if tenant.turn is not None:
            self._table.turns.discard(tenant)
            self._totals.tenants_in_turn -= 1
        if tenant.throttled_until is not None:
            self._table.throttled.discard(tenant)
        tenant.turn = tenant.throttled_until = None

    def _free_at(self, tenant: Tenant) -> float:
        if not (self._limits and (throttle := self._limits.throttle)):
            return -math.inf
        window = self._table.window(scope_of("starts", tenant.name))
        return window.free_at(throttle.runs, throttle.per)

    def _note_throttle(self) -> float:
        assert self._throttle is not None
        free_at = self._table.window("starts").free_at(self._throttle.runs, self._throttle.per)
        self._totals.throttled_until = free_at
        return free_at
