"""Version 2 kept all tenants' turns under one user. This gives each tenant its own.

A turn is the tenant's whose run made it. The state follows the events, which hold every change to
it. A session with no run left to tell whose it is goes to the first tenant that asks for it.
"""

import json
from collections.abc import Iterable, Sequence

from ...events import wire
from ...sessions.users import session_user, tenant_and_user
from ..drivers.driver import Row, Transaction
from ..text import name, state_owner

# As a session's `trigger_seq`. No run has this number, and the first to use the session resets it.
_UNCLAIMED = 0

_SESSION = "SELECT ref, address, updated_at, per_trigger FROM ambient_sessions"
_USED_BY_TENANTS = f"""
{_SESSION} WHERE ref IN (
    SELECT ref FROM ambient_events JOIN ambient_runs ON id = invocation WHERE tenant_name <> ''
) ORDER BY updated_at DESC
"""
_ITS_RUNS = "FROM ambient_events JOIN ambient_runs ON ambient_runs.id = invocation WHERE ref ="
_MARK = f"UPDATE ambient_sessions SET trigger_seq = {_UNCLAIMED} WHERE per_trigger = 0"
_FIND_UNCLAIMED = f"""
{_SESSION} WHERE id = ? AND user_id = ? AND app_name = ? AND trigger_seq = {_UNCLAIMED} $for_update
"""
_SESSION_COLUMNS = ("app_name", "user_id", "id", "address", "length", "updated_at", "per_trigger")


def divide_among_tenants(tx: Transaction) -> None:
    used = tx.all(_USED_BY_TENANTS)
    # With no sign of tenants, a program may be about to get them.
    tx.run(f"{_MARK} AND NOT EXISTS (SELECT 1 {_ITS_RUNS} ambient_sessions.ref)" if used else _MARK)
    for session in used:
        its_id = json.loads(session[1])[2]
        tenants: dict[str, str | None] = {}
        for run_id, text in tx.all(f"SELECT DISTINCT id, details {_ITS_RUNS} ?", session[0]):
            details = json.loads(text or "{}")
            if its_id == details.get("session", f"trigger:{run_id}"):
                tenants[run_id] = details.get("tenant")
        owners = set(tenants.values())
        if owners - {None}:
            _move(tx, session, tenants, owners.pop() if len(owners) == 1 else None)


def claim_for_tenants(tx: Transaction, addresses: Iterable[Sequence[str]]) -> None:
    """Before sessions are made at these addresses, move any unclaimed one there."""
    wanted: dict[tuple[str, ...], str] = {}
    for app_name, user_id, session_id in addresses:
        tenant, user = tenant_and_user(user_id)
        if tenant is not None and not session_id.startswith("trigger:"):
            wanted.setdefault((app_name, user, session_id), tenant)
    names = sorted(tuple(map(name, reversed(address))) for address in wanted)
    for session in tx.select_each(_FIND_UNCLAIMED, names) if names else ():
        _move(tx, session, {}, wanted[tuple(json.loads(session[1]))])


def _move(tx: Transaction, session: Row, tenants: dict[str, str | None], rest: str | None) -> None:
    """``tenants`` has the tenant of some turns, and ``rest`` is that of the others."""
    ref, address, *expiry = session
    app_name, user, session_id = json.loads(address)
    select = "SELECT position, invocation, body FROM ambient_events WHERE ref = ?"
    shares: dict[str | None, list[Row]] = {}
    for _, invocation, body in sorted(tx.all(select, ref)):
        shares.setdefault(tenants.get(invocation, rest), []).append((invocation, body))
    tx.run("DELETE FROM ambient_sessions WHERE ref = ?", ref)
    tx.run("DELETE FROM ambient_state WHERE owner = ?", state_owner(json.loads(address)))
    for tenant, events in shares.items():
        new = [app_name, session_user(tenant, user), session_id]
        row = (*map(name, new), json.dumps(new), len(events), *expiry)
        [(ref,)] = tx.insert("ambient_sessions", _SESSION_COLUMNS, [row], returning="ref")()
        rows = [(ref, position, *event) for position, event in enumerate(events, 1)]
        tx.insert("ambient_events", ("ref", "position", "invocation", "body"), rows)
        _replay_state(tx, new, [body for _, body in events])


def _replay_state(tx: Transaction, address: list[str], bodies: list[str]) -> None:
    state: dict[str, object] = {}
    for body in bodies:
        wire.loads(body).actions.apply_to(state)
    rows = [
        (
            state_owner(address[:2] if key.startswith("user:") else address),
            name(key),
            json.dumps([key, value]),
        )
        for key, value in state.items()
        if not key.startswith("app:")
    ]
    # A `user:` key that is there already is newer.
    tx.insert("ambient_state", ("owner", "name", "entry"), rows, on_conflict="DO NOTHING")
