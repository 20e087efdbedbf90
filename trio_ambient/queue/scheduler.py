"""Everything that can happen to a run, as one method each."""

import math

import attrs

from ..errors import AmbientError
from ..usage import Budget, Usage
from . import approvals
from .admission import Admitter
from .approvals import ApprovalState, Decision
from .flow import Flow, is_gathering
from .ordering import StartOrder
from .records import Wait
from .states import (
    BLOCKED,
    CANCELLED,
    COMPLETED,
    DEAD,
    DELAYED,
    DISCARDED,
    FILTERED,
    FINAL,
    INCOMING,
    NEW,
    READY,
    RESUMED,
    RUNNING,
    SKIPPED,
    STATUS_OF,
    SUSPECT_AFTER,
    SUSPENDED,
    Ending,
    FailedAttempt,
    RunState,
    after_attempt,
    has_lost_worker,
)
from .table import RunTable, scope_of
from .transitions import Transitions

# So that a great many timers that are due at once hold up neither Trio nor a database's lock.
_TIMERS_AT_ONCE = 500
_FOLLOW_UPS_KEPT = 1000
NANO = 10**9  # windows count whole numbers, so money is in billionths of a dollar


class Scheduler:
    """Applies the rules to a table. ``now`` is always passed in."""

    def __init__(self, table: RunTable, flow: Flow) -> None:
        self._table = table
        self._totals = table.totals
        self._flow = flow
        self._order = StartOrder(table, flow)
        self._transitions = Transitions(table, self._order)
        self._admitter = Admitter(table, flow, self._transitions)
        self.refusal = self._admitter.refusal

    def accept(self, run: RunState, now: float) -> str | None:
        """Take in a new, classified run. For a duplicate, gives the id of the original."""
        if (original := self._table.original_of(run)) is not None:
            return original
        run.accepted_at = now
        self._admitter.place(run, now)
        return None

    def accept_unclassified(self, run: RunState, now: float) -> str | None:
        """Like ``accept``, for a process that has no worker's filter, keys and flow control."""
        if (original := self._table.original_of(run)) is not None:
            return original
        run.accepted_at = now
        self._table.insert(run)
        self._transitions.move(run, INCOMING, now)
        return None

    def classify(self, run: RunState, labelled: RunState | None, now: float) -> None:
        """Admit an incoming run, given a copy with its labels, or skip it if that is ``None``."""
        if labelled is None:
            self._transitions.end(run, SKIPPED, now, FILTERED)
            return
        # Out of the counts and in again, because the counts of a tenant must now include it.
        self._transitions.move(run, NEW, now)
        run.take_labels(labelled)
        self._transitions.move(run, INCOMING, now)
        self._admitter.place(run, now)

    def fire_timers(self, now: float) -> None:
        """Let time pass. Call it before anything else, once ``totals.next_timer`` has come."""
        table = self._table
        for _ in range(_TIMERS_AT_ONCE):
            run, tenant = table.timers.first(), table.throttled.first()
            run_due = _or_never(run.not_before if run else None)
            due = min(run_due, _or_never(tenant.throttled_until if tenant else None))
            self._totals.next_timer = due
            if due > now:
                return
            # As of the moment that it was due, so that the outcome is the same however late we are.
            if run is not None and run_due == due:
                self._wake(run, due)
            elif tenant is not None:
                self._order.review(tenant, due)

    def start_next(self, now: float, *, suspects: bool = True) -> RunState | None:
        """Start the run whose turn it is, if any, unless it is a suspect and those are barred."""
        run = self._order.next_run(now)
        if run is None or (not suspects and is_suspect(run)):
            return None
        if run.state == READY and (run.tenant is not None or self._order.counts_every_start):
            self._order.count_start(run, now)
        run.attempts += 1
        run.started_at = now
        run.not_before = run.gathering_since = None
        run.answered = False
        self._transitions.move(run, RUNNING, now)
        return run

    def suspect_is_next(self, now: float) -> bool:
        run = self._order.next_run(now)
        return run is not None and is_suspect(run)

    def finish_attempt(self, run: RunState, ending: Ending, now: float) -> None:
        state, costs_attempt, reason = after_attempt(run, ending)
        run.lease = run.lease_until = None
        if state == COMPLETED:
            run.result = ending.result
            self._transitions.end(run, state, now, ending.note)
            return
        if ending.error is not None:
            failure = FailedAttempt(run.attempts, now, ending.error, ending.traceback)
            self._table.add_failure(run, failure)
        run.attempts -= not costs_attempt
        run.attempts_lost_to_crashes += ending.lost_to_crash
        if state in FINAL:
            if state == DEAD and run.rerun_failed:
                self._table.forget_triggers(run)
            self._transitions.end(run, state, now, run.stop or ending.note)
            return
        run.reason = reason
        if ending.follow_ups:
            known = [*((run.follow_ups or {}) | ending.follow_ups).items()]
            run.deferrals, run.follow_ups = run.deferrals + 1, dict(known[-_FOLLOW_UPS_KEPT:])
        if state in (READY, RESUMED):  # an interrupted run keeps its rank, and so its place
            self._transitions.move(run, state, now)
        elif ending.wait and ending.wait > 0:
            run.not_before = now + ending.wait
            self._transitions.move(run, state, now)
        elif state == SUSPENDED:
            self._transitions.move(run, RESUMED, now)
        else:
            self._transitions.make_ready(run, now)

    def cancel(self, run: RunState, why: str, now: float) -> bool:
        """False if it had already ended."""
        if run.state in FINAL:
            return False
        self._admitter.stop(run, why, now)
        return True

    def request_approval(self, run: RunState, asked: ApprovalState, now: float) -> ApprovalState:
        """The run's approval of exactly this, which is opened if it is new."""
        known = self._table.approvals_of(run)
        if (approval := approvals.earlier_approval(known, asked, now)) is None:
            ticket = self._totals.next_ticket()
            known.append(
                approval := attrs.evolve(asked, run_id=run.id, asked_at=now, ticket=ticket)
            )
            run.asked = True
        approval.notified |= asked.notified
        return approval

    def withdraw_approval(self, run: RunState, place: str, now: float) -> None:
        known = self._table.approvals_of(run)
        approvals.withdraw_open([each for each in known if each.place == place], now)

    def decide(
        self, run: RunState, approval_id: str, decision: Decision, now: float
    ) -> ApprovalState:
        """A decision may come before the attempt that asked has finished suspending."""
        approval = next(each for each in self._table.approvals_of(run) if each.id == approval_id)
        if approvals.record_decision(approval, decision, now):
            if decision.cause is not None:
                run.causes = [*run.causes[-7:], decision.cause]
            if run.state == SUSPENDED:
                self._wake(run, now)
            elif run.state == RUNNING:
                run.answered = True
        return approval

    def stop_gathering(self, run: RunState, now: float) -> None:
        """Close the run's burst or batch early."""
        if is_gathering(run, now):
            self._transitions.set_timer(run, now, now)

    def retry(self, run: RunState, now: float) -> None:
        """Queue a dead letter with fresh attempts, at the back of its lines."""
        _must_be_dead(run)
        if run.rerun_failed and not self._table.recall_triggers(run):
            raise AmbientError(
                "store.already_redelivered",
                f"run {run.number} was delivered again since: discard it",
            )
        approvals.forget_expired(self._table.approvals_of(run) if run.asked else [])
        run.attempts = run.attempts_lost_to_crashes = 0
        run.finished_at = run.note = run.reason = None
        run.started_at = run.started_at or now  # admission skips flow control once this is set
        if run.unclassified:  # its key function may have been mended
            self._transitions.move(run, INCOMING, now)
        else:
            self._admitter.place(run, now)

    def discard(self, run: RunState, now: float) -> None:
        """It stays as cancelled until it expires, so that its id still absorbs a repeated tick."""
        _must_be_dead(run)
        self._transitions.end(run, CANCELLED, now, DISCARDED)

    def spend(self, run: RunState, usage: Usage, now: float) -> None:
        run.input_tokens += usage.input_tokens
        run.output_tokens += usage.output_tokens
        if usage.usd is not None:
            run.usd = (run.usd or 0.0) + usage.usd
        spent = {
            "tokens": usage.input_tokens + usage.output_tokens,
            "usd": round((usage.usd or 0) * NANO),
        }
        for tenant, budget in budgets_of(self._flow, run.tenant):
            for measure in _limits_of(budget):
                self._table.window(scope_of(measure, tenant)).add(spent[measure], now, budget.per)

    def wait_for_budget(self, tenant_name: str | None, now: float) -> float:
        """Seconds until every budget of this tenant's runs has something left: 0 if it has now."""
        free_at = now
        for tenant, budget in budgets_of(self._flow, tenant_name):
            for measure, limit in _limits_of(budget).items():
                window = self._table.window(scope_of(measure, tenant))
                free_at = max(free_at, window.free_at(limit, budget.per))
        return free_at - now

    def waiting_for(self, run: RunState, now: float) -> Wait | None:
        """Why a run is not running. It needs no flow control, so any process can tell."""
        if run.state == RUNNING or run.state in FINAL:
            return Wait("worker") if has_lost_worker(run, now) else None
        if run.not_before is not None and now < run.not_before:
            return Wait(run.reason or "delay", run.not_before)
        if run.state == BLOCKED and (blocker := self._transitions.blocker_of(run)):
            return Wait("key", run_id=blocker.id)
        if run.state == READY:
            if run.tenant is not None and (tenant := self._table.tenant(run.tenant)).turn is None:
                if tenant.throttled_until is None:
                    return Wait("tenant")
                if now < tenant.throttled_until:
                    return Wait("throttle", tenant.throttled_until)
            if now < self._totals.throttled_until:
                return Wait("throttle", self._totals.throttled_until)
        return Wait("slot")

    def _wake(self, run: RunState, now: float) -> None:
        if run.state == DELAYED:
            self._admitter.place(run, now)
        elif run.state == SUSPENDED:
            run.not_before = None
            self._transitions.move(run, RESUMED, now)
        else:
            self._transitions.make_ready(run, now)


def is_suspect(run: RunState) -> bool:
    """Whether the run may be what kills its workers. One that has since stopped cleanly is not."""
    return run.attempts_lost_to_crashes >= SUSPECT_AFTER and run.reason == "retry"


def budgets_of(flow: Flow, tenant: str | None) -> list[tuple[str | None, Budget]]:
    """The budgets that a run spends from, each with its tenant, or ``None`` for the queue's."""
    budgets: list[tuple[str | None, Budget]] = [(None, flow.budget)] if flow.budget else []
    if tenant is not None and flow.tenants and flow.tenants.budget:
        budgets.append((tenant, flow.tenants.budget))
    return budgets


def _limits_of(budget: Budget) -> dict[str, int]:
    limits = {"tokens": budget.tokens, "usd": budget.usd and budget.usd * NANO}
    return {measure: max(1, round(limit)) for measure, limit in limits.items() if limit}


def _or_never(time: float | None) -> float:
    return math.inf if time is None else time


def _must_be_dead(run: RunState) -> None:
    if run.state != DEAD:
        raise AmbientError(
            "store.not_dead", f"run {run.number} is {STATUS_OF[run.state]}, not a dead letter"
        )
