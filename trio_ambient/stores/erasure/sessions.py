"""Erasing sessions and ``user:`` state. Each function gives the number of sessions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ...events import wire
from ...queue.records import PER_TRIGGER_PREFIX
from ...sessions.session import USER
from ...sessions.users import session_user, tenant_and_user
from ..database import Database
from ..drivers.driver import Row, Transaction
from ..queue.erasures import Match
from ..session_rows import state_entry, state_owner
from ..text import MAX_NAME, name, readable
from .paging import pages, scan
from .runs import FoundRun

_DELETED_AT_ONCE = 32

_SESSIONS = "SELECT ref, address FROM ambient_sessions"
_WITH_ID = f"{_SESSIONS} WHERE id = ?"
_WITH_TURN = "SELECT DISTINCT ref FROM ambient_events WHERE invocation = ?"
_NEXT_SESSIONS = f"{_SESSIONS} WHERE ref > ? ORDER BY ref"
_NEXT_OWNERS = "SELECT owner FROM ambient_state WHERE owner > ? ORDER BY owner"
_SET_USER_STATE = f"""
SELECT ref, body FROM ambient_events WHERE ref $in_list AND body LIKE '%"{USER}%'
"""
_DELETE_STATE = "DELETE FROM ambient_state WHERE owner = ?"


async def delete_used_by(database: Database, runs: Sequence[FoundRun]) -> int:
    """Whole, even if shared, since later turns, summaries and state repeat what a turn said."""

    def read(page: Sequence[FoundRun], tx: Transaction) -> set[int]:
        own = tx.select_each(_WITH_ID, [(name(PER_TRIGGER_PREFIX + run.id),) for run in page])
        used = tx.select_each(_WITH_TURN, [(name(run.id),) for run in page])
        return {ref for ref, *_ in (*own, *used)}

    refs: set[int] = set()
    for page in pages(runs):
        refs |= await database.read(partial(read, page))
    return await _delete(database, sorted(refs))


async def delete_matching(database: Database, match: Match) -> int:
    """Sessions outlast their runs, and ``user:`` state its sessions. Neither has a key."""
    if match.key is not None:
        return 0
    apps = await database.read(partial(_apps_of, match.queue))

    def is_of_app(app_name: str) -> bool:
        return apps is None or name(app_name) in apps

    def has_session(row: Row) -> bool:
        app_name, user, _ = json.loads(row[1])
        return is_of_app(app_name) and match.has_user(user)

    def has_owner(row: Row) -> bool:
        app_name, *rest = _address_in(row[0])
        if not rest or not is_of_app(app_name):
            return False
        if len(row[0]) <= MAX_NAME:
            return match.has_user(rest[0])
        return _is_cut_short_from(match, row[0], app_name, rest[0])

    if (session_id := match.session_id) is not None:
        found = await database.read(lambda tx: tx.all(_WITH_ID, name(session_id)))
        return await _delete(database, sorted(ref for ref, _ in filter(has_session, found)))
    found = await scan(database, has_session, _NEXT_SESSIONS, 0)
    deleted = await _delete(database, [ref for ref, _ in found])
    for owners in pages(await scan(database, has_owner, _NEXT_OWNERS, "")):
        await database.run(partial(_delete_state, owners))
    return deleted


def _apps_of(queue: str | None, tx: Transaction) -> set[str] | None:
    if queue is None:
        return None
    select = "SELECT app_name FROM ambient_queue_settings WHERE name = ?"
    return {tx.value(select, name(queue)) or name(queue)}


def _address_in(owner: str) -> list[str]:
    """Of an owner that was too long to be kept whole, as much as is left."""
    if len(owner) <= MAX_NAME:
        return list(json.loads(readable(owner)))
    for end in range(MAX_NAME, 0, -1):
        with suppress(ValueError):
            return list(json.loads(readable(owner[:end]) + '"]'))
    return [""]


def _is_cut_short_from(match: Match, owner: str, app_name: str, start_of_user: str) -> bool:
    tenant = tenant_and_user(start_of_user)[0] if match.tenant is None else match.tenant
    if match.user_id is not None:
        return owner == state_owner((app_name, session_user(tenant, match.user_id)))
    if ";" in start_of_user or len(start_of_user) < MAX_NAME // 2:
        return match.has_user(start_of_user)
    return session_user(tenant, "").startswith(start_of_user)  # even the tenant is cut short


async def _delete(database: Database, refs: Sequence[int]) -> int:
    deleted = 0
    for page in pages(refs, _DELETED_AT_ONCE):
        deleted += await database.run(partial(_delete_some, list(page)))
    return deleted


def _delete_some(refs: list[int], tx: Transaction) -> int:
    """With each goes what it last wrote to ``user:`` state, though its user may stay."""
    found = tx.all(f"{_SESSIONS} WHERE ref $in_list $for_update", refs)
    addresses = {ref: tuple(json.loads(address)) for ref, address in found}
    written = {
        (state_owner(addresses[ref][:2]), name(key), state_entry(key, value))
        for ref, body in tx.all(_SET_USER_STATE, list(addresses))
        for key, value in wire.loads(body).actions.state_changes()[0].items()
        if key.startswith(USER)
    }
    tx.run_each(f"{_DELETE_STATE} AND name = ? AND entry = ?", sorted(written))
    _delete_state([(state_owner(address),) for address in addresses.values()], tx)
    tx.run("DELETE FROM ambient_sessions WHERE ref $in_list", refs)
    return len(found)


def _delete_state(owners: Sequence[Row], tx: Transaction) -> None:
    tx.run_each(_DELETE_STATE, owners)
