"""Runs and triggers as rows."""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from operator import attrgetter

import attrs

from ...events import TriggerEvent
from ...queue.states import RunState
from ...queue.table import Totals
from ..drivers.driver import Row, Transaction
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


# The columns that are fields of `RunState` under the same name, with their types.
_FIELDS = {
    "number": "bigint",
    "id": "text",
    "state": "text",
    "position": "bigint",
    "rank": "float8",
    "ticket": "bigint",
    "not_before": "float8",
    "attempts": "integer",
    "bytes": "bigint",
    "rerun_failed": "boolean",
    "worker": "text",
    "lease": "bigint",
    "lease_until": "float8",
    "accepted_at": "float8",
    "started_at": "float8",
    "finished_at": "float8",
}
_IN_OTHER_PLACES = {"result", "triggers", "failures", "joined"}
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
    list(_FIELDS).index, ("position", "rank", "ticket", "not_before")
)

_TEXTS = ["details", "key_name", "session_name", "tenant_name"]
_CHANGING = [
    *(column for column in _FIELDS if column not in ("number", "id", "accepted_at")),
    *_TEXTS,
]
_SET_CHANGING = ", ".join(f"{column} = excluded.{column}" for column in _CHANGING)
SAVE_RUN = f"""
INSERT INTO ambient_runs AS run ({", ".join([*_FIELDS, *_TEXTS])}, queue, result)
VALUES ({", ".join(f"?::{kind}" for kind in _FIELDS.values())}, ?, ?, ?, ?, ?, ?)
ON CONFLICT (number) DO UPDATE SET {_SET_CHANGING}, result = coalesce(excluded.result, run.result)
"""
SAVE_TRIGGER = """
INSERT INTO ambient_run_triggers (run, position, queue, source, id, remembered, body)
VALUES (?::bigint, ?::integer, ?, ?, ?, true, ?)
"""


def row_of(run: RunState, queue: str) -> Row:
    """The parameters of ``SAVE_RUN``."""
    if (values := _details_of(run)) == _DEFAULT_DETAILS:
        return (*_fields_of(run), None, None, None, "", queue, run.result)
    details = {
        field: value
        for field, value, default in zip(_DETAILS, values, _DEFAULT_DETAILS, strict=True)
        if value != default
    }
    key = None if run.key is None else name(run.key)
    session = None if run.session is None else name(run.session)
    names = (key, session, tenant_name(run.tenant), queue)
    return (*_fields_of(run), _encode(details), *names, run.result)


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
    return to_json(body, lambda: f"the payload of trigger {trigger.id!r} from {trigger.source!r}")


def trigger_of(body: str) -> TriggerEvent:
    found = json.loads(body)
    return TriggerEvent(
        found["source"],
        found["payload"],
        found["principal"],
        id=found["id"],
        headers=found["headers"],
        received_at=datetime.fromisoformat(found["receivedAt"]),
    )


def ask_for_bodies(tx: Transaction, runs: Iterable[RunState]) -> Callable[[], dict[int, list[str]]]:
    """Still as text: parsing may be slow, and others wait for the transaction."""
    numbers = [run.number for run in runs]
    select = "SELECT run, position, body FROM ambient_run_triggers WHERE run = ANY(?)"
    answer = tx.ask(select, numbers) if numbers else list

    def by_run() -> dict[int, list[str]]:
        bodies: dict[int, list[str]] = {number: [] for number in numbers}
        for run, _, body in sorted(answer()):
            bodies[run].append(body)
        return bodies

    return by_run


def load_bodies(tx: Transaction, runs: Iterable[RunState]) -> dict[int, list[str]]:
    return ask_for_bodies(tx, runs)()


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
        "SELECT number FROM ambient_runs INDEXED BY ambient_runs_state"
        " WHERE queue = ? AND state = ? ORDER BY number + 0 LIMIT ?::bigint"
    )
    found = tx.select_each(select, [(*place, limit) for place in places])
    return sorted(number for (number,) in found)[:limit]
