"""Carries messages between the runs of a tree: see ``queue/messages.py``.

A sender adds a row in its own transaction. Any worker then hands the rows of any queue to that
queue, under its lock, so a queue needs no worker of its own for a cancel to pass through it.
"""

import json
import math
from typing import Any

from ...events import TriggerEvent
from ...queue.admission import PendingLimits
from ...queue.messages import Ended, Start
from ...queue.states import SUBMITTED, Parent, RunState
from ..drivers.driver import Transaction
from ..text import readable
from .changes import Operation, QueueChange, QueueProcedure
from .deleting import forget_children
from .rows import MESSAGE_KINDS, Forget, QueueName
from .settings import MAX_BACKLOG_BYTES

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 8 * 2**20

_OLDEST = f"""
SELECT seq, bytes FROM ambient_messages $indexed_by_ambient_messages_queue
WHERE queue = ? ORDER BY seq + 0 LIMIT {_ROWS_AT_ONCE}
"""
_NEXT_QUEUE = "SELECT queue FROM ambient_messages WHERE queue > ? ORDER BY queue, seq + 0 LIMIT 1"
_MAX_BYTES = "SELECT max_pending_bytes FROM ambient_queue_settings WHERE name = ?"


def queues_with_messages(tx: Transaction) -> set[QueueName]:
    found, last = set(), ""
    while (last := tx.value(_NEXT_QUEUE, last)) is not None:
        found.add(QueueName(readable(last)))
    return found


def deliver_some(tx: Transaction, procedure: QueueProcedure) -> bool:
    """The oldest, under the lock of the procedure's queue. Says whether more may be left."""
    queue = procedure.queue.stored
    max_bytes = tx.ask(_MAX_BYTES, queue)
    oldest, numbers, size = tx.all(_OLDEST, queue), [], 0
    for seq, its_size in oldest:
        if size < _BYTES_AT_ONCE:
            numbers.append(seq)
            size += its_size
    if not numbers:
        return False
    taken = tx.all("DELETE FROM ambient_messages WHERE seq $in_list RETURNING seq, body", numbers)
    messages = [_decode(body) for _, body in sorted(taken)]
    limits = PendingLimits(math.inf, max_bytes()[0][0] if max_bytes() else MAX_BACKLOG_BYTES)
    operations = [Operation(_prefetch, (messages,))]
    operations += (
        Operation(_start, (limits,), offers=[message])
        if isinstance(message, Start)
        else Operation(_receive, (message, limits))
        for message in messages
    )
    procedure(tx, operations)
    return len(oldest) == _ROWS_AT_ONCE or len(numbers) < len(oldest)


def _decode(body: str) -> Any:
    kind, *fields = json.loads(body)
    if kind != Start.__name__:
        return MESSAGE_KINDS[kind](*fields)
    run_id, size, tenant, signals_since, parent, trigger = fields
    run = RunState(run_id, False, size, tenant=tenant, signals_since=signals_since)
    run.parent = Parent(*parent)
    run.triggers = (TriggerEvent(SUBMITTED, None, id=run_id),)  # only its id is looked at
    return Start(run, trigger)


def _prefetch(change: QueueChange, messages: list[Any]) -> None:
    table = change.table
    table.load_by_ids({each.run_id for each in messages if not isinstance(each, Start)})
    ends = [(table.run_by_id(m.run_id), m.key) for m in messages if isinstance(m, Ended)]
    table.journal.prefetch((run, key) for run, key in ends if run is not None)


def _start(change: QueueChange, runs: list[RunState], limits: PendingLimits) -> None:
    change.scheduler.receive(Start(runs[0], ""), limits, change.now)


def _receive(change: QueueChange, message: Any, limits: PendingLimits) -> None:
    if isinstance(message, Forget):
        forget_children(change, message.run_id)
    else:
        change.scheduler.receive(message, limits, change.now)
