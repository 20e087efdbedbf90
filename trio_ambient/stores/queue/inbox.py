"""The inbox: a plain table in which a ``Client`` leaves its runs and signals.

Adding a row takes no lock and changes no totals, so it can be part of an application's transaction,
however long that stays open. A worker moves committed rows into their queue as soon as it hears of
them. So does any process that looks at runs, so nobody sees the difference. For who is given
which signal, a row counts from when it was added, however long it then stayed here.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

from ...errors import IntakeClosed
from ...events import TriggerEvent
from ...queue.admission import PendingLimits
from ...queue.interface import NOW, Due
from ...queue.records import as_date
from ...queue.signals import SignalLimits, SignalState
from ...queue.states import DELAYED, INCOMING, SUBMITTED, RunState
from ...queue.table import Totals
from ..database import PATIENCE_SECONDS, Database
from ..drivers.driver import CHANNEL, Statements, Transaction
from ..text import name, readable
from . import operations, settings
from .changes import Operation, QueueChange, QueueProcedure
from .rows import QueueName, equal_run, id_and_payload_in, totals_of
from .settings import MAX_BACKLOG, MAX_BACKLOG_BYTES

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 8 * 2**20
_ALREADY_ACCEPTED = PendingLimits(math.inf, math.inf)  # a client checks for room beforehand
_SIGNAL_LIMITS = SignalLimits(MAX_BACKLOG, MAX_BACKLOG_BYTES)  # as for `store.queue(name).signal`

_WAITING = "FROM ambient_inbox $indexed_by_ambient_inbox_queue WHERE queue = ?"
_OLDEST = f"SELECT seq, bytes {_WAITING} ORDER BY seq + 0 LIMIT {_ROWS_AT_ONCE}"
_NEXT_QUEUE = "SELECT queue FROM ambient_inbox WHERE queue > ? ORDER BY queue, seq + 0 LIMIT 1"
_ROWS = """
SELECT seq, run_id, sent_at, not_before, bytes, details, body FROM ambient_inbox WHERE seq $in_list
"""
_LOAD = f"""
SELECT (SELECT totals FROM ambient_queues WHERE name = ?),
    (SELECT max_pending FROM ambient_queue_settings WHERE name = ?),
    (SELECT max_pending_bytes FROM ambient_queue_settings WHERE name = ?),
    count(*), coalesce(sum(bytes), 0)
{_WAITING} AND ? = CASE
    WHEN run_id IS NULL THEN 'signal' WHEN not_before IS NULL THEN 'run' ELSE 'delayed run' END
"""
# An earlier run with the same id, in the queue or still in the inbox. With tenants, only a worker
# can tell whether that is a duplicate.
_HAS_TENANTS = "(SELECT has_tenants FROM ambient_queue_settings WHERE name = ?)"
_WITH_SAME_ID = """coalesce(
    (SELECT (SELECT id FROM ambient_runs WHERE number = run) FROM ambient_run_triggers
        WHERE id = ? AND source = ? AND queue = ? AND remembered LIMIT 1),
    (SELECT run_id FROM ambient_inbox
        WHERE given_id = ? AND queue || '' = ? AND run_id IS NOT NULL LIMIT 1)
)"""
_EARLIER_RUN = f"CASE WHEN NOT {_HAS_TENANTS} THEN {_WITH_SAME_ID} END"
_MAY_REPEAT_ONE = f"CASE WHEN {_HAS_TENANTS} IS NULL THEN {_WITH_SAME_ID} <> run_id END"
_EQUAL_IN_INBOX = """
SELECT run_id FROM ambient_inbox WHERE given_id = ? AND queue || '' = ? AND run_id IS NOT NULL
    AND substr(body, 1, CAST(? AS INTEGER)) = ? ORDER BY seq + 0 LIMIT 1
