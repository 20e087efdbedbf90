"""Sessions as rows. Each function is a procedure: it serves a whole group in a few statements.

An append writes one event and the keys that it changes, however long the session is.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from ..errors import AmbientError
from ..events import Event, wire
from ..queue.records import PER_TRIGGER_PREFIX
from ..sessions.session import Owner, Session, owner_of, session_exists, session_not_found
from .drivers.driver import Row, Transaction, overwrite
from .schema.tenants_sessions import claim_for_tenants
from .text import name, state_owner, to_json

# The values of the column `per_trigger`. A session with 0 stays until it is deleted.
EXPIRES_BY_AGE = 1
EXPIRES_AFTER_RUN = 2  # it belongs to a stored run, and starts to age when that is deleted

_PAGE = 1000
_THE_SESSION = "FROM ambient_sessions WHERE id = ? AND user_id = ? AND app_name = ?"
# Locked, so that the length and the state are of one moment.
_FIND = f"""
SELECT id, user_id, app_name, ref, length, trigger_seq, trigger_lease {_THE_SESSION} $for_update
"""
_LEASES = "SELECT number, lease FROM ambient_runs WHERE number $in_list"
_SESSION_COLUMNS = (
    *("id", "user_id", "app_name"),
    *("address", "updated_at", "per_trigger", "trigger_seq", "trigger_lease", "length"),
)
_EVENT_COLUMNS = ("ref", "position", "invocation", "body")
_EVENTS = """
SELECT ref, position, body FROM ambient_events
WHERE ref = ? AND position > ? AND position <= ?
"""
_OVERWRITE_STATE = overwrite("owner, name", ["entry"])


class Fence(NamedTuple):
    """A write in a run's name counts only while that run still has this lease."""

    number: int
    lease: int | None
    own_session: str | None = None  # the per-trigger session that was made for the run


class Target:
    """A session's address, and who is asking."""

    def __init__(self, address: Owner, fence: Fence | None) -> None:
        self.address = address
        self.fence = fence
        self.names = (name(address[2]), name(address[1]), name(address[0]))


class Read(Target):
    """``known`` is how many events the reader has of the session with ``known_ref``."""

    def __init__(
        self, address: Owner, taker: Fence | None, known_ref: int | None, known: int
    ) -> None:
        super().__init__(address, taker)
        self.known_ref, self.known = known_ref, known


class Append(Target):
    """Encoded when made, so that what JSON cannot hold fails in the caller's task."""

    def __init__(self, session: Session, event: Event, fence: Fence | None) -> None:
        super().__init__((session.app_name, session.user_id, session.id), fence)
        self.invocation = name(event.invocation_id or "")
        self.body = wire.dumps(event).decode()
        self.state: dict[tuple[str, str], str | None] = {}  # None removes the key
        self.is_shared = False
        if event.actions.state_delta:
            values, removed = event.actions.state_changes()
            for key in (*values, *removed):
                owner = owner_of(key, session)
                self.is_shared |= owner != self.address
                entry = state_entry(key, values[key]) if key in values else None
                self.state[state_owner(owner), name(key)] = entry


@attrs.frozen
class LoadedSession:
    """A session with no events in it yet, and the first page of those that were not known."""

    session: Session
    ref: int
    length: int
    page: list[str]


def create_all(tx: Transaction, targets: Sequence[Target]) -> list[LoadedSession | AmbientError]:
    """An ``Append`` among them is also its session's first event, which must change no state."""
    read_lost = _without_lease(tx, targets)
    claim_for_tenants(tx, (each.address for each in targets))
    states = _states(tx, {each.address[:2] for each in targets})
    lost, now = read_lost(), tx.now
    rows = {
        each.names: (json.dumps(each.address), now, _expiry(each), *_holder(each), _length(each))
        for each in reversed(targets)
        if each not in lost
    }
    # Sorted, or two replicas could each wait for a session that the other has just made.
    inserted = tx.insert(
        "ambient_sessions",
        _SESSION_COLUMNS,
        [(*names, *row) for names, row in sorted(rows.items())],
        on_conflict="DO NOTHING",
        returning="id, user_id, app_name, ref",
    )
    created = {row[:3]: row[3] for row in inserted()}
    results: list[LoadedSession | AmbientError] = []
    events = []
    for each in targets:
        if each in lost:
            results.append(_lease_lost())
        elif (ref := created.pop(each.names, None)) is None:
            results.append(session_exists(*each.address))
        else:
            results.append(LoadedSession(_session(each.address, states), ref, _length(each), []))
            if isinstance(each, Append):
                events.append((ref, 1, each.invocation, each.body))
    tx.insert("ambient_events", _EVENT_COLUMNS, events)
    return results


