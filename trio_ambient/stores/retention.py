"""Deleting what has expired, a little at a time. Each step says whether more may be left."""

import math
from functools import partial

import trio

from ..queue.records import PER_TRIGGER_PREFIX
from .drivers.driver import Transaction
from .queue.changes import Operation, QueueChange
from .queue.client import QueueClient
from .session_rows import EXPIRES_AFTER_RUN, EXPIRES_BY_AGE
from .text import name

_STEP = 500

_EXPIRED_RUNS = f"""
SELECT number, id, state FROM ambient_runs $indexed_by_ambient_runs_expiry
WHERE queue = ? AND finished_at < ? AND state <> 'dead' ORDER BY finished_at LIMIT {_STEP}
"""
_EXPIRED_SESSIONS = f"""
SELECT ref, address FROM ambient_sessions $indexed_by_ambient_sessions_age
WHERE per_trigger = {EXPIRES_BY_AGE} AND updated_at < ? ORDER BY updated_at LIMIT {_STEP}
$for_update $skip_locked
"""
_EXPIRED_ENTRIES = f"""
SELECT queue, scope, total FROM ambient_windows $indexed_by_ambient_windows_expiry
WHERE expires_at < ? ORDER BY expires_at LIMIT {_STEP} $for_update $skip_locked
"""


async def prune_forever(client: QueueClient, retention: float) -> None:
    while True:
        while await client.ask(Operation(_prune_runs, (retention,)), math.inf):
            pass
        for prune in (partial(prune_sessions, retention=retention), _prune_windows):
            while await client.database.run(prune, patience=math.inf):
                pass
        await trio.sleep(min(60.0, retention / 2))


def prune_sessions(tx: Transaction, retention: float) -> bool:
    """Only per-trigger ones, and not while their run is kept."""
    if expired := tx.all(_EXPIRED_SESSIONS, tx.now - retention):
        tx.run("DELETE FROM ambient_sessions WHERE ref $in_list", [ref for ref, _ in expired])
        owners = [(name(address),) for _, address in expired]
        tx.run_each("DELETE FROM ambient_state WHERE owner = ?", owners)
    return len(expired) == _STEP


def _prune_runs(change: QueueChange, retention: float) -> bool:
    """Dead letters never expire: a person decides."""
    tx = change.tx
    if not (expired := tx.all(_EXPIRED_RUNS, change.queue.stored, change.now - retention)):
        return False
    numbers = [number for number, _, _ in expired]
    change.table.forget_runs(numbers)
    for table in ("run_triggers", "failures", "approvals"):
        tx.run(f"DELETE FROM ambient_{table} WHERE run $in_list", numbers)
    tx.run("DELETE FROM ambient_runs WHERE number $in_list", numbers)
    for _, _, state in expired:
        change.table.totals.counts[state] -= 1
    theirs = f"SELECT ref FROM ambient_sessions WHERE id = ? AND per_trigger = {EXPIRES_AFTER_RUN}"
    if found := tx.select_each(theirs, [(PER_TRIGGER_PREFIX + id,) for _, id, _ in expired]):
        release = f"UPDATE ambient_sessions SET per_trigger = {EXPIRES_BY_AGE} WHERE ref $in_list"
        tx.run(release, [ref for (ref,) in found])
    return len(expired) == _STEP


def _prune_windows(tx: Transaction) -> bool:
    expired = tx.all(_EXPIRED_ENTRIES, tx.now)
    tx.run_each("DELETE FROM ambient_windows WHERE queue = ? AND scope = ? AND total = ?", expired)
    return len(expired) == _STEP
