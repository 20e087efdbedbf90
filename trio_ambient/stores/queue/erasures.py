"""What an erasure matches, and how it reaches runs that no worker has classified yet.

Only a worker can tell whose such a run is. So the erasure leaves digests of its arguments in the
queue, and the worker deletes the runs that match them instead of admitting them.
"""

import hashlib
import json
from collections.abc import Sequence

import attrs

from ...events import TriggerEvent
from ...queue.records import session_id_of
from ...queue.signals import SignalState
from ...queue.states import INCOMING, ON_REQUEST, SKIPPED, RunState
from ...sessions.users import tenant_and_user
from ..drivers.driver import Transaction
from ..text import name
from . import operations
from .changes import QueueChange
from .deleting import delete_runs
from .rows import QueueName, body_of, trigger_of

Labels = Sequence[str | None]

_NEWEST_INCOMING = """
SELECT number FROM ambient_runs $indexed_by_ambient_runs_state
WHERE queue = ? AND state = 'incoming' ORDER BY number + 0 DESC LIMIT 1
"""


def _as_text(label: object) -> str | None:
    return None if label is None else str(label)


@attrs.frozen
class Match:
    """``None`` matches anything. A queue keeps labels as text, whatever the functions gave."""

    queue: str | None
    tenant: str | None = attrs.field(converter=_as_text)
    user_id: str | None = attrs.field(converter=_as_text)
    session_id: str | None = attrs.field(converter=_as_text)
    key: str | None = attrs.field(converter=_as_text)

    @property
    def labels(self) -> Labels:
        return self.tenant, self.user_id, self.session_id, self.key

    @property
    def is_whole_tenant(self) -> bool:
        return self.user_id is None and self.session_id is None and self.key is None

    def has_run(self, run: RunState) -> bool:
        return _agree(self.labels, _labels_of(run))

    def has_signal(self, signal: SignalState) -> bool:
        return _agree(self.labels, (signal.tenant, *signal.labels))

    def has_user(self, session_user: str) -> bool:
        return _agree((self.tenant, self.user_id), tenant_and_user(session_user))


def leave_for_workers(tx: Transaction, queue: QueueName, match: Match) -> None:
    if (newest := tx.value(_NEWEST_INCOMING, queue.stored)) is not None:
        row = (queue.stored, newest, json.dumps(_digests(match.labels)))
        columns = ("queue", "up_to", "digests")
        tx.insert("ambient_erasures", columns, [row], on_conflict="DO NOTHING")


def classify_unless_erased(
    change: QueueChange, numbers: list[int], labelled: list[RunState | None]
) -> None:
    """``operations.classify``, for the oldest incoming runs."""
    tx, queue = change.tx, change.queue.stored
    read_erasures = tx.ask("SELECT up_to, digests FROM ambient_erasures WHERE queue = ?", queue)
    incoming = {run.number: run for run in change.table.load(numbers) if run.state == INCOMING}
    for up_to, digests in read_erasures():
        for number, like in zip(numbers, labelled, strict=True):
            if number > up_to or like is None or (run := incoming.get(number)) is None:
                continue
            if _agree(json.loads(digests), _digests(_labels_of(like))):
                change.scheduler.cancel(run, ON_REQUEST, change.now)
                delete_runs(change, [(number, run.id, run.state)])
                del incoming[number]
        if up_to <= max(numbers, default=0):
            tx.run("DELETE FROM ambient_erasures WHERE queue = ? AND up_to = ?", queue, up_to)
    operations.classify(change, numbers, labelled)
    # Those that were filtered out or became signals: no erasure could find them.
    unlabelled = [n for n, like in zip(numbers, labelled, strict=True) if not like or like.signal]
    runs = (incoming[number] for number in unlabelled if number in incoming)
    _drop_payloads(tx, [run.number for run in runs if run.state == SKIPPED and not run.parent])


def _drop_payloads(tx: Transaction, numbers: list[int]) -> None:
    select = "SELECT run, body FROM ambient_run_triggers WHERE run $in_list"
    for number, body in tx.all(select, numbers) if numbers else ():
        old = trigger_of(body)
        bare = TriggerEvent(old.source, None, id=old.id, received_at=old.received_at)
        tx.run("UPDATE ambient_run_triggers SET body = ? WHERE run = ?", body_of(bare), number)


def _labels_of(run: RunState) -> Labels:
    if run.signal is not None:
        return run.signal.tenant, *run.signal.labels
    return run.tenant, run.user, session_id_of(run), run.key


def _agree(wanted: Labels, found: Labels) -> bool:
    return all(each in (None, its) for each, its in zip(wanted, found, strict=True))


def _digests(labels: Labels) -> Labels:
    return [each and hashlib.sha256(name(each).encode()).hexdigest() for each in labels]