"""


def add_run(
    tx: Statements, queue: QueueName, run: RunState, body: str, due: Due, *, has_id: bool
) -> str:
    """Gives the id of the run that has the trigger."""
    trigger_id = str(run.triggers[0].id)
    details = json.dumps({"id": trigger_id, "priority": run.head_start})
    same_id = _earlier_run_parameters(queue, trigger_id) if has_id else ()
    [(run_id, *_, may_repeat_one)] = tx.all(
        _insert(tx.is_postgres, has_id),
        *same_id,
        *(run.id, queue.stored, name(trigger_id) if has_id else None, body, run.bytes, details),
        *(due.at and due.at.timestamp(), due.delay),
        *_last_parameters(tx, queue),
        *same_id,
    )
    # Its row stays, and is found to be a duplicate when it is taken in.
    return (may_repeat_one and _equal_run(tx, queue, run, body)) or str(run_id)


def add_signal(tx: Statements, queue: QueueName, signal: SignalState) -> None:
    details = json.dumps({key: getattr(signal, key) for key in ("name", "id", "tenant", "labels")})
    row = (None, queue.stored, None, signal.payload, signal.bytes, details, None, None)
    tx.all(_insert(tx.is_postgres, False), *row, *_last_parameters(tx, queue))


def has_tenants(tx: Statements, queue: QueueName) -> bool:
    _begin_writing(tx)
    return bool(settings.has_tenants(tx, queue.stored))


def earlier_run(tx: Statements, queue: QueueName, run: RunState, body: str) -> str | None:
    parameters = _earlier_run_parameters(queue, str(run.triggers[0].id))
    [(run_id,)] = tx.all(f"SELECT {_EARLIER_RUN}", *parameters)
    return str(run_id) if run_id else _equal_run(tx, queue, run, body)


def _equal_run(tx: Statements, queue: QueueName, run: RunState, body: str) -> str | None:
    """One with the same id and payload is the same tenant's, if there turn out to be tenants."""
    given_id, start = name(str(run.triggers[0].id)), id_and_payload_in(body)
    if run_id := equal_run(tx, queue.stored, (given_id, SUBMITTED), start):
        return run_id
    rows = tx.all(_EQUAL_IN_INBOX, given_id, queue.stored, len(start), start)
    return str(rows[0][0]) if rows else None


def _earlier_run_parameters(queue: QueueName, trigger_id: str) -> tuple[str, ...]:
    given_id = name(trigger_id)
    return queue.stored, given_id, SUBMITTED, queue.stored, given_id, queue.stored


@cache
def _insert(is_postgres: bool, may_repeat_a_run: bool) -> str:
    run_id = f"coalesce({_EARLIER_RUN}, ?)" if may_repeat_a_run else "?"
    if is_postgres:
        now = "date_part('epoch', clock_timestamp())"
        notify = f", pg_notify('{CHANNEL}', ?) IS NULL"
    else:  # its clock is this machine's, and workers notice every commit by themselves
        now, notify = "?", ""
    return (
        "INSERT INTO ambient_inbox"
        " (run_id, queue, given_id, body, bytes, details, not_before, sent_at)"
        f" VALUES ({run_id}, ?, ?, ?, ?, ?, coalesce(?, ? + {now}), {now})"
        f" RETURNING run_id{notify}, {_MAY_REPEAT_ONE if may_repeat_a_run else 'false'}"
    )


def _last_parameters(tx: Statements, queue: QueueName) -> list[object]:
    return [queue.topic] if tx.is_postgres else [time.time()] * 2


def _begin_writing(tx: Statements) -> None:
    """SQLite refuses at once to let a transaction write if another has committed since its first
    read. So a read that leads to a write comes after this."""
    if not tx.is_postgres:
        tx.all("DELETE FROM ambient_inbox WHERE false")


Kind = Literal["run", "delayed run", "signal"]
"""Each has bounds of its own."""


class Room(NamedTuple):
    rows: int
    bytes: int
    is_empty: bool = False

    def fits(self, size: int) -> bool:
        return self.rows > 0 and (size <= self.bytes or self.is_empty)


