"""Erasing signals."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...queue.journal import SIGNAL
from ...queue.records import Search
from ...queue.signals import SignalName, SignalState
from ...queue.states import SIGNALLED, SUBMITTED, RunState
from ..database import Database
from ..drivers.driver import Transaction
from ..queue.changes import QueueChange
from ..queue.deleting import delete_runs
from ..queue.erasures import Match
from ..queue.rows import NEVER, QueueName
from ..text import name
from .paging import in_queue, pages
from .runs import FoundRun, find, tenants_heard_by

_SIGNALS = """
SELECT sent_at, bytes, body FROM ambient_signals WHERE queue = ? AND sent_at > ?
ORDER BY sent_at LIMIT 64
"""
_ONE = "WHERE queue = ? AND sent_at = ?"
_WAITS = f"""
SELECT run, body FROM ambient_journal WHERE run $in_list AND body LIKE '%"kind":"{SIGNAL}"%'
"""
_CARRIERS = f"""
SELECT run FROM ambient_run_triggers $indexed_by_ambient_run_triggers_id
WHERE id = ? AND source = '{SUBMITTED}' AND queue = ?
"""


Verdict = Callable[[SignalState], SignalState | None]
"""Gives a signal as it is to be kept, or ``None`` to delete it."""


async def mark_awaited_by(database: Database, runs: Sequence[FoundRun]) -> None:
    """Before those runs go, since only their journals lead to these signals."""
    for queue in {run.queue for run in runs}:
        if names := await _names_awaited(database, [run for run in runs if run.queue == queue]):
            await _judge(database, QueueName(queue), partial(_marked_if_among, names))


async def delete_matching(database: Database, queue: QueueName, match: Match) -> tuple[int, int]:
    """With them go the marked ones that no open run could be given.

    Gives how many skipped runs had carried them, and how many marked ones are left.
    """
    marked: set[float] = set()

    def unless_theirs(signal: SignalState) -> SignalState | None:
        if match.has_signal(signal):
            return None
        if signal.is_erased:
            marked.add(signal.sent_at)
        return signal

    def unless_unwanted(signal: SignalState) -> SignalState | None:
        if signal.sent_at in marked and not audience.may_want(signal):
            unwanted.add(signal.sent_at)
            return None
        return signal

    carriers, unwanted = await _judge(database, queue, unless_theirs), set[float]()
    if marked:
        audience = await _audience_of(database, queue)
        carriers += await _judge(database, queue, unless_unwanted)
    return carriers, len(marked - unwanted)


class _Audience(NamedTuple):
    """A queue's open runs."""

    since: dict[str | None, float]  # by tenant, the earliest time from which one hears signals
    names: set[SignalName]  # those that one has waited for, perhaps with an earlier `since`

    def may_want(self, signal: SignalState) -> bool:
        is_in_time = self.since.get(signal.tenant, math.inf) <= signal.sent_at
        return is_in_time or (signal.tenant, signal.name) in self.names


async def _audience_of(database: Database, queue: QueueName) -> _Audience:
    audience = _Audience({}, set())

    def note(run: RunState) -> bool:
        for tenant in tenants_heard_by(run):
            earliest = audience.since.get(tenant, math.inf)
            audience.since[tenant] = min(earliest, run.first_signal_time)
        return run.has_entries

    # In the order in which a run moves, so that one that wakes meanwhile is not missed.
    for status in ("suspended", "pending", "running", "suspended"):
        runs = await find(database, queue.text, Search(status), note)
        audience.names.update(await _names_awaited(database, runs))
    return audience


def _marked_if_among(names: set[SignalName], signal: SignalState) -> SignalState:
    return signal._replace(is_erased=True) if (signal.tenant, signal.name) in names else signal


async def _names_awaited(database: Database, runs: Sequence[FoundRun]) -> set[SignalName]:
    def read(tenants: dict[int, set[str | None]], tx: Transaction) -> set[SignalName]:
        waits = [(n, json.loads(body)) for n, body in tx.all(_WAITS, list(tenants))]
        names = ((n, each) for n, entry in waits for each in entry.get("names", ()))
        return {(tenant, each) for n, each in names for tenant in tenants[n]}

    names: set[SignalName] = set()
    for page in pages([run for run in runs if run.has_journal], 64):
        names |= await database.read(partial(read, {run.number: run.heard_tenants for run in page}))
    return names


async def _judge(database: Database, queue: QueueName, verdict: Verdict) -> int:
    """Gives the number of skipped runs that had carried those that it deleted."""
    after, deleted = -NEVER, 0
    while page := await in_queue(database, queue, _judge_some, verdict, after):
        after, deleted = page[0], deleted + page[1]
    return deleted


def _judge_some(change: QueueChange, verdict: Verdict, after: float) -> tuple[float, int] | None:
    """Gives how far it got, and how many runs it deleted."""
    tx, queue, totals = change.tx, change.queue.stored, change.table.totals
    if not (page := tx.all(_SIGNALS, queue, after)):
        return None
    triggers = []
    for sent_at, size, body in page:
        if (kept := verdict(signal := SignalState(*json.loads(body)))) is None:
            tx.run(f"DELETE FROM ambient_signals {_ONE}", queue, sent_at)
            totals.signals -= 1
            totals.signal_bytes -= size
            source, _, trigger_id = (signal.id or "").partition(" ")
            triggers += [(name(trigger_id), queue)] if source == SUBMITTED else []
        elif kept != signal:
            tx.run(f"UPDATE ambient_signals SET body = ? {_ONE}", json.dumps(kept), queue, sent_at)
    carriers = change.table.load({number for (number,) in tx.select_each(_CARRIERS, triggers)})
    skipped = [(run.number, run.id, run.state) for run in carriers if run.note == SIGNALLED]
    delete_runs(change, skipped)
    return page[-1][0], len(skipped)