def read_all(tx: Transaction, reads: Sequence[Read]) -> list[LoadedSession | AmbientError | None]:
    """A read with a fence also makes its run the session's holder, or gives ``session.held``."""
    lost, rows = _find(tx, reads)
    refusals = {each: _lease_lost() for each in lost} | _become_holders(tx, reads, lost, rows)
    found = [each for each in reads if each.names in rows and each not in refusals]
    states = _states(tx, [each.address for each in found])
    spans = {each: _span(each, *rows[each.names][:2]) for each in found}
    events = tx.select_each(_EVENTS, [span for span in set(spans.values()) if span[1] < span[2]])
    bodies = {(ref, position): body for ref, position, body in events}
    sessions = {
        each: LoadedSession(
            _session(each.address, states),
            ref,
            rows[each.names][1],
            [bodies[ref, position + 1] for position in range(after, until)],
        )
        for each, (ref, after, until) in spans.items()
    }
    return [refusals.get(each) or sessions.get(each) for each in reads]


def append_all(tx: Transaction, appends: Sequence[Append]) -> list[AmbientError | None]:
    lost, rows = _find(tx, appends)
    results: list[AmbientError | None] = [None] * len(appends)
    events, added = [], Counter[int]()
    state: dict[tuple[str, str], str | None] = {}
    for index, each in enumerate(appends):
        if each in lost or each.names not in rows:
            results[index] = _lease_lost() if each in lost else session_not_found(*each.address)
            continue
        ref, length = rows[each.names][:2]
        added[ref] += 1
        events.append((ref, length + added[ref], each.invocation, each.body))
        state |= each.state
    tx.insert("ambient_events", _EVENT_COLUMNS, events)
    lengthen = "UPDATE ambient_sessions SET length = length + ?, updated_at = ? WHERE ref $in_list"
    for count in set(added.values()):
        tx.run(lengthen, count, tx.now, [ref for ref, n in added.items() if n == count])
    entries = [(*key, entry) for key, entry in state.items() if entry is not None]
    tx.insert("ambient_state", ("owner", "name", "entry"), entries, on_conflict=_OVERWRITE_STATE)
    removed = [key for key, entry in state.items() if entry is None]
    tx.run_each("DELETE FROM ambient_state WHERE owner = ? AND name = ?", removed)
    return results


def delete_all(tx: Transaction, targets: Sequence[Target]) -> list[AmbientError | None]:
    lost = _without_lease(tx, targets)()
    allowed = sorted((each for each in targets if each not in lost), key=lambda each: each.names)
    tx.run_each(f"DELETE {_THE_SESSION}", [each.names for each in allowed])
    tx.run_each(
        "DELETE FROM ambient_state WHERE owner = ?", [(state_owner(t.address),) for t in allowed]
    )
    return [_lease_lost() if each in lost else None for each in targets]


def page(tx: Transaction, ref: int, after: int, length: int) -> list[str]:
    return [row[2] for row in sorted(tx.all(_EVENTS, ref, after, min(length, after + _PAGE)))]


def addresses_of_user(tx: Transaction, app_name: str, user_id: str) -> list[Owner]:
    select = "SELECT ref, address FROM ambient_sessions WHERE app_name || '\"' || user_id = ?"
    found = _addresses(tx.all(select, f'{name(app_name)}"{name(user_id)}'))
    return [address for address in found if address[:2] == (app_name, user_id)]


def addresses_with_id(tx: Transaction, session_id: str) -> list[Owner]:
    return _addresses(
        tx.all("SELECT ref, address FROM ambient_sessions WHERE id = ?", name(session_id))
    )


