"""``store.erase``: deleting all that a store holds of one customer.

Whatever is the only way to other rows goes after them, as a run does after its sessions.
An erasure that was interrupted can then be finished by repeating it.
"""

from functools import partial

import attrs
import trio

from ..database import Database
from ..drivers.sqlite import SqliteDriver
from ..queue.erasures import Match
from ..queue.tenants import ALL_QUEUES
from . import runs, sessions, signals, windows

__all__ = ["Erased", "Match", "erase"]

# A run may submit others while it stops. The bound is for a sender that never stops.
_MAX_ROUNDS = 10


@attrs.define
class Erased:
    """What ``Store.erase`` deleted.

    Attributes:
        runs: How many runs, children included.
        sessions: How many sessions.
        unchecked: How many runs have no tenant, user, session or key yet, since no worker has seen
            them. The next worker deletes those that match, and does not run them.
        signals_left: How many signals that erased runs waited for are kept, since an open run may
            still be given them. A later erasure deletes them once none can.
        unlabelled: How many dead letters are kept because nothing tells whose they are: their
            payload did not fit, or a function of their trigger raised.
    """

    runs: int = 0
    sessions: int = 0
    unchecked: int = 0
    signals_left: int = 0
    unlabelled: int = 0


async def erase(database: Database, match: Match) -> Erased:
    if all(label is None for label in match.labels):
        raise ValueError("say what to erase: a tenant, a user_id, a session_id or a key")
    erased, turns = Erased(), await sessions.turns_of_user(database, match)
    await runs.wait_for_labels(database, match.queue)
    for _ in range(_MAX_ROUNDS):
        erased.unchecked = await runs.leave_unlabelled(database, match)
        if not (found := await runs.find_matching(database, match, turns)):
            break
        await runs.stop(database, found)
        found = await runs.with_descendants(database, found)
        # A user's own sessions go last, since they may be the only way to its runs.
        leads = [run for run in found if run.id not in turns or match.key is not None]
        erased.sessions += await sessions.delete_used_by(database, leads)
        await signals.mark_awaited_by(database, found)
        erased.runs += await runs.delete(database, found)
        await runs.wait_for_labels(database, match.queue)
    erased.sessions += await sessions.delete_matching(database, match)
    for queue in await database.read(partial(runs.queues_named, queue=match.queue)):
        carriers, left = await signals.delete_matching(database, queue, match)
        erased.runs, erased.signals_left = erased.runs + carriers, erased.signals_left + left
        if match.is_whole_tenant:
            await windows.delete_of_tenant(database, queue.stored, match.tenant)
    if match.is_whole_tenant and match.queue is None:
        await windows.delete_of_tenant(database, ALL_QUEUES, match.tenant)
    erased.unlabelled = await runs.count_unlabelled_dead(database, match.queue)
    await _rewrite_file(database)
    return erased


async def _rewrite_file(database: Database) -> None:
    """On a connection of its own, so that to the store it is like any other long writer."""
    if isinstance(database.driver, SqliteDriver):
        driver = SqliteDriver(database.driver.files[0])
        try:
            await trio.to_thread.run_sync(driver.rewrite, abandon_on_cancel=True)
        finally:
            driver.interrupt()
