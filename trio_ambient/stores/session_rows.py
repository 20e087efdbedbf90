"""Sessions as rows. An append writes one event and the keys it changes, at any length."""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from ..errors import AmbientError
from ..events import Event, wire
from ..sessions.scopes import Owner, owner_of
from ..sessions.session import PER_TRIGGER_PREFIX, Session, session_exists, session_not_found
from .drivers.driver import Transaction
from .queue.rows import Claim
from .text import name, to_json

_THE_SESSION = "app_name = ? AND user_id = ? AND id = ?"
_PAGE = 1000


@attrs.frozen
class History:
    """The start of a session's events. ``ref`` tells it from a later session of the same id."""

    ref: int | None = None
    events: Sequence[Event] = ()


def _owner(owner: Owner) -> str:
    return name(json.dumps(owner))


@attrs.frozen
class Reading:
    """A session with no events in it yet, and the first page of those that were not known."""

    session: Session
    ref: int
    length: int
    page: list[str]


def create(tx: Transaction, address: Owner, claim: Claim | None) -> Session:
    per_trigger = address[2].startswith(PER_TRIGGER_PREFIX)
    holder = (claim.seq, claim.lease) if claim else (None, None)
    if not tx.all(
        "INSERT INTO ambient_sessions"
        " (app_name, user_id, id, address, updated_at, per_trigger, trigger_seq, trigger_lease)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING ref",
        *(*map(name, address), json.dumps(address), tx.now, int(per_trigger), *holder),
    ):
        raise session_exists(*address)
    return _session(tx, address)


def read(tx: Transaction, address: Owner, known: History, taker: Claim | None) -> Reading | None:
    """With a ``taker``, also makes it the holder, or raises ``session.held``."""
    # Locked, so that the length and the state are of one moment.
    columns = "ref, length, trigger_seq, trigger_lease"
    select = f"SELECT {columns} FROM ambient_sessions WHERE {_THE_SESSION} FOR UPDATE"
    if (row := tx.one(select, *map(name, address))) is None:
        return None
    ref, length, *holder = row
    if taker is not None and holder != [taker.seq, taker.lease]:
        if tx.one("SELECT 1 FROM ambient_triggers WHERE seq = ? AND lease = ?", *holder):
            raise AmbientError("session.held", "a run from another queue is taking its turn")
        take = "UPDATE ambient_sessions SET trigger_seq = ?, trigger_lease = ? WHERE ref = ?"
        tx.all(take, taker.seq, taker.lease, ref)
    after = len(known.events) if ref == known.ref else 0
    return Reading(_session(tx, address), ref, length, page(tx, ref, after, length))


def page(tx: Transaction, ref: int, after: int, length: int) -> list[str]:
    rows = tx.all(
        "SELECT body FROM ambient_events WHERE ref = ? AND position > ? AND position <= ?"
        " ORDER BY position",
        *(ref, after, min(length, after + _PAGE)),
    )
    return [body for (body,) in rows]


def addresses(tx: Transaction, column_values: dict[str, str]) -> list[Owner]:
    condition = " AND ".join(f"{column} = ?" for column in column_values)
    select = f"SELECT address FROM ambient_sessions WHERE {condition} ORDER BY ref"
    return [tuple(json.loads(row[0])) for row in tx.all(select, *map(name, column_values.values()))]


def events_of(tx: Transaction, invocation_id: str) -> list[str]:
    select = "SELECT ref, position, body FROM ambient_events WHERE invocation = ?"
    return [body for *_, body in sorted(tx.all(select, name(invocation_id)))]


def delete(tx: Transaction, address: Owner) -> None:
    tx.all(f"DELETE FROM ambient_sessions WHERE {_THE_SESSION}", *map(name, address))
    tx.all("DELETE FROM ambient_state WHERE owner = ?", _owner(address))


class Append:
    """Encoded when made, so that what JSON cannot hold fails in the caller's task."""

    def __init__(self, session: Session, event: Event) -> None:
        self._address = (session.app_name, session.user_id, session.id)
        self._invocation = name(event.invocation_id or "")
        self._body = wire.dumps(event).decode()
        self._tried_at: tuple[int, int] | None = None
        values, removed = event.actions.state_changes()
        owners = {key: owner_of(key, session) for key in [*values, *removed]}
        self.is_shared = any(owner != self._address for owner in owners.values())
        self._removed = [(_owner(owners[key]), name(key)) for key in removed]
        self._values = [
            (_owner(owners[key]), name(key), to_json([key, value], f"state key {key!r}"))
            for key, value in values.items()
        ]

    def write(self, tx: Transaction) -> None:
        # A connection that is lost during COMMIT leaves it unknown whether the last try counted.
        written = "SELECT body FROM ambient_events WHERE ref = ? AND position = ?"
        if self._tried_at and tx.value(written, *self._tried_at) == self._body:
            return
        row = tx.one(
            "UPDATE ambient_sessions SET length = length + 1, updated_at = ?"
            f" WHERE {_THE_SESSION} RETURNING ref, length",
            *(tx.now, *map(name, self._address)),
        )
        if row is None:
            raise session_not_found(*self._address)
        self._tried_at = row
        tx.all(
            "INSERT INTO ambient_events (ref, position, invocation, body) VALUES (?, ?, ?, ?)",
            *(*row, self._invocation, self._body),
        )
        for value in self._values:
            tx.all(
                "INSERT INTO ambient_state (owner, name, entry) VALUES (?, ?, ?)"
                " ON CONFLICT (owner, name) DO UPDATE SET entry = excluded.entry",
                *value,
            )
        for removal in self._removed:
            tx.all("DELETE FROM ambient_state WHERE owner = ? AND name = ?", *removal)


def _session(tx: Transaction, address: Owner) -> Session:
    owners = map(_owner, (address[:1], address[:2], address))
    entries = tx.all("SELECT entry FROM ambient_state WHERE owner IN (?, ?, ?)", *owners)
    state: dict[str, Any] = dict(json.loads(entry) for (entry,) in entries)
    app_name, user_id, session_id = address
    return Session(app_name, user_id, session_id, state)
