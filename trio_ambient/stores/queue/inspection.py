"""Searches and summaries for the console and the command. None slows as the store grows."""

from collections.abc import Iterator, Sequence

from ...queue.budgets import spending_of
from ...queue.records import MAX_COUNTED, Search, Spending, Throughput, short_id, throughput_of
from ..drivers.driver import Transaction
from ..text import name, readable
from . import records, rows
from .tenants import ALL_QUEUES

_MAX_CANDIDATES = 500
_MAX_IDS_READ = 20_000

# Each of these queries gives the numbers of runs below a given number, newest first.
_IN_STATE = """
SELECT number FROM ambient_runs $indexed_by_ambient_runs_state
WHERE queue = ? AND state = ? AND number + 0 < ? ORDER BY number + 0 DESC LIMIT ?
"""
_OF_KEY = """
SELECT number FROM ambient_runs $indexed_by_ambient_runs_of_key
WHERE key_name >= '' AND (queue || '"' || key_name) = ? AND -number > ?
ORDER BY -number LIMIT ?
"""
_OF_TENANT = """
SELECT number FROM ambient_runs $indexed_by_ambient_runs_of_tenant
WHERE tenant_name <> '' AND (queue || '"' || tenant_name) = ? AND -number > ?
ORDER BY -number LIMIT ?
"""
_OF_PARENT = """
SELECT number FROM ambient_runs $indexed_by_ambient_runs_children
WHERE parent_id = ? AND -number > ? ORDER BY -number LIMIT ?
"""
_OF_SOURCE = """
SELECT -negated FROM (
    SELECT DISTINCT -run AS negated
    FROM ambient_run_triggers $indexed_by_ambient_run_triggers_source
    WHERE (queue || '"' || source) = ? AND -run > ? ORDER BY -run LIMIT ?
) AS newest
"""
_OF_TRIGGER = """
SELECT run, queue FROM ambient_run_triggers $indexed_by_ambient_run_triggers_id WHERE id = ?
"""
_NEWEST = "SELECT max(number) FROM ambient_runs WHERE number < ?"
_OF_SHORT_ID = """
SELECT number, queue FROM ambient_runs
WHERE number BETWEEN ? AND ? AND substr(id, length(id) - 7) = ?
"""
_LABELS = """
SELECT number, id, state, key_name, tenant_name, parent_id FROM ambient_runs WHERE number $in_list
"""
# Here and below, `|| ''` and `+ 0` change no value. They stop the planner from using an index on
# that column, so that only the intended index can serve the query.
_HAS_SOURCE = "SELECT run FROM ambient_run_triggers WHERE run = ? AND source || '' = ? LIMIT 1"
_FINISHED = f"""
SELECT finished_at, state FROM ambient_runs $indexed_by_ambient_runs_expiry
WHERE queue = ? AND finished_at >= ? AND state <> 'dead'
ORDER BY finished_at DESC LIMIT {MAX_COUNTED}
"""
_WINDOW = "FROM ambient_windows WHERE queue = ? AND scope = ?"
_LATEST_ENTRY = f"SELECT total, expires_at {_WINDOW} ORDER BY total DESC LIMIT 1"
_TOTAL_BEFORE = f"SELECT total - amount {_WINDOW} AND expires_at + 0 > ? ORDER BY total LIMIT 1"
_NEXT_WITH_SCHEDULES = "SELECT queue FROM ambient_schedules WHERE queue > ? ORDER BY queue, name"


def find(
    tx: Transaction, queue: str | None, search: Search
) -> tuple[records.UndecodedRuns, int | None]:
    queues = records.stored_queues(tx, None if search.parent_id else queue)
    by_scan = search.short_id is not None and search.trigger_id is None
    numbers, older = search.page_of(*(_scan if by_scan else look_up)(tx, queues, search))
    return records.read(tx, numbers, brief=search.brief), older


def _scan(tx: Transaction, queues: Sequence[str], search: Search) -> tuple[list[int], int | None]:
    """Short ids are random, so an index on them would slow every write for a rare search."""
    newest = tx.value(_NEWEST, search.below) or 0
    oldest = max(newest - _MAX_IDS_READ, 0)
    found = tx.all(_OF_SHORT_ID, oldest, newest, search.short_id)
    matches = _matching(tx, [number for number, queue in found if queue in queues], search)
    return matches, None if tx.value(_NEWEST, oldest) is None else oldest


