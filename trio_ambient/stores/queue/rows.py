"""Runs and their triggers as rows: writing them, reading them, and knowing a repeated id."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
import trio

from ...errors import AmbientError, describe_error
from ...events import TriggerEvent
from ...queue.messages import Cancel, Ended, Message, Probe, Start, Undo
from ...queue.payloads import Unreadable
from ...queue.states import Parent, RunState
from ...queue.table import Totals
from ...queue.transitions import key_queues_of
from ..drivers.driver import Answer, Row, Statements, Transaction, overwrite
from ..text import name, number, to_json


@attrs.frozen
class QueueName:
    text: str
    stored: str = attrs.field(init=False)
    lock: int = attrs.field(init=False)  # whoever changes any of its rows holds this
    topic: str = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "stored", name(self.text))
        object.__setattr__(self, "lock", number("queue", self.stored))
        object.__setattr__(self, "topic", str(self.lock))


# The columns that are fields of `RunState` under the same name.
_FIELDS = (
    *("number", "id", "state", "position", "rank", "ticket", "not_before", "attempts", "bytes"),
    *("rerun_failed", "worker", "lease", "lease_until", "accepted_at", "started_at", "finished_at"),
)
_IN_OTHER_PLACES = {"result", "triggers", "failures", "joined", "signal"}
_DETAILS = {
    field.name: field.default
    for field in attrs.fields(RunState)
    if field.name not in _FIELDS and field.name not in _IN_OTHER_PLACES
}
_DEFAULT_DETAILS = tuple(_DETAILS.values())
_fields_of = attrgetter(*_FIELDS)
_details_of = attrgetter(*_DETAILS)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

snapshot_of = attrgetter(*_FIELDS, *_DETAILS)
COLUMNS = ", ".join([*_FIELDS, "details"])
POSITION, RANK, TICKET, NOT_BEFORE = map(
    _FIELDS.index, ("position", "rank", "ticket", "not_before")
)

_BYTES_AT_ONCE = 32 * 2**20

NEVER = 1e300
"""Stands for an infinite ``not_before``, which PostgreSQL does not take in JSON."""

_DERIVED = ["details", "key_name", "session_name", "tenant_name", "parent_id", "signals_since"]
_CHANGING = [
    *(column for column in _FIELDS if column not in ("number", "id", "accepted_at")),
    *_DERIVED,
]
_SAVED_COLUMNS = (*_FIELDS, *_DERIVED, "queue", "result")
# A result is not loaded with its run, so saving a run without one must keep the stored one.
_OVERWRITE_RUN = (
    overwrite("number", _CHANGING) + ", result = coalesce(excluded.result, ambient_runs.result)"
)


def save_runs(tx: Transaction, queue: str, runs: Iterable[RunState]) -> None:
    """New and changed ones alike."""
    rows = [_row_of(run, queue) for run in runs]
    tx.insert("ambient_runs", _SAVED_COLUMNS, rows, on_conflict=_OVERWRITE_RUN)


def _row_of(run: RunState, queue: str) -> Row:
    if (values := _details_of(run)) == _DEFAULT_DETAILS:
        return (*_fields_of(run), None, None, None, "", None, None, queue, run.result)
    details = {
        field: value
        for field, value, default in zip(_DETAILS, values, _DEFAULT_DETAILS, strict=True)
        if value != default
    }
    labels = {"key": run.key, "session": run.session}
    parent_id = signals_since = None
    if run.parent is not None:
        parent_id = run.parent.run_id
        if run.finished_at is None:
            signals_since = run.signals_since
            labels |= dict(key_queues_of(run))  # it may stand in a line that is lent to it
    key, session = (None if text is None else name(text) for text in labels.values())
    fields = _fields_of(run)
    if run.not_before == math.inf:
        fields = (*fields[:NOT_BEFORE], NEVER, *fields[NOT_BEFORE + 1 :])
    names = (key, session, tenant_name(run.tenant), parent_id, signals_since, queue)
    return (*fields, _encode(details), *names, run.result)


def run_of(row: Row) -> RunState:
    """From a row that starts with ``COLUMNS``."""
    run = RunState(row[1])
    (
        run.number, _, run.state, run.position, run.rank, run.ticket, run.not_before,
        run.attempts, run.bytes, run.rerun_failed, run.worker, run.lease, run.lease_until,
        run.accepted_at, run.started_at, run.finished_at, details,
    ) = row[:17]  # fmt: skip
    if details is not None:
        for field, value in json.loads(details).items():
            setattr(run, field, value)
        run.parent = run.parent and Parent(*run.parent)
        if run.not_before == NEVER:
            run.not_before = math.inf
    return run


def tenant_name(tenant: str | None) -> str:
    """Never NULL, so that one index serves runs with and without a tenant."""
    return "" if tenant is None else f":{name(tenant)}"


def body_of(trigger: TriggerEvent) -> str:
    body = {
        "source": trigger.source,
        "id": trigger.id,
        "payload": trigger.payload,
        "principal": trigger.principal,
        "headers": dict(trigger.headers),
        "receivedAt": trigger.received_at.isoformat(),
    }
    if type(trigger) is Unreadable:
        body["unreadable"] = True
    return to_json(body, lambda: f"the payload of trigger {trigger.id!r} from {trigger.source!r}")


def trigger_of(body: str) -> TriggerEvent:
    found = json.loads(body)
    return (Unreadable if "unreadable" in found else TriggerEvent)(
        found["source"],
        found["payload"],
        found["principal"],
        id=found["id"],
        headers=found["headers"],
        received_at=datetime.fromisoformat(found["receivedAt"]),
    )


def ask_for_bodies(
    ask: Callable[..., Answer], runs: Iterable[RunState]
) -> Callable[[], dict[int, list[str]]]:
    """Still as text: parsing may be slow, and others wait for the transaction."""
    numbers = [run.number for run in runs]
    select = "SELECT run, position, body FROM ambient_run_triggers WHERE run $in_list"
    answer = ask(select, numbers) if numbers else list

    def by_run() -> dict[int, list[str]]:
        bodies: dict[int, list[str]] = {number: [] for number in numbers}
        for run, _, body in sorted(answer()):
            bodies[run].append(body)
        return bodies

    return by_run


def load_bodies(tx: Transaction, runs: Iterable[RunState]) -> dict[int, list[str]]:
    return ask_for_bodies(tx.ask, runs)()


def load_with_bodies(
    tx: Transaction, numbers: list[int]
) -> tuple[list[RunState], dict[int, list[str]]]:
    """The first of these runs, up to a bound on their size."""
    found = tx.all(f"SELECT {COLUMNS} FROM ambient_runs WHERE number $in_list", numbers)
    runs, size = [], 0
    for run in map(run_of, sorted(found)):
        if size < _BYTES_AT_ONCE:
            runs.append(run)
            size += run.bytes
    return runs, load_bodies(tx, runs)


class Forget(NamedTuple):
    """A message to the queue of a deleted run's children, which are kept no longer than it."""

    run_id: str


