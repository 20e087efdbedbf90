"""Taking a run in: duplicates, the bounds on what waits, and flow control's decision."""

import math
from typing import Literal, NamedTuple

from .flow import WAIT_IN_LINE, Admission, Flow, is_gathering, may_drop
from .states import (
    CANCELLED,
    DELAYED,
    INCOMING,
    MERGED,
    NEW,
    REPLACED,
    RESUMED,
    RUNNING,
    SKIPPED,
    SUSPENDED,
    RunState,
    labels_of,
)
from .table import RunTable
from .transitions import Transitions
from .trees import Trees

Refusal = Literal["runs", "bytes", "tenant"]


class PendingLimits(NamedTuple):
    runs: float
    bytes: float
    open_runs: float = math.inf  # a store's `max_backlog`, which also counts those that run
    per_tenant: bool = True

    def for_own_runs(self) -> "PendingLimits":
        """Follow-ups are exempt from the counts and get twice the bytes, since they cannot wait."""
        return PendingLimits(math.inf, 2 * self.bytes, per_tenant=False)


class Admitter:
    def __init__(self, table: RunTable, flow: Flow, transitions: Transitions, trees: Trees) -> None:
        self._trees = trees
        self._table = table
        self._totals = table.totals
        self._flow = flow
        self._transitions = transitions

    def refusal(self, run: RunState, limits: PendingLimits, now: float) -> Refusal | None:
        """Which bound a new run would exceed, if any. It changes nothing."""
        totals, is_delayed = self._totals, run.not_before is not None
        # Delayed runs have bounds of their own, so that they keep no other trigger out.
        taken = totals.counts[DELAYED] + totals.counts[INCOMING] if is_delayed else totals.pending
        running = 0 if is_delayed else totals.counts[RUNNING]
        held = totals.delayed_bytes if is_delayed else totals.bytes
        refusal: Refusal
        if run.tenant is not None and limits.per_tenant and self._is_full(run.tenant, is_delayed):
            refusal = "tenant"
        elif taken >= limits.runs or taken + running >= limits.open_runs:
            refusal = "runs"
        elif held and held + run.bytes > limits.bytes:
            refusal = "bytes"
        else:
            return None
        if self._table.original_of(run) is not None:
            return None
        if is_delayed or run.key is None:
            return refusal
        if (admission := self._decide(run, now)).lengthens_line:
            return refusal
        if admission.skip:
            return None
        # It takes no new place. It may still take more bytes than the run that it displaces.
        last = (
            None
            if admission.join
            else self._table.tail_of_key_queue(self._transitions.rivals_of(run))
        )
        others = totals.bytes - (last.bytes if last else 0)
        return "bytes" if others and others + run.bytes > limits.bytes else None

    def place(self, run: RunState, now: float) -> None:
        """Give a classified run its place, or its fate."""
        if run.not_before is not None:
            if now < run.not_before:
                self._insert_if_new(run)
                run.reason = "delay"
                self._transitions.move(run, DELAYED, now)
                return
            run.not_before = None
        if run.key is None and run.session is None:
            if run.state == NEW:
                self._table.insert(run)
            self._transitions.make_ready(run, now)
            return
        admission = self._decide(run, now)
        if admission.join:
            self._join(run, admission, now)
            return
        self._insert_if_new(run)
        if admission.skip:
            self._transitions.end(run, SKIPPED, now, admission.skip)
        else:
            if admission is not WAIT_IN_LINE:
                self._make_way(run, admission, now)
            self._transitions.join_key_queues(run, now)

    def place_again(self, run: RunState, like: RunState, now: float) -> None:
        """Give a waiting run the labels of ``like``, and its place by them. Nothing is dropped."""
        flow, transitions = self._flow, self._transitions
        if is_gathering(run, now) and not (flow.batch or flow.debounce):
            transitions.set_timer(run, now, now)
        is_for_a_batch = bool(flow.batch) and run.started_at is None and run.reason != "batch"
        if labels_of(run) == labels_of(like) and not is_for_a_batch:
            return
        was_delayed = run.state == DELAYED
        if run.state in (SUSPENDED, RESUMED):
            run.not_before = None  # it replays when its turn comes, and so takes up its wait again
        changes_lines = is_for_a_batch or (run.key, run.session) != (like.key, like.session)
        if changes_lines and run.position is not None:
            transitions.leave_key_queues(run, now)
        self.take_labels(run, like, now)
        if run.position is not None:
            transitions.take_place(run, min(run.accepted_at, now))
        elif was_delayed:
            self.place(run, now)
        elif is_for_a_batch:
            run.not_before = None
            self.place(run, min(run.accepted_at, now))
        elif run.key is not None or run.session is not None or (run.not_before or 0.0) > now:
            transitions.join_key_queues(run, min(run.accepted_at, now))
        else:
            transitions.make_ready(run, min(run.accepted_at, now))

    def take_labels(self, run: RunState, like: RunState, now: float) -> None:
        # Out of the counts and in again, because they must now include it in its tenant's.
        self._transitions.move(run, NEW, now)
        run.take_labels(like)
        self._transitions.move(run, INCOMING, now)

    def stop(self, run: RunState, why: str, now: float) -> None:
        """Cancel an open run. A running one keeps its key until its worker has cleaned up."""
        if run.ending is not None:
            return  # it is closing, and nothing cuts that short
        if run.state != RUNNING:
            self._trees.close(run, CANCELLED, now, why)
        elif run.stop is None:
            run.stop = why
            self._table.stopping(run)

    def _insert_if_new(self, run: RunState) -> None:
        if run.state == NEW:
            self._table.insert(run)

    def _is_full(self, name: str, is_delayed: bool) -> bool:
        if is_delayed or self._flow.tenants is None or self._flow.tenants.max_pending is None:
            return False
        tenant = self._table.tenant(name)
        if tenant.is_idle:
            self._table.release(tenant)
        return tenant.backlog >= self._flow.tenants.max_pending

    def _decide(self, run: RunState, now: float) -> Admission:
        # A retried dead letter skips flow control: it was admitted once, and may be a whole batch.
        if run.key is None or not self._flow.compares_triggers or run.started_at is not None:
            return WAIT_IN_LINE
        line = self._transitions.rivals_of(run)
        return self._flow.admit(
            run, self._table.head_of_key_queue(line), self._table.tail_of_key_queue(line), now
        )

    def _make_way(self, run: RunState, admission: Admission, now: float) -> None:
        line = self._transitions.rivals_of(run)
        first, last = self._table.head_of_key_queue(line), self._table.tail_of_key_queue(line)
        if admission.drop_waiting:
            for other in reversed(self._table.runs_in_key_queue(line)):
                if may_drop(other):
                    self._transitions.end(other, SKIPPED, now, MERGED)
        elif last and admission.drop_last:
            self._transitions.end(last, SKIPPED, now, MERGED)
        elif last and is_gathering(last, now):
            self._transitions.set_timer(last, now, now)  # a batch that had no room for this one
        if first and admission.cancel_first:
            self.stop(first, REPLACED, now)
        if (since := admission.gather_since) is not None:
            run.gathering_since, run.reason = since, "batch" if self._flow.batch else "debounce"
            run.not_before = self._flow.gathers_until(run, since, now)

    def _join(self, run: RunState, admission: Admission, now: float) -> None:
        batch = self._table.tail_of_key_queue(self._transitions.rivals_of(run))
        assert batch is not None and admission.gather_since is not None
        self._table.join(batch, run)
        if run.state != NEW:
            self._transitions.move(run, NEW, now)  # it is no longer a run of its own
        run.joined = batch
        batch.size += 1
        batch.bytes += run.bytes
        self._totals.bytes += run.bytes
        batch.rerun_failed &= run.rerun_failed
        batch.head_start = max(batch.head_start or 0.0, run.head_start or 0.0)
        closes = self._flow.gathers_until(batch, admission.gather_since, now)
        self._transitions.set_timer(batch, closes, now)
