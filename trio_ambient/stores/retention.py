"""Deleting what has expired, a little at a time. Each step says whether more may be left."""

import json
import math
from functools import partial

import trio

from .drivers.driver import Transaction
from .queue.changes import Operation, QueueChange
from .queue.client import QueueClient
from .queue.clock import LeapWatch
from .queue.deleting import delete_runs
from .queue.inbox import has_too_many_signals
from .queue.records import locate
from .queue.rows import QueueName
from .queue.settings import RECORDED_EVERY_SECONDS, QueueSettings, record
from .session_rows import EXPIRES_BY_AGE
from .text import readable, state_owner

_STEP = 500

_EXPIRED_RUNS = f"""
SELECT number, id, state FROM ambient_runs $indexed_by_ambient_runs_expiry
WHERE queue = ? AND finished_at < ? AND state <> 'dead' AND parent_id IS NULL
ORDER BY finished_at LIMIT {_STEP}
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
_OLD_ALIASES = f"""
SELECT alias, run_id FROM ambient_run_aliases $indexed_by_ambient_run_aliases_age
WHERE checked_at < ? ORDER BY checked_at LIMIT {_STEP} $for_update $skip_locked
"""


async def prune_forever(client: QueueClient, settings: QueueSettings) -> None:
    """A worker prunes its own queue, those that nobody runs, and what belongs to no queue."""
    database, retention = client.database, settings.retention
    leaps = LeapWatch(client.queue, retention)
    while True:
        look = partial(leaps.doubted_seconds, trio_time=trio.current_time())
        doubted = await database.read(look, math.inf)
        note = partial(record, queue=client.queue, settings=settings)
        await database.run(note, lock=client.queue.lock, patience=math.inf)
        await _prune_queue(client, retention + doubted)
        find = partial(_abandoned_queues, retention=retention)
        for queue, its_retention in await database.run(find, patience=math.inf):
            await _prune_queue(QueueClient(database, queue, None), its_retention + doubted)
        for prune in (
            partial(prune_sessions, retention=retention + doubted),
            partial(_prune_windows, margin=doubted),
            partial(_prune_aliases, retention=retention),
        ):
            while await database.run(prune, patience=math.inf):
                pass
        await trio.sleep(min(RECORDED_EVERY_SECONDS, retention / 2))


async def _prune_queue(client: QueueClient, retention: float) -> None:
    while await client.ask(Operation(_prune_runs, (retention,)), math.inf):
        pass


def _abandoned_queues(tx: Transaction, retention: float) -> list[tuple[QueueName, float]]:
    """Those that have had no worker for a whole retention, each with its last worker's.

    A queue that has never had one gets ours, counted from now: its own may be about to start.
    """
    known = tx.all("SELECT name, retention, seen_at FROM ambient_queue_settings")
    unknown = {each for (each,) in tx.all("SELECT name FROM ambient_queues")}
    unknown -= {each for each, _, _ in known}
    rows = [(each, *QueueSettings(retention), tx.now) for each in sorted(unknown)]
    columns = ("name", *QueueSettings._fields, "seen_at")
    tx.insert("ambient_queue_settings", columns, rows, on_conflict="DO NOTHING")
    return [(QueueName(readable(each)), its) for each, its, seen in known if seen < tx.now - its]


def prune_sessions(tx: Transaction, retention: float) -> bool:
    """Only per-trigger ones, and not while their run is kept."""
    if expired := tx.all(_EXPIRED_SESSIONS, tx.now - retention):
        tx.run("DELETE FROM ambient_sessions WHERE ref $in_list", [ref for ref, _ in expired])
        owners = [(state_owner(json.loads(address)),) for _, address in expired]
        tx.run_each("DELETE FROM ambient_state WHERE owner = ?", owners)
    return len(expired) == _STEP


def _prune_runs(change: QueueChange, retention: float) -> bool:
    """A child goes with its parent. Dead letters never expire: a person decides."""
    before = change.now - retention
    delete_runs(change, expired := change.tx.all(_EXPIRED_RUNS, change.queue.stored, before))
    if has_too_many_signals(change.table.totals):  # clients are refused until some are dropped
        before = math.inf
    return _STEP in (len(expired), change.scheduler.drop_signals(before, _STEP))


def _prune_windows(tx: Transaction, margin: float) -> bool:
    """Each entry has its own expiry."""
    expired = tx.all(_EXPIRED_ENTRIES, tx.now - margin)
    tx.run_each("DELETE FROM ambient_windows WHERE queue = ? AND scope = ? AND total = ?", expired)
    return len(expired) == _STEP


def _prune_aliases(tx: Transaction, retention: float) -> bool:
    """An alias lasts as long as the run that it leads to."""
    old = tx.all(_OLD_ALIASES, tx.now - retention)
    for (alias, _), run in zip(old, locate(tx, [run_id for _, run_id in old]), strict=True):
        if run is None:
            tx.run("DELETE FROM ambient_run_aliases WHERE alias = ?", alias)
        else:
            tx.run("UPDATE ambient_run_aliases SET checked_at = ? WHERE alias = ?", tx.now, alias)
    return len(old) == _STEP