MESSAGE_KINDS: dict[str, Any] = {k.__name__: k for k in (Cancel, Undo, Ended, Probe, Forget)}


def save_messages(tx: Transaction, messages: Iterable[tuple[str, Message | Forget]]) -> None:
    """Each comes with the name of the queue that it is for."""
    rows = []
    for queue, message in messages:
        fields: Sequence[object] = message
        if isinstance(message, Start):
            run = message.run
            fields = (run.id, run.bytes, run.tenant, run.signals_since, run.parent, message.body)
        body = _encode([type(message).__name__, *fields])
        rows.append((name(queue), len(body), body))
    tx.insert("ambient_messages", ("queue", "bytes", "body"), rows)


def totals_of(text: str | None) -> Totals:
    found = json.loads(text or "{}")
    counts = found.pop("counts", {})
    totals = Totals(**found)
    totals.counts.update(counts)
    return totals


def text_of(totals: Totals) -> str:
    found = attrs.asdict(totals, recurse=False)
    found["counts"] = {state: n for state, n in totals.counts.items() if n and state != "new"}
    return _encode(found)


def numbers_in_state(tx: Transaction, places: Sequence[tuple[str, str]], limit: int) -> list[int]:
    """The oldest ``limit`` runs that are in any of these queues and states."""
    select = (
        "SELECT number FROM ambient_runs $indexed_by_ambient_runs_state"
        " WHERE queue = ? AND state = ? ORDER BY number + 0 LIMIT ?"
    )
    found = tx.select_each(select, [(*place, limit) for place in places])
    return sorted(number for (number,) in found)[:limit]