def room(tx: Statements, queue: QueueName, kind: Kind) -> Room:
    """What is left under the queue's bounds."""
    _begin_writing(tx)
    [(stored, max_runs, max_bytes, rows, size)] = tx.all(_LOAD, *[queue.stored] * 4, kind)
    totals, size = totals_of(stored), int(size)
    if kind == "signal":
        # A queue at its bound makes room by dropping old signals. One past it had none to drop.
        if has_too_many_signals(totals):
            return Room(0, 0)
        return Room(_SIGNAL_LIMITS.signals - rows, _SIGNAL_LIMITS.bytes - size)
    is_delayed = kind == "delayed run"
    rows += totals.counts[DELAYED] + totals.counts[INCOMING] if is_delayed else totals.pending
    size += totals.delayed_bytes if is_delayed else totals.bytes
    return Room((max_runs or MAX_BACKLOG) - rows, (max_bytes or MAX_BACKLOG_BYTES) - size, not size)


def has_too_many_signals(totals: Totals) -> bool:
    return totals.signals > _SIGNAL_LIMITS.signals or totals.signal_bytes > _SIGNAL_LIMITS.bytes


def has_rows(tx: Transaction, queue: QueueName) -> Callable[[], bool]:
    answer = tx.ask(f"SELECT 1 {_WAITING} LIMIT 1", queue.stored)
    return lambda: bool(answer())


def take_some(tx: Transaction, queue: QueueName) -> bool:
    """Move the oldest rows into the queue, whose lock is held. Says whether more may be left."""
    oldest, numbers, size = tx.all(_OLDEST, queue.stored), [], 0
    for seq, its_size in oldest:
        if size < _BYTES_AT_ONCE:
            numbers.append(seq)
            size += its_size
    if not numbers:
        return False
    rows = sorted(tx.all(_ROWS, numbers))
    tx.run("DELETE FROM ambient_inbox WHERE seq $in_list", numbers)
    answers = QueueProcedure(queue, None)(tx, [_operation(tx, *row[1:]) for row in rows])
    # Two transactions that are open at once cannot see that they submit the same id.
    aliases = {
        (run_id, accepted[0].run_id, tx.now)
        for (_, run_id, *_), accepted in zip(rows, answers, strict=True)
        if run_id is not None and accepted[0].run_id != run_id
    }
    columns = ("alias", "run_id", "checked_at")
    tx.insert("ambient_run_aliases", columns, list(aliases), on_conflict="DO NOTHING")
    return len(oldest) == _ROWS_AT_ONCE or len(numbers) < len(oldest)


def _operation(
    tx: Transaction,
    run_id: str | None,
    sent_at: float,
    not_before: float | None,
    size: int,
    details: str,
    body: str,
) -> Operation:
    known = json.loads(details)
    sent_at = tx.now if tx.has_users_clock else min(sent_at, tx.now)
    if run_id is None:
        return Operation(_signal, (SignalState(payload=body, **known), sent_at))
    run = RunState(run_id, rerun_failed=False, bytes=size, head_start=known["priority"])
    run.triggers = (TriggerEvent(SUBMITTED, None, id=known["id"]),)  # only its id is looked at
    run.signals_since = sent_at
    due = NOW if not_before is None else Due(at=as_date(not_before))
    return Operation(operations.put, (_ALREADY_ACCEPTED, due, False), None, [(run, body)])


def _signal(change: QueueChange, signal: SignalState, sent_at: float) -> None:
    try:
        change.scheduler.signal(signal, _SIGNAL_LIMITS, sent_at)
    except IntakeClosed:  # it is too late to refuse
        change.scheduler.signal(signal, SignalLimits(sys.maxsize, sys.maxsize), sent_at)


def queues_with_rows(tx: Transaction) -> list[QueueName]:
    found, last = [], ""
    while (last := tx.value(_NEXT_QUEUE, last)) is not None:
        found.append(QueueName(readable(last)))
    return found


async def take_all(database: Database, patience: float = PATIENCE_SECONDS) -> None:
    """For a process that is about to look at runs."""
    for queue in await database.read(queues_with_rows, patience):
        take = partial(take_some, queue=queue)
        while await database.run(take, lock=queue.lock, patience=patience):
            pass
