"""Approvals as rows."""

import json
from collections.abc import Sequence

import attrs

from ...queue.approvals import ApprovalState
from ...queue.states import RunState
from ..drivers.driver import Transaction, overwrite
from ..text import name

Found = tuple[ApprovalState, str, int]
"""An approval, its queue's stored name, and its run's number."""

_COLUMNS = ("id", "run", "queue", "ticket", "open_until", "body")
_OVERWRITE = overwrite("id", ["open_until", "body"])
_OPEN = """
SELECT body, queue, run FROM ambient_approvals $indexed_by_ambient_approvals_open
WHERE queue = ? AND ticket > ? AND open_until > ? ORDER BY ticket LIMIT ?
"""


class ApprovalRows:
    """One transaction's view of its runs' approvals."""

    def __init__(self, tx: Transaction, queue: str) -> None:
        self._tx = tx
        self._queue = queue
        self._by_run: dict[RunState, list[ApprovalState]] = {}
        self._stored: set[str] = set()

    def of(self, run: RunState) -> list[ApprovalState]:
        if run not in self._by_run:
            select = "SELECT ticket, body FROM ambient_approvals WHERE run = ?"
            bodies = (
                [body for _, body in sorted(self._tx.all(select, run.number))] if run.asked else []
            )
            self._by_run[run] = list(map(_decode, bodies))
            self._stored.update(bodies)
        return self._by_run[run]

    def save(self) -> None:
        changed = [
            (each.id, run.number, self._queue, each.ticket, _open_until(each), body)
            for run, approvals in self._by_run.items()
            for each in approvals
            if (body := json.dumps(attrs.asdict(each))) not in self._stored
        ]
        self._tx.insert("ambient_approvals", _COLUMNS, changed, on_conflict=_OVERWRITE)


def find(tx: Transaction, approval_id: str) -> Found | None:
    row = tx.one("SELECT body, queue, run FROM ambient_approvals WHERE id = ?", name(approval_id))
    return None if row is None else (_decode(row[0]), row[1], row[2])


def of_run(tx: Transaction, number: int) -> list[Found]:
    select = "SELECT ticket, body, queue FROM ambient_approvals WHERE run = ?"
    return [(_decode(body), queue, number) for _, body, queue in sorted(tx.all(select, number))]


def oldest_open(tx: Transaction, queues: Sequence[str], limit: int) -> list[Found]:
    rows = tx.select_each(_OPEN, [(queue, 0, tx.now, limit) for queue in queues])
    found = [(_decode(body), queue, run) for body, queue, run in rows]
    return sorted(found, key=lambda each: (each[0].asked_at, each[0].ticket))[:limit]


def _decode(body: str) -> ApprovalState:
    return ApprovalState(**json.loads(body))


def _open_until(approval: ApprovalState) -> float | None:
    return approval.expires_at if approval.status == "open" else None
