"""Finding the runs to erase, ending them, and deleting them. Only undo needs a worker."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import attrs
import trio

from ...errors import AmbientError
from ...queue.records import Search
from ...queue.states import FINAL, INCOMING, ON_REQUEST, Ending, Outcome, RunState, has_lost_worker
from ...run.follow_ups import wait_for_room
from ...run.parts import run_under_way
from ..database import Database
from ..drivers.driver import Row, Transaction
from ..queue import inbox, inspection, messages, records, rows
from ..queue.changes import QueueChange, QueueProcedure
from ..queue.deleting import AT_ONCE, delete_runs
from ..queue.erasures import Match, leave_for_workers
from ..queue.rows import QueueName
from ..queue.settings import has_worker
from ..text import name, readable
from .paging import in_queue, pages

logger = logging.getLogger("trio_ambient.stores")

_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.5
_LABELS_WAIT_SECONDS = 3.0  # for a sign that a worker is at it
_WARN_AFTER_SECONDS = 10.0

_SELECT = f"SELECT {rows.COLUMNS}, queue FROM ambient_runs"
_INCOMING = """
SELECT count(*) FROM ambient_runs $indexed_by_ambient_runs_state
WHERE queue = ? AND state = 'incoming' AND accepted_at <= ?
"""
_CHILDREN = f"{_SELECT} $indexed_by_ambient_runs_children WHERE parent_id = ?"


class FoundRun(NamedTuple):
    number: int
    id: str
    queue: str
    tenant: str | None
    ancestors: Sequence[str]
    has_journal: bool
    is_open: bool
    heard_tenants: set[str | None]


def tenants_heard_by(run: RunState) -> set[str | None]:
    """A child keeps its parent's tenant even in a queue whose signals have none."""
    return {None, run.tenant, *(tenant for tenant, _ in run.heard_tenants)}


def queues_named(tx: Transaction, queue: str | None) -> list[QueueName]:
    return [QueueName(readable(each)) for each in records.stored_queues(tx, queue)]


async def wait_for_labels(database: Database, queue: str | None) -> None:
    """Until workers have classified the runs that are there now, or make no headway."""
    await inbox.take_all(database)
    await _deliver_messages(database)
    newest = await database.read(lambda tx: tx.value("SELECT max(number) FROM ambient_runs"))

    def oldest_unlabelled(tx: Transaction) -> list[int]:
        served = [each.stored for each in queues_named(tx, queue) if has_worker(tx, each)]
        found = [n for each in served for n in rows.numbers_in_state(tx, [(each, INCOMING)], 1)]
        return [number for number in found if number <= (newest or 0)]

    before, give_up_at, pauses = None, math.inf, _pauses()
    while (oldest := await database.read(oldest_unlabelled)) and trio.current_time() < give_up_at:
        if oldest != before:
            before, give_up_at = oldest, trio.current_time() + _LABELS_WAIT_SECONDS
        await trio.sleep(next(pauses))


async def leave_unlabelled(database: Database, match: Match) -> int:
    """Gives their number, less those that have only just come to a queue with a worker."""

    def leave(queue: QueueName, tx: Transaction) -> int:
        leave_for_workers(tx, queue, match)
        before = tx.now - _LABELS_WAIT_SECONDS * has_worker(tx, queue)
        return int(tx.value(_INCOMING, queue.stored, before))

    queues = await database.read(partial(queues_named, queue=match.queue))
    return sum([await database.run(partial(leave, each), lock=each.lock) for each in queues])


async def find(
    database: Database, queue: str | None, search: Search, is_wanted: Callable[[RunState], bool]
) -> list[FoundRun]:
    def read(tx: Transaction, search: Search) -> tuple[list[FoundRun], int | None]:
        queues = records.stored_queues(tx, queue)
        numbers, older = search.page_of(*inspection.look_up(tx, queues, search))
        page = tx.all(f"{_SELECT} WHERE number $in_list", numbers)
        return [_found(row) for row in page if is_wanted(rows.run_of(row))], older

    found: list[FoundRun] = []
    older = None
    while True:
        next_page = attrs.evolve(search, before=older, limit=AT_ONCE)
        page, older = await database.read(partial(read, search=next_page))
        found += page
        if older is None:
            return found


async def find_matching(database: Database, match: Match, turns: set[str]) -> list[FoundRun]:
    """``turns`` has the ids of runs that are known to be the user's."""
    any_user = attrs.evolve(match, user_id=None)

    def is_wanted(run: RunState) -> bool:
        return (any_user if run.id in turns else match).has_run(run)

    return await find(database, match.queue, Search(key=match.key, tenant=match.tenant), is_wanted)


