"""A run's descendants, as much of them as a page can show."""

from collections import deque
from collections.abc import Sequence

import attrs

from ..queue.records import RunRecord, Step
from .catalog import Catalog, RunLocation

_CHILDREN = 20
_NEEDING_A_LOOK = 10
_GRANDCHILDREN = 5
_SEARCHES = 60


@attrs.define
class Relative:
    """``is_shown`` is false for a run of a queue that this console was not given."""

    run: RunRecord
    is_shown: bool = True
    call: str = ""  # the name of the `call` or the `map` that started it
    children: "list[Relative]" = attrs.Factory(list)
    has_more: bool = False
    is_unexplored: bool = False


async def tree_of(
    catalog: Catalog, run: RunRecord, location: RunLocation, steps: Sequence[Step]
) -> Relative:
    """Of many children, the dead and the open ones come before the newest."""
    root = Relative(run)
    await _add_children(catalog, root, [location], _CHILDREN)
    listed = {child.run.id for child in root.children}
    for status in ("dead", "open") if root.has_more else ():
        wanted = [
            child_id
            for step in steps
            for child_id, its_status in zip(step.child_ids, step.child_statuses, strict=True)
            if its_status == status and child_id not in listed
        ]
        for child_id in wanted[:_NEEDING_A_LOOK]:
            if found := await catalog.find_run(child_id):
                root.children.append(Relative(found[0]))
    root.children.sort(key=lambda child: (child.run.accepted_at, child.run.number))
    by_id = {child.run.id: child for child in root.children}
    for step in steps:
        for child_id in by_id.keys() & step.child_ids if step.child_ids else ():
            by_id[child_id].call = step.name
    unexplored, searches = deque(root.children), 0
    while unexplored and searches < _SEARCHES:
        child, searches = unexplored.popleft(), searches + 1
        await _add_children(catalog, child, catalog.locations_of(child.run), _GRANDCHILDREN)
        unexplored += child.children
    root.is_unexplored = bool(unexplored)
    return root


async def _add_children(
    catalog: Catalog, parent: Relative, locations: Sequence[RunLocation], limit: int
) -> None:
    for location in locations:
        page = await location.runs.find_runs(parent_id=parent.run.id, limit=limit, brief=True)
        if page.runs:
            parent.children = [
                Relative(run, bool(catalog.locations_of(run))) for run in reversed(page.runs)
            ]
            parent.has_more = page.older is not None
            return