_BYTES_PER_CHECKPOINT = 256 * 1024
UNREADABLE = "unreadable"


async def decode_triggers(runs: Sequence[RunState], bodies: Mapping[int, Sequence[str]]) -> None:
    """Fill in each run's ``triggers``, letting other tasks run between large ones.

    This happens on Trio's thread, because all other requests wait for a transaction.
    """
    size = 0
    for run in runs:
        triggers = []
        for body in bodies[run.number]:
            if size > _BYTES_PER_CHECKPOINT:
                size = 0
                await trio.lowlevel.checkpoint()
            size += len(body) + 1000
            triggers.append(decode_trigger(body))
        run.triggers = tuple(triggers)


def error_in(run: RunState) -> AmbientError | None:
    for trigger in run.triggers:
        if type(trigger) is Unreadable:
            return trigger.error()
    return None


def decode_trigger(body: str) -> TriggerEvent:
    try:
        return trigger_of(body)
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        return Unreadable(UNREADABLE, describe_error(error))


Identity = tuple[str, str]  # the stored names of a trigger's id and its source

_OF_ITS_RUN = "FROM ambient_runs WHERE number = run"
_ORIGINALS = f"""
SELECT id, source, (SELECT id {_OF_ITS_RUN}),
    (SELECT CASE WHEN state <> 'incoming' THEN tenant_name END {_OF_ITS_RUN})
FROM ambient_run_triggers $indexed_by_ambient_run_triggers_id
WHERE id = ? AND source = ? AND queue = ? AND remembered
"""
_EQUAL_RUN = f"""
SELECT (SELECT id {_OF_ITS_RUN}) FROM ambient_run_triggers
WHERE id = ? AND source = ? AND queue = ? AND remembered
    AND substr(body, 1, CAST(? AS INTEGER)) = ? LIMIT 1
"""
_TRIGGER_COLUMNS = ("run", "position", "queue", "source", "id", "remembered", "body")
_MOVE = "UPDATE ambient_run_triggers SET run = ?, position = ?, former_run = ? WHERE run = ?"
_SET_REMEMBERED = "UPDATE ambient_run_triggers SET remembered = ? WHERE run = ?"