async def count_unlabelled_dead(database: Database, queue: str | None) -> int:
    return len(await find(database, queue, Search("dead"), lambda run: run.unclassified))


async def with_descendants(database: Database, runs: Iterable[FoundRun]) -> list[FoundRun]:
    found = {run.number: run for run in runs}
    level = list(found.values())
    while parents := [(name(run.id),) for run in level if run.has_journal]:
        level = []
        for page in pages(parents, 16):  # each may have thousands
            children = await database.read(partial(_children_of, page))
            level += (child for child in children if child.number not in found)
        found |= {run.number: run for run in level}
    return list(found.values())


async def stop(database: Database, runs: Sequence[FoundRun]) -> None:
    """Cancel them, and wait for their ends. A child is left to its parent, who may undo it."""
    ids = {run.id for run in runs}
    if (caller := run_under_way()) is not None:
        parent = caller._attempt.run.parent
        if not ids.isdisjoint([caller.id, *(parent.ancestors if parent else ())]):
            raise AmbientError(
                "run.deadlock", "this run would erase itself: erase from a run that does not match"
            )
    waiting = [run for run in runs if run.is_open and ids.isdisjoint(run.ancestors)]
    warn_at, pauses = trio.current_time() + _WARN_AFTER_SECONDS, _pauses()
    async with wait_for_room():  # an undo may need the caller's slot
        while still_open := set(await _change_each(database, waiting, _cancel)):
            waiting = [run for run in waiting if run.number in still_open]
            await _deliver_messages(database)
            tree = [run for run in await with_descendants(database, waiting) if run.is_open]
            await _change_each(database, tree, _end_lost_attempts)
            if trio.current_time() > warn_at:
                queues, warn_at = sorted({run.queue for run in tree}), math.inf
                logger.warning("erasing waits for workers of %s to stop or undo runs", queues)
            await trio.sleep(next(pauses))


async def delete(database: Database, runs: Sequence[FoundRun]) -> int:
    """Children go first, since only their parents lead to them."""
    deleted = 0
    for depth in sorted({len(run.ancestors) for run in runs}, reverse=True):
        level = [run for run in runs if len(run.ancestors) == depth]
        deleted += len(await _change_each(database, level, _delete))
    return deleted


async def _change_each(
    database: Database, runs: Iterable[FoundRun], apply: Callable[..., list[int]]
) -> list[int]:
    """Newest first, or ending one would let the next of its key start."""
    by_queue: dict[str, list[int]] = {}
    for run in sorted(runs, reverse=True):
        by_queue.setdefault(run.queue, []).append(run.number)
    results = []
    for queue, numbers in by_queue.items():
        for page in pages(numbers):
            results += await in_queue(database, QueueName(queue), apply, page)
    return results


async def _deliver_messages(database: Database) -> None:
    for queue in await database.read(messages.queues_with_messages):
        deliver = partial(messages.deliver_some, procedure=QueueProcedure(queue, None))
        while await database.run(deliver, lock=queue.lock):
            pass


def _cancel(change: QueueChange, numbers: Sequence[int]) -> list[int]:
    """Gives those that are still open."""
    runs = change.table.load(numbers)
    change.table.prefetch_for((), runs)
    for run in runs:
        change.scheduler.cancel(run, ON_REQUEST, change.now)
    return [run.number for run in runs if run.state not in FINAL]


def _end_lost_attempts(change: QueueChange, numbers: Sequence[int]) -> list[int]:
    """There may be no worker to take back the runs of one that died."""
    lost = [run for run in change.table.load(numbers) if has_lost_worker(run, change.now)]
    for run in lost:
        if run.stop is not None:
            change.scheduler.finish_attempt(run, Ending(Outcome.CANCELLED), change.now)
    return []


def _delete(change: QueueChange, numbers: Sequence[int]) -> list[int]:
    """A dead letter that has just been retried is left for the next round."""
    ended = [run for run in change.table.load(numbers) if run.state in FINAL]
    delete_runs(change, [(run.number, run.id, run.state) for run in ended])
    return [run.number for run in ended]


def _children_of(parents: Sequence[Row], tx: Transaction) -> list[FoundRun]:
    return [_found(row) for row in tx.select_each(_CHILDREN, parents)]


def _found(row: Row) -> FoundRun:
    run, queue = rows.run_of(row), readable(row[-1])
    ancestors = run.parent.ancestors if run.parent else ()
    is_open = run.state not in FINAL
    labels = (run.number, run.id, queue, run.tenant, ancestors)
    return FoundRun(*labels, run.has_journal, is_open, tenants_heard_by(run))


def _pauses() -> Iterator[float]:
    pause = _FIRST_POLL_SECONDS
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
