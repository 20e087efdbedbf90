"""A job as a row, and the moves that keep keys and sessions in order.

A row is ``ready`` or ``running`` only while it is the oldest open one of its key and of its
session. Whoever adds or closes a row with either holds the queue's lock, so that this stays true.
"""

import json
from datetime import datetime

import attrs

from ...events import TriggerEvent
from ...runtime.job import Job
from ..drivers.driver import Transaction
from ..text import name, number, to_json


@attrs.frozen
class Queue:
    name: str  # as stored
    lock: int = attrs.field()  # also the topic of its wake-ups

    @lock.default
    def _lock(self) -> int:
        return number("queue", self.name)

    def lock_for(self, job: Job) -> int | None:
        return None if job.key is None and job.session is None else self.lock


@attrs.define
class NewRow:
    source: str
    id: str
    key: str | None
    session: str | None
    body: str


@attrs.define(eq=False, kw_only=True)
class Claim(Job):
    """A job held under a lease. A write in its name counts only while the row has that lease."""

    seq: int
    lease: int
    renewed: float  # on the monotonic clock, no later than the database's count began
    database: object = None  # whose session writes the lease fences

    @property
    def fence(self) -> str:
        return f"{self.seq}:{self.lease}"


def new_row(job: Job) -> NewRow:
    trigger = job.trigger
    body = {
        "source": trigger.source,
        "id": trigger.id,
        "payload": trigger.payload,
        "principal": trigger.principal,
        "headers": dict(trigger.headers),
        "receivedAt": trigger.received_at.isoformat(),
        "key": job.key,
        "session": job.session,
        "rerunFailed": job.rerun_failed,
        "unsorted": job.unsorted,
    }
    return NewRow(
        name(trigger.source),
        name(str(trigger.id)),
        None if job.key is None else name(job.key),
        None if job.session is None else name(job.session),
        to_json(body, f"the payload of trigger {trigger.id!r} from {trigger.source!r}"),
    )


def read_claim(body: str, *, seq: int, attempt: int, lease: int = 0, renewed: float = 0) -> Claim:
    found = json.loads(body)
    trigger = TriggerEvent(
        found["source"],
        found["payload"],
        found["principal"],
        id=found["id"],
        headers=found["headers"],
        received_at=datetime.fromisoformat(found["receivedAt"]),
    )
    return Claim(
        trigger,
        rerun_failed=found["rerunFailed"],
        key=found["key"],
        session=found["session"],
        unsorted=found["unsorted"],
        attempt=attempt,
        seq=seq,
        lease=lease,
        renewed=renewed,
    )


def _oldest_open(column: str, value: str, queue: str) -> str:
    return (
        f"(SELECT o.seq FROM ambient_triggers o WHERE o.{column} = {value} AND o.queue = {queue}"
        " AND o.is_open = 1 ORDER BY o.seq LIMIT 1)"
    )


_PROMOTE = f"""
UPDATE ambient_triggers AS t SET state = 'ready'
WHERE seq IN ({_oldest_open("key_name", "?", "?")}, {_oldest_open("session_name", "?", "?")})
    AND state = 'waiting'
    AND seq = coalesce({_oldest_open("key_name", "t.key_name", "t.queue")}, seq)
    AND seq = coalesce({_oldest_open("session_name", "t.session_name", "t.queue")}, seq)
RETURNING seq
"""


def promote(tx: Transaction, queue: Queue, key: str | None, session: str | None) -> None:
    """Make the head of the key's line, and of the session's, ready if nothing else holds it."""
    if key is None and session is None:
        return
    if tx.all(_PROMOTE, key, queue.name, session, queue.name):
        tx.woken.add(queue.lock)


def insert(
    tx: Transaction, queue: Queue, row: NewRow, due: float, burst_began: float | None = None
) -> int | None:
    """Add a row at the back of its lines. ``None`` if it is a duplicate."""
    in_line = row.key is not None or row.session is not None
    seq: int | None = tx.value(
        "INSERT INTO ambient_triggers"
        " (queue, source, id, key_name, session_name, state, due, accepted_at, burst_began, body)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING seq",
        *(queue.name, row.source, row.id, row.key, row.session),
        *("waiting" if in_line else "ready", due, tx.now, burst_began, row.body),
    )
    if in_line:
        promote(tx, queue, row.key, row.session)
    else:
        tx.woken.add(queue.lock)
    return seq


def close(tx: Transaction, queue: Queue, seq: int, state: str, *, forget: bool = False) -> None:
    [(key, session)] = tx.all(
        "UPDATE ambient_triggers SET state = ?, is_open = 0, due = ?, lease = NULL, forgotten = ?"
        " WHERE seq = ? RETURNING key_name, session_name",
        *(state, tx.now, int(forget), seq),
    )
    promote(tx, queue, key, session)
