"""Erasing sessions and ``user:`` state. What deletes gives the number of sessions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ...events import Event, wire
from ...queue.records import PER_TRIGGER_PREFIX
from ...queue.states import Ending, Outcome
from ...run.parts import run_under_way
from ...sessions.session import USER, Owner, Session
from ...sessions.users import session_user
from ..database import Database
from ..drivers.driver import Row, Transaction
from ..queue.changes import QueueChange
from ..queue.erasures import Match
from ..queue.rows import QueueName
from ..session_rows import Append, Target, append_all, create_all, state_entry
from ..text import MAX_NAME, name, owner_digest, readable, state_owner
from .paging import in_queue, pages, scan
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
_LAST_USERS = """
SELECT ref, trigger_seq, trigger_lease FROM ambient_sessions WHERE ref $in_list $for_update
"""
_UNFINISHED_TURNS = """
SELECT ref, position, body FROM ambient_events WHERE ref $in_list
    AND (SELECT finished_at IS NULL FROM ambient_runs WHERE id = invocation LIMIT 1)
"""
_LEASES = "SELECT number, lease, queue, id FROM ambient_runs WHERE number $in_list"

_Outcome = tuple[int, list[tuple[int, QueueName]]]
"""How many sessions were deleted, and each that was not with the queue of the run that holds it."""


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


async def turns_of_user(database: Database, match: Match) -> set[str]:
    """The runs that have spoken as the user. One that is older than ``user_id=`` has no label."""

    def read(refs: list[int], tx: Transaction) -> list[Row]:
        return tx.all("SELECT DISTINCT invocation FROM ambient_events WHERE ref $in_list", refs)

    found: set[str] = set()
    for page in pages(await _find(database, match)) if match.user_id is not None else ():
        found.update(each for (each,) in await database.read(partial(read, list(page))))
    return found


async def delete_matching(database: Database, match: Match) -> int:
    """Sessions outlast their runs, and ``user:`` state its sessions. Neither has a key."""
    if match.key is not None:
        return 0
    deleted = await _delete(database, await _find(database, match))
    if match.session_id is None:
        is_theirs = partial(_has_owner, match, await database.read(partial(_app_of, match.queue)))
        for owners in pages(await scan(database, is_theirs, _NEXT_OWNERS, "")):
            await database.run(partial(_delete_state, owners))
    return deleted


async def _find(database: Database, match: Match) -> list[int]:
    app = await database.read(partial(_app_of, match.queue))

    def is_theirs(row: Row) -> bool:
        app_name, user, _ = json.loads(row[1])
        return app in (None, name(app_name)) and match.has_user(user)

    if (session_id := match.session_id) is None:
        return [ref for ref, _ in await scan(database, is_theirs, _NEXT_SESSIONS, 0)]
    found = await database.read(lambda tx: tx.all(_WITH_ID, name(session_id)))
    return sorted(ref for ref, _ in filter(is_theirs, found))


def _has_owner(match: Match, app: str | None, row: Row) -> bool:
    [owner] = row
    if digests := owner[MAX_NAME:].split(" ")[1:]:
        wanted = zip((app, match.tenant, match.user_id), digests, strict=True)
        return all(each is None or owner_digest(each) == digest for each, digest in wanted)
    app_name, *rest = _address_in(owner)
    if not rest or app not in (None, name(app_name)):
        return False
    if len(owner) <= MAX_NAME:
        return match.has_user(rest[0])
    # It is cut short and has no tenant, so only a user's id can match it.
    user = session_user(None, match.user_id or "")
    return match.tenant is None and owner == state_owner((app_name, user))


def _app_of(queue: str | None, tx: Transaction) -> str | None:
    """As a stored name."""
    select = "SELECT app_name FROM ambient_queue_settings WHERE name = ?"
    return None if queue is None else tx.value(select, name(queue)) or name(queue)


def _address_in(owner: str) -> list[str]:
    """Of an owner that was too long to be kept whole, as much as is left."""
    if len(owner) <= MAX_NAME:
        return list(json.loads(readable(owner)))
    for end in range(MAX_NAME, 0, -1):
        with suppress(ValueError):
            return list(json.loads(readable(owner[:end]) + '"]'))
    return [""]


async def _delete(database: Database, refs: Sequence[int]) -> int:
    caller = run_under_way()
    caller_id, deleted = caller.id if caller else None, 0
    for page in pages(refs, _DELETED_AT_ONCE):
        count, held = await database.run(partial(_delete_unless_held, list(page), caller_id))
        deleted += count
        while held:
            ref, queue = held.pop()
            count, moved = await in_queue(database, queue, _take_from_holder, ref, caller_id)
            deleted, held = deleted + count, held + moved
    return deleted


def _delete_unless_held(refs: list[int], caller_id: str | None, tx: Transaction) -> _Outcome:
    held = _holders(tx, refs, caller_id)
    deleted = _delete_rows(tx, [ref for ref in refs if ref not in held])
    return deleted, [(ref, queue) for ref, (_, queue) in held.items()]


def _take_from_holder(change: QueueChange, ref: int, caller_id: str | None) -> _Outcome:
    """Another run's attempt has read the session, and would fail or repeat what it read. So it
    loses its lease, and starts again as after a shutdown."""
    for number, queue in _holders(change.tx, [ref], caller_id).values():
        if queue != change.queue:
            return 0, [(ref, queue)]
        for run in change.table.load([number]):
            change.scheduler.finish_attempt(run, Ending(Outcome.CANCELLED), change.now)
    return _delete_rows(change.tx, [ref]), []


def _holders(
    tx: Transaction, refs: list[int], caller_id: str | None
) -> dict[int, tuple[int, QueueName]]:
    """The run that is using each of these sessions, if any, and its queue."""
    last_used = tx.all(_LAST_USERS, refs)
    runs = tx.all(_LEASES, [number for _, number, _ in last_used if number is not None])
    queues = {(n, lease): queue for n, lease, queue, id in runs if id != caller_id}
    return {
        ref: (number, QueueName(readable(queues[number, lease])))
        for ref, number, lease in last_used
        if lease is not None and (number, lease) in queues
    }


def _delete_rows(tx: Transaction, refs: list[int]) -> int:
    """With each goes what it last wrote to ``user:`` state, though its user may stay."""
    found = tx.all(f"{_SESSIONS} WHERE ref $in_list", refs)
    addresses = {ref: tuple(json.loads(address)) for ref, address in found}
    written = {
        (state_owner(addresses[ref][:2]), name(key), state_entry(key, value))
        for ref, body in tx.all(_SET_USER_STATE, list(addresses))
        for key, value in wire.loads(body).actions.state_changes()[0].items()
        if key.startswith(USER)
    }
    tx.run_each(f"{_DELETE_STATE} AND name = ? AND entry = ?", sorted(written))
    _delete_state([(state_owner(address),) for address in addresses.values()], tx)
    unfinished = sorted(tx.all(_UNFINISHED_TURNS, list(addresses)))
    tx.run("DELETE FROM ambient_sessions WHERE ref $in_list", refs)
    _keep_turns(tx, [(addresses[ref], wire.loads(body)) for ref, _, body in unfinished])
    return len(found)


def _keep_turns(tx: Transaction, events: Sequence[tuple[Owner, Event]]) -> None:
    """In a new session. Without its turn so far, an open run would call its tools again."""
    appends = [
        Append(Session(address[0], address[1], address[2]), event, None)
        for address, event in events
        if "compaction" not in event.actions.extra  # a summary of the earlier turns
    ]
    for each in appends:  # `app:` state has not been deleted, and may be newer
        app = state_owner(each.address[:1])
        each.state = {key: entry for key, entry in each.state.items() if key[0] != app}
    if appends:
        create_all(tx, [Target(address, None) for address in {each.address for each in appends}])
        append_all(tx, appends)


def _delete_state(owners: Sequence[Row], tx: Transaction) -> None:
    tx.run_each(_DELETE_STATE, owners)