class TriggerRows:
    """One transaction's view of a queue's triggers: which ids are known, and which runs have each.

    With ``per_tenant``, an id is each tenant's own. That gives ``None`` if nobody knows yet.
    """

    def __init__(self, tx: Transaction, queue: str, per_tenant: Callable[[], bool | None]) -> None:
        self._tx = tx
        self._queue = queue
        self._per_tenant = per_tenant
        self.unclassified: set[RunState] = set()  # the new runs whose tenants nobody knows yet
        self._offered: dict[RunState, tuple[Identity, str]] = {}  # new runs, with their bodies
        # The ids of the runs, each with its tenant's stored name, or `None` until it is classified.
        self._originals: dict[Identity, dict[str, str | None]] = {}
        self._added: list[tuple[RunState, int, Identity, str]] = []
        self._moved: list[tuple[RunState, int, RunState]] = []

    def offer(self, runs: Iterable[tuple[RunState, str]]) -> Callable[[], None]:
        """Name the new runs that may be taken in. Call the result before asking about them."""
        for run, body in runs:
            self._offered[run] = (_identity_of(run), body)
        return self._look_up({identity for identity, _ in self._offered.values()})

    def original_of(self, run: RunState) -> str | None:
        runs = self._originals[self._offered[run][0]]
        if not runs or (per_tenant := self._per_tenant()) is False:
            return next(iter(runs), None)
        if per_tenant is None:
            return self._equal_to(run)
        return _first_of_tenant(runs, run) if run not in self.unclassified else None

    def originals_of_classified(self, runs: Sequence[RunState]) -> list[str | None]:
        """For incoming runs, once their tenants are known. They may repeat each other too."""
        self._look_up(set(map(_identity_of, runs)))()
        originals = []
        for run in runs:
            known = self._originals[_identity_of(run)]
            known.pop(run.id, None)
            originals.append(original := _first_of_tenant(known, run))
            if original is None:
                known[run.id] = tenant_name(run.tenant)
        return originals

    def add(self, run: RunState, position: int, new: RunState) -> None:
        """Give ``run`` the trigger of ``new``, which is itself or has joined it."""
        if new in self._offered:
            identity, body = self._offered[new]
            self._originals[identity][run.id] = (
                None if new in self.unclassified else tenant_name(run.tenant)
            )
            self._added.append((run, position, identity, body))
        else:
            self._moved.append((run, position, new))

    def forget(self, run: RunState) -> None:
        self._tx.run(_SET_REMEMBERED, False, run.number)
        for runs in self._originals.values():
            runs.pop(run.id, None)

    def recall(self, run: RunState) -> bool:
        select = "SELECT id, source FROM ambient_run_triggers WHERE run = ?"
        self._look_up(identities := set(self._tx.all(select, run.number)))()
        others = [self._originals[identity] for identity in identities]
        for runs in others:
            runs.pop(run.id, None)
        if all(runs and (not self._per_tenant() or _first_of_tenant(runs, run)) for runs in others):
            return False
        self._tx.run(_SET_REMEMBERED, True, run.number)
        for identity in identities:
            self._originals[identity][run.id] = tenant_name(run.tenant)
        return True

    def ask_for_bodies(self, runs: Sequence[RunState]) -> Callable[[], dict[int, list[str]]]:
        """To be read after the commit. Those that came in this transaction are at hand."""
        offered = self._offered
        at_hand = {
            run.number: [offered[run][1]] for run in runs if run in offered and run.size == 1
        }
        rest = [run for run in runs if run.number not in at_hand]
        read = ask_for_bodies(self._tx.ask_after_commit, rest)
        return lambda: read() | at_hand

    def save(self) -> None:
        """Once the new runs have their numbers."""
        added = [
            (run.number, position, self._queue, source, id, True, body)
            for run, position, (id, source), body in self._added
        ]
        self._tx.insert("ambient_run_triggers", _TRIGGER_COLUMNS, added)
        if self._moved:
            moves = [
                (run.number, position, old.id, old.number) for run, position, old in self._moved
            ]
            self._tx.run_each(_MOVE, moves)
            emptied = [old.number for _, _, old in self._moved]
            self._tx.run("DELETE FROM ambient_runs WHERE number $in_list", emptied)

    def _equal_to(self, run: RunState) -> str | None:
        """An earlier run with the same id and payload, which therefore has the same tenant."""
        identity, body = self._offered[run]
        start = id_and_payload_in(body)
        added = (each.id for each, _, _, its_body in self._added if its_body.startswith(start))
        return equal_run(self._tx, self._queue, identity, start) or next(added, None)

    def _look_up(self, identities: set[Identity]) -> Callable[[], None]:
        wanted = identities - self._originals.keys()
        self._originals.update((identity, {}) for identity in wanted)
        answer = self._tx.ask_each(_ORIGINALS, [(*identity, self._queue) for identity in wanted])

        def read() -> None:
            for id, source, run_id, tenant in answer():
                self._originals[id, source][run_id] = tenant

        return read


def id_and_payload_in(body: str) -> str:
    """The start of a submitted trigger's JSON, which is the same whenever it is submitted."""
    return "".join(body.rpartition('"principal"')[:2])


def equal_run(tx: Statements, queue: str, identity: Identity, start: str) -> str | None:
    rows = tx.all(_EQUAL_RUN, *identity, queue, len(start), start)
    return str(rows[0][0]) if rows else None


def _identity_of(run: RunState) -> Identity:
    return name(str(run.triggers[0].id)), name(run.triggers[0].source)


def _first_of_tenant(runs: Mapping[str, str | None], like: RunState) -> str | None:
    wanted = tenant_name(like.tenant)
    return next((run_id for run_id, tenant in runs.items() if tenant == wanted), None)
