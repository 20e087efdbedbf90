"""Seeing what happened to triggers, and dealing with dead letters."""

import json
from datetime import UTC, datetime
from typing import Any

import attrs

from ...errors import AmbientError
from ...events import TriggerEvent
from ...runtime.job import session_id
from .. import text
from ..drivers.driver import Row, Transaction
from .rows import Queue, insert, new_row, read_claim

STATES_BY_STATUS = {
    "pending": ("waiting", "ready"),
    "running": ("running",),
    "completed": ("completed",),
    "dead": ("dead",),
    "cancelled": ("cancelled",),
    "skipped": ("skipped",),
}

_COLUMNS = "seq, queue, state, attempts, accepted_at, is_open, due, failures, body"


@attrs.frozen(kw_only=True)
class QueueStatistics:
    pending: int
    running: int
    completed: int
    dead: int
    cancelled: int
    skipped: int
    oldest_age: float | None  # seconds since the oldest pending or running one was accepted


@attrs.frozen
class Failure:
    attempt: int
    at: datetime
    error: str
    traceback: str


@attrs.frozen(kw_only=True)
class RunRecord:
    number: int
    queue: str
    status: str
    trigger: TriggerEvent
    key: str | None
    session_id: str  # where an invoker ran it
    attempts: int
    accepted_at: datetime
    finished_at: datetime | None
    failures: tuple[Failure, ...]


def queue_names(tx: Transaction) -> list[str]:
    """As stored. Found by hopping along an index, not by reading every row."""
    names = [""]
    following = "SELECT queue FROM ambient_triggers WHERE queue > ? ORDER BY queue LIMIT 1"
    while (found := tx.value(following, names[-1])) is not None:
        names.append(found)
    return names[1:]


def readable(queue: str) -> str:
    return str(json.loads(f'"{queue}"'))


def queue_statistics(tx: Transaction, queue: str) -> QueueStatistics:
    mine = "FROM ambient_triggers WHERE queue = ?"
    counts: dict[str, int] = dict(tx.all(f"SELECT state, count(*) {mine} GROUP BY state", queue))
    oldest = tx.value(f"SELECT accepted_at {mine} AND is_open = 1 ORDER BY seq LIMIT 1", queue)
    totals = {
        status: sum(counts.get(state, 0) for state in states)
        for status, states in STATES_BY_STATUS.items()
    }
    return QueueStatistics(**totals, oldest_age=None if oldest is None else tx.now - oldest)


def list_runs(tx: Transaction, queue: str | None, status: str | None, limit: int) -> list[Row]:
    """The latest to have moved, newest first."""
    statuses = STATES_BY_STATUS if status is None else [status]
    rows = [
        row
        for name in (queue_names(tx) if queue is None else [queue])
        for each in statuses
        for state in STATES_BY_STATUS[each]
        for row in tx.all(
            f"SELECT {_COLUMNS} FROM ambient_triggers WHERE queue = ? AND state = ?"
            " ORDER BY due DESC, seq DESC LIMIT ?",
            *(name, state, limit),
        )
    ]
    return sorted(rows, reverse=True)[:limit]


def dead_letters(tx: Transaction, queue: str | None) -> list[int]:
    select = "SELECT seq FROM ambient_triggers WHERE queue = ? AND state = 'dead'"
    names = queue_names(tx) if queue is None else [queue]
    return sorted(seq for name in names for (seq,) in tx.all(select, name))


def get_run(tx: Transaction, number: int) -> RunRecord:
    select = f"SELECT {_COLUMNS} FROM ambient_triggers WHERE seq = ?"
    if not 0 < number < 2**63 or (row := tx.one(select, number)) is None:
        raise AmbientError("store.no_such_run", f"there is no run {number}")
    return as_record(row)


def revive(tx: Transaction, queue: Queue, number: int) -> int:
    """Queue a dead letter with fresh attempts, at the back of its lines: so under a new number."""
    failures, forgotten, body = _dead_letter(tx, number)
    if not forgotten:
        tx.all("UPDATE ambient_triggers SET forgotten = 1 WHERE seq = ?", number)
    job = read_claim(body, seq=number, attempt=0)
    seq = insert(tx, queue, new_row(job), tx.now)
    if seq is None:
        raise AmbientError(
            "store.already_redelivered", f"run {number} was delivered again since: discard it"
        )
    tx.all("UPDATE ambient_triggers SET failures = ? WHERE seq = ?", failures, seq)
    spare = "UPDATE ambient_sessions SET trigger_seq = ? WHERE id = ? AND per_trigger = 1"
    tx.all(spare, seq, text.name(session_id(job)))
    tx.all("DELETE FROM ambient_triggers WHERE seq = ?", number)
    return seq


def discard(tx: Transaction, number: int) -> None:
    """It stays as `cancelled` until it expires, so that its id still absorbs a repeated tick."""
    _dead_letter(tx, number)
    tx.all("UPDATE ambient_triggers SET state = 'cancelled', due = ? WHERE seq = ?", tx.now, number)


def _dead_letter(tx: Transaction, number: int) -> Row:
    status = get_run(tx, number).status
    select = "SELECT failures, forgotten, body FROM ambient_triggers WHERE seq = ?"
    if (row := tx.one(f"{select} AND state = 'dead' FOR UPDATE", number)) is None:
        raise AmbientError("store.not_dead", f"run {number} is {status}, not a dead letter")
    return row


def as_record(row: Row) -> RunRecord:
    seq, queue, state, attempts, accepted_at, is_open, due, failures, body = row
    job = read_claim(body, seq=seq, attempt=attempts)
    return RunRecord(
        number=seq,
        queue=readable(queue),
        status="pending" if state in STATES_BY_STATUS["pending"] else state,
        trigger=job.trigger,
        key=job.key,
        session_id=session_id(job),
        attempts=attempts,
        accepted_at=datetime.fromtimestamp(accepted_at, UTC),
        finished_at=None if is_open else datetime.fromtimestamp(due, UTC),
        failures=tuple(_failure(**json.loads(line)) for line in failures.splitlines()),
    )


def _failure(at: float, **fields: Any) -> Failure:
    return Failure(at=datetime.fromtimestamp(at, UTC), **fields)
