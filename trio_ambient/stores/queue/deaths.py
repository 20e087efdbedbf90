"""Decides whether a run is to blame for its worker's death, and when it is tried again."""

import random
from collections import Counter

from ...queue.states import SUSPECT_AFTER, RunState
from .changes import QueueChange

RUNNING_ROWS = (
    "FROM ambient_runs $indexed_by_ambient_runs_state WHERE queue = ? AND state = 'running'"
)
_DEATHS_KEPT_SECONDS = 7 * 86_400


def is_to_blame(change: QueueChange, run: RunState) -> bool:
    """Only if no other run was on its worker, and no busy worker died at about the same time."""
    queues = [name for (name,) in change.tx.all("SELECT name FROM ambient_queues")]
    return _was_alone(change, run, queues) and not _busy_worker_died(change, run, queues)


def delay_after_crash(change: QueueChange, run: RunState, lease_seconds: float) -> float:
    if run.attempts_lost_to_crashes + 1 < SUSPECT_AFTER:
        # Random, so that a run that kills its worker is not beside the same runs next time.
        return random.uniform(0, lease_seconds / 10)
    # Suspects come due together, once all their leases have run out and been noticed. One that
    # came first would have the process to itself, while the rest waited.
    latest = f"SELECT max(lease_until) {RUNNING_ROWS} AND worker = ?"
    lapses_at = change.tx.value(latest, change.queue.stored, run.worker) or change.now
    return max(float(lapses_at) + lease_seconds / 4 - change.now, 0.0)


def _was_alone(change: QueueChange, run: RunState, queues: list[str]) -> bool:
    """Whether its worker held nothing else, in any queue.

    A dead worker's runs are taken back one by one, so the last would seem to have been alone.
    The first therefore records the worker in ``ambient_deaths``.
    """
    tx = change.tx
    if run.worker is None:
        return False  # claimed by the first release, which kept no such record
    found_at = tx.value("SELECT found_at FROM ambient_deaths WHERE worker = ?", run.worker)
    if found_at is not None and found_at >= (run.started_at or 0):
        return False
    held_by_it = f"SELECT number {RUNNING_ROWS} AND worker = ?"
    if len(tx.select_each(held_by_it, [(queue, run.worker) for queue in queues])) < 2:
        return True
    tx.run("DELETE FROM ambient_deaths WHERE found_at < ?", change.now - _DEATHS_KEPT_SECONDS)
    tx.run(
        "INSERT INTO ambient_deaths (worker, found_at) VALUES (?, ?)"
        " ON CONFLICT (worker) DO UPDATE SET found_at = excluded.found_at",
        *(run.worker, change.now),
    )
    return False


def _busy_worker_died(change: QueueChange, run: RunState, queues: list[str]) -> bool:
    """Whether a worker with several runs died during this run's attempt."""
    tx, since = change.tx, run.started_at
    if tx.value("SELECT count(*) FROM ambient_deaths WHERE found_at > ?", since):
        return True
    # A dead worker is not in that table until one of its runs has been taken back.
    lapsed = f"SELECT worker {RUNNING_ROWS} AND lease_until > ? AND lease_until < ?"
    workers = Counter(row for queue in queues for row in tx.all(lapsed, queue, since, change.now))
    return any(runs > 1 for runs in workers.values())
