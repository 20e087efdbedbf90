"""Erasing signals. Each function gives the number of skipped runs that had carried them."""

import json
from collections.abc import Callable, Sequence
from functools import partial

from ...queue.journal import SIGNAL
from ...queue.records import Search
from ...queue.signals import SignalName, SignalState
from ...queue.states import SIGNALLED, SUBMITTED
from ..database import Database
from ..drivers.driver import Transaction
from ..queue.changes import QueueChange
from ..queue.deleting import delete_runs
from ..queue.rows import NEVER, QueueName
from ..text import name
from .paging import in_queue, pages
from .runs import FoundRun, find

_SIGNALS = """
SELECT sent_at, bytes, body FROM ambient_signals WHERE queue = ? AND sent_at > ?
ORDER BY sent_at LIMIT 64
"""
_WAITS = f"""
SELECT run, body FROM ambient_journal WHERE run $in_list AND body LIKE '%"kind":"{SIGNAL}"%'
"""
_CARRIERS = f"""
SELECT run FROM ambient_run_triggers $indexed_by_ambient_run_triggers_id
WHERE id = ? AND source = '{SUBMITTED}' AND queue = ?
"""


async def delete_of_tenant(database: Database, queue: QueueName, tenant: str | None) -> int:
    return await _delete(database, queue, lambda signal: signal.tenant == tenant)


async def delete_awaited_by(database: Database, runs: Sequence[FoundRun]) -> int:
    """A name that an open run has waited for too is not theirs alone."""
    deleted = 0
    for queue in {run.queue for run in runs}:
        names = await _names_awaited(database, [run for run in runs if run.queue == queue])
        for status in ("suspended", "pending", "running", "suspended") if names else ():
            # In the order in which a run moves, so that one that wakes meanwhile is not missed.
            others = await find(database, queue, Search(status), lambda run: run.has_entries)
            names -= await _names_awaited(database, others)
        if names:
            deleted += await _delete(database, QueueName(queue), partial(_is_among, names))
    return deleted


def _is_among(names: set[SignalName], signal: SignalState) -> bool:
    return (signal.tenant, signal.name) in names


async def _names_awaited(database: Database, runs: Sequence[FoundRun]) -> set[SignalName]:
    def read(tenants: dict[int, str | None], tx: Transaction) -> set[SignalName]:
        waits = [(n, json.loads(body)) for n, body in tx.all(_WAITS, list(tenants))]
        return {(tenants[n], each) for n, entry in waits for each in entry.get("names", ())}

    names: set[SignalName] = set()
    for page in pages([run for run in runs if run.has_journal], 64):
        names |= await database.read(partial(read, {run.number: run.tenant for run in page}))
    return names


async def _delete(
    database: Database, queue: QueueName, is_theirs: Callable[[SignalState], bool]
) -> int:
    after, deleted = -NEVER, 0
    while page := await in_queue(database, queue, _delete_some, is_theirs, after):
        after, deleted = page[0], deleted + page[1]
    return deleted


def _delete_some(
    change: QueueChange, is_theirs: Callable[[SignalState], bool], after: float
) -> tuple[float, int] | None:
    """Gives how far it got, and how many runs it deleted."""
    tx, queue, totals = change.tx, change.queue.stored, change.table.totals
    if not (page := tx.all(_SIGNALS, queue, after)):
        return None
    triggers = []
    for sent_at, size, body in page:
        if is_theirs(signal := SignalState(*json.loads(body))):
            tx.run("DELETE FROM ambient_signals WHERE queue = ? AND sent_at = ?", queue, sent_at)
            totals.signals -= 1
            totals.signal_bytes -= size
            source, _, trigger_id = (signal.id or "").partition(" ")
            triggers += [(name(trigger_id), queue)] if source == SUBMITTED else []
    carriers = change.table.load({number for (number,) in tx.select_each(_CARRIERS, triggers)})
    skipped = [(run.number, run.id, run.state) for run in carriers if run.note == SIGNALLED]
    delete_runs(change, skipped)
    return page[-1][0], len(skipped)
