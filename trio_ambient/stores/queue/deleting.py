"""Deletes finished runs, with all that belongs to them."""

from collections.abc import Sequence

from ...queue.records import PER_TRIGGER_PREFIX
from ...queue.states import DEAD
from ..drivers.driver import Row
from ..session_rows import EXPIRES_AFTER_RUN, EXPIRES_BY_AGE
from ..text import readable
from .changes import QueueChange
from .rows import Forget

AT_ONCE = 500

_CHILDREN = "FROM ambient_runs $indexed_by_ambient_runs_children WHERE parent_id = ?"
_FINISHED_CHILDREN = f"""
SELECT number, id, state {_CHILDREN} AND queue || '' = ? AND finished_at + 0 IS NOT NULL
LIMIT {AT_ONCE}
"""
_SESSIONS = f"SELECT ref FROM ambient_sessions WHERE id = ? AND per_trigger = {EXPIRES_AFTER_RUN}"
_RELEASE = f"UPDATE ambient_sessions SET per_trigger = {EXPIRES_BY_AGE} WHERE ref $in_list"


def delete_runs(change: QueueChange, runs: Sequence[Row]) -> None:
    """Each is a number, an id and a state. Their children follow, wherever they are."""
    if not runs:
        return
    tx, numbers = change.tx, [number for number, _, _ in runs]
    for run in change.table.load([number for number, _, state in runs if state == DEAD]):
        change.scheduler.put_off_report(run, None, change.now)  # `on_dead` will not hear of it
    change.table.forget_runs(numbers)
    for table in ("run_triggers", "failures", "approvals", "journal"):
        tx.run(f"DELETE FROM ambient_{table} WHERE run $in_list", numbers)
    tx.run("DELETE FROM ambient_runs WHERE number $in_list", numbers)
    for _, _, state in runs:
        change.table.totals.counts[state] -= 1
    ids = [(id,) for _, id, _ in runs]
    for queue, parent_id in tx.select_each(f"SELECT DISTINCT queue, parent_id {_CHILDREN}", ids):
        change.table.send(readable(queue), Forget(parent_id))
    if found := tx.select_each(_SESSIONS, [(PER_TRIGGER_PREFIX + id,) for (id,) in ids]):
        tx.run(_RELEASE, [ref for (ref,) in found])


def forget_children(change: QueueChange, parent_id: str) -> None:
    children = change.tx.all(_FINISHED_CHILDREN, parent_id, change.queue.stored)
    delete_runs(change, children)
    if len(children) == AT_ONCE:
        change.table.send(change.queue.text, Forget(parent_id))
