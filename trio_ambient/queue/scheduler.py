"""Everything that can happen to a run, as one method each."""

import math
from collections.abc import Mapping

import attrs

from ..errors import AmbientError
from ..usage import Usage
from . import approvals
from .admission import Admitter, PendingLimits
from .approvals import ApprovalState, Decision
from .budgets import summary_of
from .flow import Flow, is_gathering
from .journal import OWN_CALLS, Changes, News, Question, after_dead_letter
from .messages import Cancel, Ended, Message, Probe, Start, Undo
from .ordering import StartOrder
from .records import Wait
from .signals import SignalLimits, SignalQuery, SignalState, too_many_signals
from .states import (
    BLOCKED,
    CANCELLED,
    COMPLETED,
    DEAD,
    DEADLOCK,
    DELAYED,
    DISCARDED,
    FILTERED,
    FINAL,
    INCOMING,
    NEW,
    OPEN,
    READY,
    RESUMED,
    RUNNING,
    SIGNALLED,
    SKIPPED,
    SLEEPING,
    STATUS_OF,
    SUSPECT_AFTER,
    SUSPENDED,
    Ending,
    FailedAttempt,
    Outcome,
    RunState,
    after_attempt,
    has_lost_worker,
    labels_of,
)
from .table import ALL_TIME, RunTable, spanning
from .transitions import Transitions
from .trees import Trees, note_not_undone

# So that a great many timers that are due at once hold up neither Trio nor a database's lock.
_TIMERS_AT_ONCE = 500
_FORMER_TENANTS = 8
_ALREADY_ACCEPTED = SignalLimits(2**62, 2**62)


