"""Taking triggers out under a lease, keeping the lease, and giving them back."""

import json
import math
import random
import traceback
from collections.abc import Sequence

import attrs

from ...runtime.flow import Throttle
from ...runtime.job import Ending, Outcome, Stop
from ..drivers.driver import Transaction, marks
from .rows import Claim, Queue, close, insert, new_row, promote, read_claim

_MAX_TRACEBACK = 8000

_CLAIM = """
WITH picked AS MATERIALIZED (
    SELECT seq FROM ambient_triggers WHERE queue = ? AND state = 'ready' AND due <= ?
    ORDER BY due, seq LIMIT ? FOR UPDATE SKIP LOCKED
)
UPDATE ambient_triggers
SET state = 'running', attempts = attempts + 1, lease = ?, due = ?, burst_began = NULL
WHERE seq IN (SELECT seq FROM picked) RETURNING seq, attempts, body
"""


@attrs.frozen
class Settlement:
    """An ``Ending`` as plain data, which is safe to read from the store's thread."""

    claim: Claim
    outcome: Outcome
    retry_in: float | None = None
    error: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, claim: Claim, ending: Ending) -> "Settlement":
        if (error := ending.error) is None:
            return cls(claim, ending.outcome)
        summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_TRACEBACK]
        lines = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
        return cls(claim, ending.outcome, ending.retry_in, summary, lines)


def _held(claims: Sequence[Claim]) -> tuple[str, list[object]]:
    """A condition, with its parameters, for the rows that still have these leases."""
    condition = f"seq IN ({marks(claims)}) AND seq || ':' || lease IN ({marks(claims)})"
    return condition, [*(claim.seq for claim in claims), *(claim.fence for claim in claims)]


def is_held(tx: Transaction, claim: Claim) -> bool:
    """If it is, it stays so until the transaction ends."""
    held = "SELECT 1 FROM ambient_triggers WHERE seq = ? AND lease = ? FOR UPDATE"
    return tx.one(held, claim.seq, claim.lease) is not None