def look_up(tx: Transaction, queues: Sequence[str], search: Search) -> tuple[list[int], int | None]:
    """Each filter has an index. With several, the rarest gives candidates for the rest to check."""
    filters = (search.status, search.source, search.key, search.tenant, search.trigger_id)
    is_combined = (
        sum(each is not None for each in (*filters, search.short_id, search.parent_id)) > 1
    )
    wanted = max(search.limit + 1, _MAX_CANDIDATES if is_combined else 0)
    found = [sorted(set(each), reverse=True) for each in _candidates(tx, queues, search, wanted)]
    rarest = min(
        found,
        key=lambda numbers: (numbers[wanted - 1] if len(numbers) >= wanted else 0, len(numbers)),
    )[:wanted]
    matches = _matching(tx, rarest, search) if is_combined else rarest
    return matches, rarest[-1] if len(rarest) == wanted else None


def throughput(tx: Transaction, queue: str, seconds: float) -> Throughput:
    ends = [(time, state) for time, state in tx.all(_FINISHED, queue, tx.now - seconds)]
    return throughput_of(ends, tx.now - seconds, tx.now, is_all=len(ends) < MAX_COUNTED)


def spending(tx: Transaction, queue: str, budget: str | None) -> Spending:
    def used(is_shared: bool, scope: str) -> int:
        window = (ALL_QUEUES if is_shared else queue, name(scope))
        total, expires_at = tx.one(_LATEST_ENTRY, *window) or (0, 0.0)
        before = tx.value(_TOTAL_BEFORE, *window, tx.now) if expires_at > tx.now else None
        return 0 if before is None else int(total - before)

    return spending_of(budget, used)


def queue_names(tx: Transaction) -> list[str]:
    found, last = set(records.stored_queues(tx, None)), ""
    while (last := tx.value(f"{_NEXT_WITH_SCHEDULES} LIMIT 1", last)) is not None:
        found.add(last)
    return sorted(map(readable, found))


def _candidates(
    tx: Transaction, queues: Sequence[str], search: Search, wanted: int
) -> Iterator[list[int]]:
    """For each filter, at least the newest ``wanted`` runs that pass it, if there are as many."""
    # A trigger's id matches very few runs, so no other filter's index is worth reading.
    if search.trigger_id is not None:
        found = tx.all(_OF_TRIGGER, name(search.trigger_id))
        yield [number for number, queue in found if queue in queues and number < search.below]
        return
    if search.parent_id is not None:
        yield [n for (n,) in tx.all(_OF_PARENT, name(search.parent_id), -search.below, wanted)]
        return
    labels = {
        _OF_SOURCE: None if search.source is None else name(search.source),
        _OF_KEY: None if search.key is None else name(search.key),
        _OF_TENANT: None if search.tenant is None else rows.tenant_name(search.tenant),
    }
    for select, label in labels.items():
        if label is not None:
            asked = [(f'{queue}"{label}', -search.below, wanted) for queue in queues]
            yield [number for (number,) in tx.select_each(select, asked)]
    if search.status is not None or all(label is None for label in labels.values()):
        places = [(q, state, search.below, wanted) for q in queues for state in search.states]
        yield [number for (number,) in tx.select_each(_IN_STATE, places)]


def _matching(tx: Transaction, numbers: list[int], search: Search) -> list[int]:
    states = set(search.states)
    passed = [
        number
        for number, id, state, key, tenant, parent_id in tx.all(_LABELS, numbers)
        if state in states
        and search.parent_id in (None, parent_id)
        and search.short_id in (None, short_id(id))
        and (search.key is None or key == name(search.key))
        and (search.tenant is None or tenant == rows.tenant_name(search.tenant))
    ]
    if search.source is not None:
        asked = [(number, name(search.source)) for number in passed]
        passed = [number for (number,) in tx.select_each(_HAS_SOURCE, asked)]
    return sorted(passed, reverse=True)