def events_of(tx: Transaction, invocation_id: str, skip: int) -> list[str]:
    select = "SELECT ref, position FROM ambient_events WHERE invocation = ?"
    places = sorted(tx.all(select, name(invocation_id)))[skip:]
    spans = [(ref, position - 1, position) for ref, position in places]
    return [body for *_, body in sorted(tx.select_each(_EVENTS, spans))]


def _without_lease(tx: Transaction, targets: Sequence[Target]) -> Callable[[], set[Target]]:
    """Asks which targets have lost their lease. The rest keep theirs until the transaction ends."""
    fences = {each: each.fence[:2] for each in targets if each.fence is not None}
    numbers = [number for number, _ in fences.values()]
    answer = tx.ask(f"{_LEASES} $for_share", numbers) if numbers else list

    def lost() -> set[Target]:
        held = set(answer())
        return {each for each, fence in fences.items() if fence not in held}

    return lost


def _find(tx: Transaction, targets: Sequence[Target]) -> tuple[set[Target], dict[Row, Row]]:
    """Those without a lease, and each session's ref, length and holder."""
    lost = _without_lease(tx, targets)
    # In order, so that two replicas cannot deadlock.
    found = tx.select_each(_FIND, sorted({each.names for each in targets}))
    return lost(), {row[:3]: row[3:] for row in found}


def _become_holders(
    tx: Transaction, reads: Sequence[Read], lost: set[Target], rows: dict[Row, Row]
) -> dict[Target, AmbientError]:
    takers = [each for each in reads if each.fence and each not in lost and each.names in rows]
    holders = {each.names: rows[each.names][2:] for each in takers}
    numbers = [number for number, _ in holders.values() if number is not None]
    held = set(tx.all(_LEASES, numbers) if numbers else ())
    refusals: dict[Target, AmbientError] = {}
    taken = []
    for each in takers:
        if (holder := holders[each.names]) == _holder(each):
            continue
        if holder in held:
            refusals[each] = AmbientError(
                "session.held", "a run of another queue is using this session"
            )
        else:
            held.add(_holder(each))
            holders[each.names] = _holder(each)
            taken.append((*_holder(each), rows[each.names][0]))
    tx.run_each(
        "UPDATE ambient_sessions SET trigger_seq = ?, trigger_lease = ? WHERE ref = ?", taken
    )
    return refusals


def _span(read: Read, ref: int, length: int) -> tuple[int, int, int]:
    after = read.known if ref == read.known_ref else 0
    return ref, after, min(length, after + _PAGE)


def _length(created: Target) -> int:
    return int(isinstance(created, Append))


def _holder(target: Target) -> Row:
    return target.fence[:2] if target.fence else (None, None)


def _expiry(target: Target) -> int:
    if target.fence and target.fence.own_session == target.address[2]:
        return EXPIRES_AFTER_RUN
    return EXPIRES_BY_AGE if target.address[2].startswith(PER_TRIGGER_PREFIX) else 0


def _states(tx: Transaction, addresses: Iterable[Owner]) -> dict[Owner, list[str]]:
    owners = {state_owner(o): o for o in {address[:n] for address in addresses for n in (1, 2, 3)}}
    states: dict[Owner, list[str]] = {}
    select = "SELECT owner, entry FROM ambient_state WHERE owner = ?"
    for owner, entry in tx.select_each(select, [(owner,) for owner in owners]):
        states.setdefault(owners[owner], []).append(entry)
    return states


def _session(address: Owner, states: dict[Owner, list[str]]) -> Session:
    entries = [entry for n in (1, 2, 3) for entry in states.get(address[:n], ())] if states else []
    state: dict[str, Any] = dict(map(json.loads, entries))
    return Session(address[0], address[1], address[2], state)


def _addresses(rows: list[Row]) -> list[Owner]:
    return [tuple(json.loads(address)) for _, address in sorted(rows)]


def state_entry(key: str, value: object) -> str:
    return to_json([key, value], lambda: f"state key {key!r}")


def _lease_lost() -> AmbientError:
    return AmbientError(
        "store.lease_lost", "this run no longer holds its trigger, so it cannot write"
    )