@attrs.frozen(eq=False)
class Claims:
    queue: Queue
    throttle: Throttle | None
    lease_seconds: float
    max_attempts: int  # for triggers whose worker dies; a live worker asks its own Retry

    def seconds_until_ready(self, tx: Transaction) -> float | None:
        """Only reads. Infinite if what is open is running or in line; ``None`` if nothing is."""
        mine = "FROM ambient_triggers WHERE queue = ?"
        due = tx.value(
            f"SELECT due {mine} AND state = 'ready' ORDER BY due LIMIT 1", self.queue.name
        )
        if due is None:
            any_open = tx.one(f"SELECT 1 {mine} AND is_open = 1 LIMIT 1", self.queue.name)
            return math.inf if any_open else None
        allowed, wait = self._allowance(tx, 1)
        return max(float(due) - tx.now, 0.0 if allowed > 0 else wait)

    def claim(self, tx: Transaction, lease: int, limit: int) -> list[Claim]:
        if (allowed := self._allowance(tx, limit)[0]) <= 0:
            return []
        rows = tx.all(_CLAIM, self.queue.name, tx.now, allowed, lease, tx.now + self.lease_seconds)
        if rows and self.throttle:
            old = "DELETE FROM ambient_starts WHERE queue = ? AND started_at <= ?"
            tx.all(old, self.queue.name, tx.now - self.throttle.per)
            new = "INSERT INTO ambient_starts (queue, started_at, runs) VALUES (?, ?, ?)"
            tx.all(new, self.queue.name, tx.now, len(rows))
        return [
            read_claim(body, seq=seq, attempt=attempt, lease=lease, renewed=tx.began)
            for seq, attempt, body in sorted(rows)
        ]

    def renew(self, tx: Transaction, claims: Sequence[Claim]) -> tuple[dict[str, bool], float]:
        """The fences that still hold, each with whether it has been replaced; and the time."""
        held, parameters = _held(claims)
        rows = tx.all(
            f"UPDATE ambient_triggers SET due = ? WHERE {held}"
            " RETURNING seq || ':' || lease, replaced",
            *(tx.now + self.lease_seconds, *parameters),
        )
        return {fence: bool(replaced) for fence, replaced in rows}, tx.began

    def settle_all(self, tx: Transaction, settlements: list[Settlement]) -> list[None]:
        """Record each ending, unless its lease has gone."""
        if completed := [each.claim for each in settlements if each.outcome is Outcome.COMPLETED]:
            self._complete(tx, completed)
        for each in settlements:
            if each.outcome is not Outcome.COMPLETED:
                lapsed = each.claim.stopped is Stop.LEASE_LOST
                self._give_back(tx, self._death(each.claim) if lapsed else each)
        return [None] * len(settlements)

    def release(self, tx: Transaction, lease: int) -> None:
        """Undo a claim whose answer nobody waited for."""
        for claim in self._running(tx, "lease = ?", lease):
            self._give_back(tx, Settlement(claim, Outcome.CANCELLED))

    def recover(self, tx: Transaction) -> list[Claim]:
        """Take back what dead workers held. It costs an attempt: it may be what killed them."""
        expired = self._running(tx, "due < ?", tx.now)
        for claim in expired:
            self._give_back(tx, self._death(claim))
        return expired

    def requeue(self, tx: Transaction, claim: Claim) -> None:
        """Put a claim that has only now been given its key at the back of its lines."""
        if is_held(tx, claim):
            close(tx, self.queue, claim.seq, "skipped", forget=True)
            insert(tx, self.queue, new_row(claim), tx.now)

    def _death(self, claim: Claim) -> Settlement:
        # Spread out, so that a deadly trigger does not take the same bystanders each time.
        delay = random.uniform(0, self.lease_seconds / 10)
        retry_in = delay if claim.attempt < self.max_attempts else None
        error = "its worker died, stalled or lost the database: the lease ran out"
        return Settlement(claim, Outcome.FAILED, retry_in, error)

    def _running(self, tx: Transaction, condition: str, value: object) -> list[Claim]:
        rows = tx.all(
            "SELECT seq, attempts, lease, body FROM ambient_triggers WHERE queue = ?"
            f" AND state = 'running' AND {condition} LIMIT 256 FOR UPDATE SKIP LOCKED",
            *(self.queue.name, value),
        )
        return [read_claim(body, seq=seq, attempt=n, lease=lease) for seq, n, lease, body in rows]

    def _allowance(self, tx: Transaction, limit: int) -> tuple[int, float]:
        if self.throttle is None:
            return limit, 0.0
        since = tx.now - self.throttle.per
        recent = "FROM ambient_starts WHERE queue = ? AND started_at > ?"
        [(runs, oldest)] = tx.all(
            f"SELECT sum(runs), min(started_at) {recent}", self.queue.name, since
        )
        return min(limit, self.throttle.runs - (runs or 0)), (oldest or since) - since

    def _complete(self, tx: Transaction, claims: list[Claim]) -> None:
        held, parameters = _held(claims)
        rows = tx.all(
            "UPDATE ambient_triggers SET state = 'completed', is_open = 0, lease = NULL, due = ?"
            f" WHERE {held} RETURNING key_name, session_name",
            *(tx.now, *parameters),
        )
        for key, session in rows:
            promote(tx, self.queue, key, session)

    def _give_back(self, tx: Transaction, settlement: Settlement) -> None:
        claim, failed = settlement.claim, settlement.outcome is Outcome.FAILED
        failure = {"attempt": claim.attempt, "at": tx.now, "error": settlement.error}
        line = json.dumps(failure | {"traceback": settlement.traceback}) + "\n" if failed else ""
        row = tx.one(
            "UPDATE ambient_triggers SET failures = failures || ? WHERE seq = ? AND lease = ?"
            " RETURNING replaced, accepted_at",
            *(line, claim.seq, claim.lease),
        )
        if row is None:
            return
        replaced, accepted_at = row
        if replaced:
            close(tx, self.queue, claim.seq, "cancelled")
        elif failed and settlement.retry_in is None:
            close(tx, self.queue, claim.seq, "dead", forget=claim.rerun_failed)
        else:
            due = accepted_at if settlement.retry_in is None else tx.now + settlement.retry_in
            tx.all(
                "UPDATE ambient_triggers SET state = 'ready', lease = NULL, due = ?, attempts = ?"
                " WHERE seq = ?",
                *(due, claim.attempt if failed else claim.attempt - 1, claim.seq),
            )
            tx.woken.add(self.queue.lock)