class Scheduler:
    """Applies the rules to a table. ``now`` is always passed in."""

    def __init__(self, table: RunTable, flow: Flow) -> None:
        self._table = table
        self._totals = table.totals
        self._totals.reports_dead |= flow.reports_dead
        self._flow = flow
        self._is_outdated = flow.options not in (None, self._totals.options)
        self._order = StartOrder(table, flow)
        self._transitions = Transitions(table, flow, self._order)
        self._trees = Trees(table, self._transitions)
        self._admitter = Admitter(table, flow, self._transitions, self._trees)
        self.set_idle = self._transitions.set_idle
        self.wake = self._trees.wake
        self.refusal = self._admitter.refusal

    def accept(self, run: RunState, now: float) -> str | None:
        """Take in a new, classified run. For a duplicate, gives the id of the original."""
        if (original := self._table.original_of(run)) is not None:
            return original
        run.accepted_at = now
        if now <= self._totals.last_signal:
            self._pass_over_signals(run)
        if self._is_outdated:
            self._mark_as_mislabelled(run)
        self._admitter.place(run, now)
        return None

    def accept_unclassified(self, run: RunState, now: float) -> str | None:
        """Like ``accept``, for a process that has no worker's filter, keys and flow control."""
        if (original := self._table.original_of(run)) is not None:
            return original
        run.accepted_at = now
        if now <= self._totals.last_signal:
            self._pass_over_signals(run)
        self._table.insert(run)
        self._transitions.move(run, INCOMING, now)
        return None

    def classify(self, run: RunState, labelled: RunState | None, now: float) -> None:
        """Admit an incoming run, given a copy with its labels, or skip it if that is ``None``."""
        if labelled is None:
            self._transitions.end(run, SKIPPED, now, FILTERED)
            return
        if labelled.signal is not None:
            sent_at = run.first_signal_time if run.not_before is None else now
            self.signal(labelled.signal, _ALREADY_ACCEPTED, sent_at)
            self._transitions.end(run, SKIPPED, now, SIGNALLED)
            return
        self._admitter.take_labels(run, labelled, now)
        if self._is_outdated:
            self._mark_as_mislabelled(run)
        self._admitter.place(run, now)

    @property
    def has_newest_options(self) -> bool:
        return self._flow.options == self._totals.options

    def adopt_options(self, now: float) -> None:
        """Make this worker's options the queue's."""
        totals = self._totals
        totals.options, totals.throttled_until = self._flow.options or "", -math.inf
        self._is_outdated = False
        if any(totals.counts[state] for state in OPEN if state != INCOMING):
            totals.mislabelled = spanning(totals.mislabelled, [ALL_TIME[0], now])

    def relabel(self, run: RunState, like: RunState, now: float) -> None:
        """Follow the newest options, given a copy that they have labelled."""
        if run.state in (NEW, INCOMING, *FINAL) or run.ending or not self.has_newest_options:
            return
        self._hear_signals_of(like.heard_tenants[-1][0], run, now)
        if run.open_children:  # they rely on the key that it lent them
            return
        if run.state == RUNNING or (run.started_at, run.size) != (like.started_at, like.size):
            run.is_mislabelled |= labels_of(run) != labels_of(like)
            if run.state == RUNNING and run.key != like.key:
                self._transitions.change_key_while_running(run, like.key, now)
            return
        run.is_mislabelled = False
        self._admitter.place_again(run, like, now)
        if run.state == READY and run.tenant is not None:  # its tenant's limits may have changed
            self._order.review(self._table.tenant(run.tenant), now)

    def withdraw(self, run: RunState, now: float) -> None:
        """Take an incoming run out of the counts, as if it had never come."""
        self._transitions.move(run, NEW, now)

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
        totals = self._totals
        if (totals.mislabelled or totals.relabelling) and self._awaits_new_labels(run):
            return None
        return self._start(run, now)

    def start_out_of_turn(self, run: RunState, now: float) -> bool:
        """Start this run, if it waits for nothing but a slot."""
        may_start = run.state in (READY, RESUMED) and self.waiting_for(run, now) == Wait("slot")
        return may_start and not is_suspect(run) and self._start(run, now) is run

    def _start(self, run: RunState, now: float) -> RunState:
        if run.state == READY and (run.tenant is not None or self._order.counts_every_start):
            self._order.count_start(run, now)
        run.attempts += 1
        run.started_at = now
        run.not_before = run.gathering_since = None
        self._transitions.move(run, RUNNING, now)
        return run

    def suspect_is_next(self, now: float) -> bool:
        run = self._order.next_run(now)
        return run is not None and is_suspect(run)

    def finish_attempt(self, run: RunState, ending: Ending, now: float) -> None:
        run.lease = run.lease_until = None
        if run.idle:
            self._transitions.set_idle(run, False, now)
        if run.ending is not None:
            self._finish_undoing(run, ending, now)
            return
        state, costs_attempt, reason = after_attempt(run, ending)
        if state == COMPLETED:
            run.result = ending.result
            self._trees.close(run, state, now, ending.note)
            return
        if ending.error is not None:
            failure = FailedAttempt(run.attempts, now, ending.error, ending.traceback)
            self._table.add_failure(run, failure)
            if run.parent is not None:
                run.last_error = ending.error
        run.attempts -= not costs_attempt
        run.attempts_lost_to_crashes += ending.lost_to_crash
        if state in FINAL:
            if state == DEAD and not run.has_undo:
                self._allow_redelivery(run)
            self._trees.close(run, state, now, run.stop or ending.note)
            return
        if run.is_mislabelled and not run.open_children:
            self._mark_as_mislabelled(run)
        run.reason, run.awaits_budget = reason, ending.awaits_budget
        if run.is_mislabelled and not run.open_children and self._transitions.blocker_of(run):
            run.not_before = now + ending.wait if ending.wait and state == SLEEPING else None
            self._transitions.move(run, BLOCKED, now)
        elif state in (READY, RESUMED):  # an interrupted run keeps its rank, and so its place
            self._transitions.move(run, state, now)
        elif ending.wait and ending.wait > 0:
            run.not_before = now + ending.wait
            self._transitions.move(run, state, now)
            if run.awaits_budget:
                self._totals.budget_waits[summary_of(self._flow)] = self._totals.tickets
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

    def abandon(self, run: RunState, why: str, now: float) -> None:
        """End an open run with no undo, and no wait for its children, whom this cancels."""
        run.has_undo = False
        self._admitter.stop(run, why, now)
        if run.state not in FINAL:
            state, run.ending = run.ending or CANCELLED, None
            self._transitions.end(run, state, now, run.note)

    def record(self, run: RunState, changes: Changes, now: float) -> None:
        """Add to the journal of a running run."""
        run.has_journal, run.crashes_while_undoing = True, 0
        for entry in changes.entries:
            run.has_entries |= entry.kind in OWN_CALLS
            run.has_undo |= entry.needs_undo
            self._table.put_entry(run, entry.written_at(now))
            if entry.cancelled and entry.approval is not None:
                known = self._table.approvals_of(run)
                approvals.withdraw_open([each for each in known if each.id == entry.approval], now)
        if changes.start or changes.cancel or changes.undo:
            self._trees.change_children(run, changes, now)

    def news(self, run: RunState, question: Question, now: float) -> News:
        """From here on, a signal that the question names wakes the run."""
        table = self._table
        tenants = {tenant: _or_never(until) for tenant, until in run.heard_tenants}
        tenants[run.tenant] = math.inf
        if not self._flow.tenants:  # a child keeps its parent's, in a queue whose signals have none
            tenants[None] = math.inf
        if question.signals or run.awaits_signals:
            run.awaits_signals = bool(question.signals)
            names = {(tenant, each.name) for tenant in tenants for each in question.signals}
            table.await_signals(run, list(names))
        has_changed = question.since is None or question.since < run.revision
        return News(
            now,
            run.revision,
            table.entries_of(run, question.since) if has_changed and run.has_journal else (),
            {each: self._signals_for(tenants, each) for each in question.signals},
            list(map(attrs.evolve, table.approvals_of(run))) if question.approvals else (),
        )

    def receive(self, message: Message, limits: PendingLimits, now: float) -> None:
        """A child that this starts is left to be classified."""
        match message:
            case Start(child):
                self._accept_child(child, limits, now)
            case Cancel(run_id, why):
                run = self._table.run_by_id(run_id)
                if run is not None and (why != DEADLOCK or run.state == BLOCKED):
                    self.cancel(run, why, now)
            case Undo():
                self._trees.undo_child(message, now)
            case Ended():
                self._trees.child_ended(message, now)
            case Probe():
                self._trees.probe(message)

    def signal(self, signal: SignalState, limits: SignalLimits, now: float) -> bool:
        """Keep a signal, and wake the runs that wait for it. False for a duplicate."""
        table, totals = self._table, self._totals
        if signal.id is not None and table.has_signal(signal.tenant, signal.id):
            return False
        while totals.signals >= limits.signals or totals.signal_bytes + signal.bytes > limits.bytes:
            if not self.drop_signals(math.inf, limits.signals // 20 + 1):
                raise too_many_signals()
        totals.last_signal = max(now, math.nextafter(totals.last_signal, math.inf))
        totals.signals += 1
        totals.signal_bytes += signal.bytes
        table.add_signal(signal._replace(sent_at=totals.last_signal))
        for run in table.take_signal_waiters((signal.tenant, signal.name)):
            self._trees.wake(run, now)
        return True

    def drop_signals(self, before: float, limit: int) -> int:
        """Forget signals from before that time that no open run could be given."""
        sizes = self._table.drop_signals(before, limit) if self._totals.signals else ()
        self._totals.signals -= len(sizes)
        self._totals.signal_bytes -= sum(sizes)
        return len(sizes)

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
            self._trees.wake(run, now)
        return approval

    def stop_gathering(self, run: RunState, now: float) -> None:
        """Close the run's burst or batch early."""
        if is_gathering(run, now):
            self._transitions.set_timer(run, now, now)

    def retry(self, run: RunState, now: float) -> None:
        """Queue a dead letter with fresh attempts, at the back of its lines."""
        _must_be_dead(run)
        if run.parent is not None:
            raise AmbientError(
                "store.is_child",
                f"run {run.number} is a child: retry its root, {run.parent.ancestors[0]}",
            )
        if run.rerun_failed and not self._table.recall_triggers(run):
            raise AmbientError(
                "store.already_redelivered",
                f"run {run.number} was delivered again since: discard it",
            )
        self._transitions.set_report_time(run, None)
        approvals.forget_refusals(self._table.approvals_of(run) if run.asked else [])
        run.not_undone = ()
        for entry in list(self._table.entries_of(run)) if run.has_journal else ():
            self._table.put_entry(run, kept := after_dead_letter(entry))
            run.has_undo |= kept.needs_undo
        run.attempts = run.attempts_lost_to_crashes = 0
        run.times_retried += 1
        run.finished_at = run.note = run.reason = None
        if self._totals.options or run.key is not None:
            self._mark_as_mislabelled(run)  # the options may have changed since it died
        run.started_at = run.started_at or now  # admission skips flow control once this is set
        if run.unclassified:  # its key function may have been mended
            self._transitions.move(run, INCOMING, now)
        else:
            self._admitter.place(run, now)

    def discard(self, run: RunState, now: float) -> None:
        """It stays as cancelled until it expires, so that its id still absorbs a repeated tick."""
        _must_be_dead(run)
        self._transitions.set_report_time(run, None)
        self._transitions.end(run, CANCELLED, now, DISCARDED)

    def take_dead_letter(self, hold: float, now: float) -> RunState | None:
        """One that ``on_dead`` is due to hear of. It comes due again after ``hold`` seconds."""
        run = self._table.unreported.first() if self._totals.unreported else None
        self._totals.next_report = _or_never(run.not_before if run else None)
        if run is None or now < self._totals.next_report:
            return None
        self._transitions.set_report_time(run, now + hold)
        return run

    def put_off_report(self, run: RunState, seconds: float | None, now: float) -> None:
        """``None`` is for good."""
        if run.state == DEAD and run.not_before is not None:
            self._transitions.set_report_time(run, None if seconds is None else now + seconds)

    def add_usage(self, run: RunState, usage: Usage) -> None:
        run.input_tokens += usage.input_tokens
        run.output_tokens += usage.output_tokens
        if usage.usd is not None:
            run.usd = (run.usd or 0.0) + usage.usd

    def stop_waiting_for_budget(self, run: RunState, now: float) -> None:
        """Have a run that waits for its budgets ask them again."""
        if run.awaits_budget and run.state in (SLEEPING, SUSPENDED) and run.ending is None:
            run.not_before = None
            self._wake(run, now)

    def waiting_for(self, run: RunState, now: float) -> Wait | None:
        """Why a run is not running. It needs no flow control, so any process can tell."""
        if run.state == RUNNING or run.state in FINAL:
            return Wait("worker") if has_lost_worker(run, now) else None
        if run.not_before is not None and now < run.not_before:
            return Wait(
                run.reason or "delay", None if run.not_before == math.inf else run.not_before
            )
        if run.ending is not None and run.state != BLOCKED:
            return Wait("undo")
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

    def _finish_undoing(self, run: RunState, ending: Ending, now: float) -> None:
        """The end of a closing run's attempt. Only a crash of it counts as one."""
        has_crashed = ending.outcome is Outcome.FAILED
        run.attempts -= not has_crashed
        run.crashes_while_undoing += has_crashed
        run.attempts_lost_to_crashes += ending.lost_to_crash
        if ending.outcome is Outcome.COMPLETED or (has_crashed and ending.wait is None):
            run.has_undo = False
            note_not_undone(run, *ending.not_undone)
            if has_crashed:
                note_not_undone(run, f"its steps: {ending.error}")
            if run.ending == DEAD:
                self._allow_redelivery(run)
        self._trees.go_on_closing(run, now)

    def _allow_redelivery(self, dead: RunState) -> None:
        """Unless a new run for its id would repeat work, which a retry of this one keeps."""
        if dead.rerun_failed and dead.has_entries:
            dead.rerun_failed = not any(entry.stands for entry in self._table.entries_of(dead))
        if dead.rerun_failed:
            self._table.forget_triggers(dead)

    def _mark_as_mislabelled(self, run: RunState) -> None:
        self._totals.mislabelled = spanning(self._totals.mislabelled, [run.accepted_at])

    def _awaits_new_labels(self, run: RunState) -> bool:
        periods = filter(None, (self._totals.mislabelled, self._totals.relabelling))
        return self.has_newest_options and any(a <= run.accepted_at <= b for a, b in periods)

    def _hear_signals_of(self, tenant: str | None, run: RunState, now: float) -> None:
        """What was sent to its former tenant until now stays its own."""
        if tenant == run.heard_tenants[-1][0]:
            return
        # Once `tenants` is removed, senders may go on naming one for a while.
        cut_off = max(now, self._totals.last_signal) if self._flow.tenants else None
        former = [[each, until or cut_off] for each, until in run.heard_tenants[-_FORMER_TENANTS:]]
        run.signal_tenants = [*former, [tenant, None]]
        if run.awaits_signals:
            self._trees.wake(run, now)

    def _signals_for(
        self, tenants: Mapping[str | None, float], query: SignalQuery
    ) -> list[SignalState]:
        name, since, limit = query
        found = (s for each in tenants for s in self._table.signals((each, name), since, limit))
        heard = (signal for signal in found if signal.sent_at <= tenants[signal.tenant])
        return sorted(heard, key=lambda signal: signal.sent_at)[:limit]

    def _accept_child(self, child: RunState, limits: PendingLimits, now: float) -> None:
        assert child.parent is not None
        if self._totals.bytes + child.bytes <= limits.for_own_runs().bytes:
            self.accept_unclassified(child, now)
            return
        why = "children and follow-ups have filled the queue to twice `max_pending_bytes`"
        refusal = Ended(
            child.parent.run_id, child.parent.key, child.id, "agent.ambient.queue_full", why
        )
        self._table.send(child.parent.queue, refusal)

    def _pass_over_signals(self, run: RunState) -> None:
        """A signal that came at the same time as the run, but before it, is not for it."""
        if run.parent is None:
            run.signals_since = math.nextafter(self._totals.last_signal, math.inf)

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


def _or_never(time: float | None) -> float:
    return math.inf if time is None else time


def _must_be_dead(run: RunState) -> None:
    if run.state != DEAD:
        raise AmbientError(
            "store.not_dead", f"run {run.number} is {STATUS_OF[run.state]}, not a dead letter"
        )
