"""The inbox: a plain table in which a ``Client`` leaves what it submits.

Adding a row takes no lock and changes no totals, so it can be part of an application's transaction,
however long that stays open. A worker moves committed rows into their queue as soon as it hears of
them. So does any process that looks at runs, so nobody sees the difference.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...events import TriggerEvent
from ...queue.admission import PendingLimits
from ...queue.interface import NOW, Due
from ...queue.records import as_date
from ...queue.states import DELAYED, INCOMING, SUBMITTED, RunState
from ..database import PATIENCE_SECONDS, Database
from ..drivers.driver import CHANNEL, Row, Transaction
from ..text import name, readable
from . import operations
from .changes import Operation, QueueProcedure
from .rows import QueueName, totals_of
from .settings import MAX_BACKLOG, MAX_BACKLOG_BYTES

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 8 * 2**20
_ALREADY_ACCEPTED = PendingLimits(math.inf, math.inf)  # a client checks for room beforehand

_WAITING = "FROM ambient_inbox $indexed_by_ambient_inbox_queue WHERE queue = ?"
_OLDEST = f"SELECT seq, bytes {_WAITING} ORDER BY seq + 0 LIMIT {_ROWS_AT_ONCE}"
_BOUNDS = "SELECT max_pending, max_pending_bytes FROM ambient_queue_settings WHERE name = ?"
_NEXT_QUEUE = "SELECT queue FROM ambient_inbox WHERE queue > ? ORDER BY queue, seq + 0 LIMIT 1"
_ROWS = "SELECT seq, run_id, not_before, bytes, details, body FROM ambient_inbox WHERE seq $in_list"

# An earlier run with the same id, in the queue or still in the inbox. With tenants, only a worker
# can tell whether that is a duplicate.
_EARLIER_RUN = """coalesce(
    CASE WHEN NOT EXISTS (SELECT 1 FROM ambient_queue_settings WHERE name = ? AND has_tenants)
    THEN coalesce(
        (SELECT (SELECT id FROM ambient_runs WHERE number = run) FROM ambient_run_triggers
            WHERE id = ? AND source = ? AND queue = ? AND remembered LIMIT 1),
        (SELECT run_id FROM ambient_inbox WHERE given_id = ? AND queue || '' = ? LIMIT 1)
    ) END, ?)"""

Execute = Callable[..., list[Row]]
"""Runs a statement with its ``?`` parameters, in the store's transaction or an application's."""


def add(
    execute: Execute,
    is_postgres: bool,
    queue: QueueName,
    run: RunState,
    body: str,
    due: Due,
    *,
    has_id: bool,
) -> str:
    """Gives the id of the run that has the trigger.

    It is one statement, since SQLite refuses at once to let a transaction write if another has
    committed since its first read.
    """
    given_id = name(str(run.triggers[0].id)) if has_id else None
    details = {"id": str(run.triggers[0].id), "priority": run.head_start}
    earlier = (queue.stored, given_id, SUBMITTED, queue.stored, given_id, queue.stored)
    due_at = f"coalesce(?, ? + {_clock(is_postgres)})"
    statement = f"""
    INSERT INTO ambient_inbox (run_id, queue, given_id, body, bytes, details, not_before)
    VALUES ({_EARLIER_RUN if has_id else "?"}, ?, ?, ?, ?, ?, {due_at})
    RETURNING run_id{_notify(is_postgres)}
    """
    [(run_id, *_)] = execute(
        statement,
        *(earlier if has_id else ()),
        *(run.id, queue.stored, given_id, body, run.bytes, json.dumps(details)),
        *(due.at and due.at.timestamp(), due.delay),
        *([queue.topic] if is_postgres else ()),
    )
    return str(run_id)


def _clock(is_postgres: bool) -> str:
    if is_postgres:
        return "date_part('epoch', clock_timestamp())"
    return "(julianday('now') - julianday('1970-01-01')) * 86400"


def _notify(is_postgres: bool) -> str:
    """Workers on SQLite notice every commit by themselves."""
    return f", pg_notify('{CHANNEL}', ?) IS NULL" if is_postgres else ""


class Room(NamedTuple):
    runs: int
    bytes: int


def room(tx: Transaction, queue: QueueName, is_delayed: bool) -> Room:
    """What is left under the workers' bounds. Delayed runs are counted apart, as in the queue."""
    bounds = tx.ask(_BOUNDS, queue.stored)
    waiting = tx.ask(f"SELECT count(*), coalesce(sum(bytes), 0) {_WAITING}", queue.stored)
    totals = totals_of(tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue.stored))
    [(runs, size)] = bounds() or [(MAX_BACKLOG, MAX_BACKLOG_BYTES)]
    [(runs_here, size_here)] = waiting()
    if is_delayed:
        runs -= totals.counts[DELAYED] + totals.counts[INCOMING]
        size -= totals.delayed_bytes
    else:
        runs, size = runs - totals.backlog, size - totals.bytes
    return Room(runs - runs_here, size - int(size_here))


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
    answers = QueueProcedure(queue, None)(tx, [_put(*row[1:]) for row in rows])
    # Two transactions that are open at once cannot see that they submit the same id.
    aliases = {
        (row[1], accepted.run_id, tx.now)
        for row, [accepted] in zip(rows, answers, strict=True)
        if accepted.run_id != row[1]
    }
    columns = ("alias", "run_id", "checked_at")
    tx.insert("ambient_run_aliases", columns, list(aliases), on_conflict="DO NOTHING")
    return len(oldest) == _ROWS_AT_ONCE or len(numbers) < len(oldest)


def _put(run_id: str, not_before: float | None, size: int, details: str, body: str) -> Operation:
    known = json.loads(details)
    run = RunState(run_id, rerun_failed=False, bytes=size, head_start=known["priority"])
    run.triggers = (TriggerEvent(SUBMITTED, None, id=known["id"]),)  # only its id is looked at
    due = NOW if not_before is None else Due(at=as_date(not_before))
    return Operation(operations.put, (_ALREADY_ACCEPTED, due, False), None, [(run, body)])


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
