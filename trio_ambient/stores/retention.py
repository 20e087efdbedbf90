"""Deleting what has expired, a little at a time. Each step says whether more may be left."""

from .drivers.driver import Transaction, marks
from .text import name

_STEP = 500


def prune_triggers(tx: Transaction, queue: str, retention: float) -> bool:
    """Dead letters never expire: a person decides."""
    expired = tx.all(
        "SELECT seq FROM ambient_triggers WHERE queue = ? AND due < ?"
        " AND state IN ('completed', 'skipped', 'cancelled') LIMIT ? FOR UPDATE SKIP LOCKED",
        *(queue, tx.now - retention, _STEP),
    )
    _delete(tx, "ambient_triggers", "seq", [seq for (seq,) in expired])
    return len(expired) == _STEP


def prune_sessions(tx: Transaction, retention: float) -> bool:
    """Only per-trigger ones, and not while their trigger is open or a dead letter."""
    expired = tx.all(
        "SELECT ref, address FROM ambient_sessions WHERE per_trigger = 1 AND updated_at < ?"
        " AND NOT EXISTS (SELECT 1 FROM ambient_triggers"
        "   WHERE seq = trigger_seq AND (is_open = 1 OR state = 'dead'))"
        " LIMIT ? FOR UPDATE SKIP LOCKED",
        *(tx.now - retention, _STEP),
    )
    _delete(tx, "ambient_sessions", "ref", [ref for ref, _ in expired])
    _delete(tx, "ambient_state", "owner", [name(address) for _, address in expired])
    return len(expired) == _STEP


def _delete(tx: Transaction, table: str, column: str, values: list[object]) -> None:
    if values:
        tx.all(f"DELETE FROM {table} WHERE {column} IN ({marks(values)})", *values)
