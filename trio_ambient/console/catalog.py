"""The ambient agents and the store that a console shows, as one set of queues and runs."""

import heapq
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import trio

from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..inspector import Inspector
from ..queue.records import RunPage, RunRecord
from ..run.approval import Approval
from ..stores import Store, StoreQueue

MAX_QUEUES = 100
_SEARCH_SECONDS = 3.0
_MAX_STREAMS = 16  # each holds one of the server's connections

PageCursor = Sequence[int | None]
"""For each location, the ``before`` of its next page. ``None`` is its start, and 0 its end."""


class Queue(NamedTuple):
    """``label`` is the name, with a number if two of this process's agents share it."""

    label: str
    name: str
    inspector: Inspector | StoreQueue
    owner: AmbientAgent | StoreQueue

    @property
    def ambient(self) -> AmbientAgent | None:
        return self.owner if isinstance(self.owner, AmbientAgent) else None


class RunLocation(NamedTuple):
    """Where runs are kept: one ambient agent's queue, or a whole store."""

    runs: Inspector | Store
    owner: AmbientAgent | Store

    def has(self, queue: str | None) -> bool:
        return isinstance(self.runs, Store) or queue in (None, self.runs.queue)

    def signals_tenant(self, run: RunRecord) -> str | None:
        """A child has its parent's tenant, even in a queue whose signals have none."""
        return run.tenant if isinstance(self.runs, Store) or self.runs.has_tenants else None

    async def get_run(self, reference: int | str) -> RunRecord | None:
        try:
            return await self.runs.get_run(reference)
        except AmbientError as error:
            if error.code not in ("run.not_found", "store.no_such_run"):
                raise
            return None


class Catalog:
    def __init__(self, ambients: Sequence[AmbientAgent], store: Store | None) -> None:
        self.ambients = ambients
        self.locations = [RunLocation(ambient.inspector, ambient) for ambient in ambients]
        self.locations += [] if store is None else [RunLocation(store, store)]
        self._store = store
        self.changing_dead_letters = trio.Lock()
        """Held from the look at a dead letter to its change, so that two clicks make one."""
        self.streams = trio.CapacityLimiter(_MAX_STREAMS)

    async def queues(self) -> list[Queue]:
        """The agents' queues, then the store's others, up to ``MAX_QUEUES``."""
        return self.labelled([] if self._store is None else await self._store.queue_names())

    def labelled(self, in_store: Sequence[str] = ()) -> list[Queue]:
        found = [Queue("", a.inspector.queue, a.inspector, a) for a in self.ambients]
        shown = {a.inspector.queue for a in self.ambients if a.inspector.durable}
        for name in in_store[:MAX_QUEUES]:
            if self._store is not None and name not in shown:
                found.append(Queue("", name, queue := self._store.queue(name), queue))
        seen: Counter[str] = Counter()
        for index, each in enumerate(found):
            seen[each.name] += 1
            suffix = f" ({seen[each.name]})" if seen[each.name] > 1 else ""
            found[index] = each._replace(label=each.name + suffix)
        return found[:MAX_QUEUES]

    async def queue(self, label: str) -> Queue:
        for queue in await self.queues():
            if queue.label == label:
                return queue
        raise AmbientError("queue.not_found", f"there is no queue {label!r}")

    async def find_runs(
        self,
        filters: Mapping[str, Any],
        cursor: PageCursor | None,
        limit: int,
        *,
        at_least: int = 1,
    ) -> tuple[list[RunRecord], PageCursor | None]:
        """The newest of all locations, in brief, and the cursor of the next page if there is one.

        A queue checks combined filters a stretch at a time. This goes on to the next stretch until
        it has ``at_least`` runs, or its time is up.
        """
        if cursor is None and "parent_id" in filters:  # only its own location knows them all
            _, home = await self.run(filters["parent_id"])
            cursor = [None if each is home else 0 for each in self.locations]
        runs, older = await self._find_in_stretch(filters, cursor, limit)
        with trio.move_on_after(_SEARCH_SECONDS):
            while older is not None and len(runs) < at_least:
                more, older = await self._find_in_stretch(filters, older, limit - len(runs))
                runs += more
        # A search by parent finds children in every queue.
        runs = [run for run in runs if filters.get("queue") in (None, run.queue)]
        return [run for run in runs if self.locations_of(run)], older

    def locations_of(self, run: RunRecord) -> list[RunLocation]:
        return [location for location in self.locations if location.has(run.queue)]

    async def _find_in_stretch(
        self, filters: Mapping[str, Any], cursor: PageCursor | None, limit: int
    ) -> tuple[list[RunRecord], PageCursor | None]:
        starts = cursor or [None] * len(self.locations)
        pages = [
            await _page(location, dict(filters), before, limit)
            for location, before in zip(self.locations, starts, strict=True)
        ]
        shown: dict[str, RunRecord] = {}  # by id, since an agent's store may also be the console's
        lists = [page.runs for page in pages]
        limit = max([limit, *map(len, lists)])
        for run in heapq.merge(*lists, key=lambda r: (r.accepted_at, r.number), reverse=True):
            if len(shown) < limit:
                shown[run.id] = run
        ends: list[int | None] = []
        for page, before in zip(pages, starts, strict=True):
            used = list(itertools.takewhile(lambda run: run.id in shown, page.runs))
            if len(used) == len(page.runs):
                ends.append(page.older or 0)
            else:
                ends.append(used[-1].number if used else before)
        return list(shown.values()), None if all(end == 0 for end in ends) else ends

    async def find_run(self, run_id: str) -> tuple[RunRecord, RunLocation] | None:
        for location in self.locations:
            if run := await location.get_run(run_id):
                return run, location
        return None

    async def run(self, run_id: str) -> tuple[RunRecord, RunLocation]:
        if (found := await self.find_run(run_id)) is None:
            raise AmbientError("run.not_found", f"there is no run {run_id}, or it has expired")
        return found

    async def runs_numbered(self, number: int) -> list[RunRecord]:
        """Each store, and each queue in memory, counts from 1."""
        found = [await location.get_run(number) for location in self.locations]
        return list({run.id: run for run in found if run}.values())

    async def approvals(self, queue: str | None, limit: int) -> list[Approval]:
        """The open ones, oldest first."""
        found: dict[str, Approval] = {}
        for location in self.locations:
            if isinstance(location.owner, Store):
                found |= {a.id: a for a in await location.owner.approvals(queue=queue, limit=limit)}
            elif location.has(queue):
                found |= {a.id: a for a in await location.owner.approvals(limit=limit)}
        return sorted(found.values(), key=lambda approval: approval.asked_at)[:limit]

    async def approval(self, approval_id: str) -> Approval:
        for location in self.locations:
            try:
                approval = await location.owner.approval(approval_id)
            except AmbientError as error:
                if error.code != "approval.not_found":
                    raise
            else:
                if location.has(approval.queue):
                    return approval
        raise AmbientError(
            "approval.not_found", "there is no such approval, or its run has expired"
        )


async def _page(
    location: RunLocation, filters: dict[str, Any], before: int | None, limit: int
) -> RunPage:
    if before == 0 or not location.has(filters.get("queue")):
        return RunPage([], None)
    if not isinstance(location.runs, Store):
        filters.pop("queue", None)
    return await location.runs.find_runs(**filters, before=before, limit=limit, brief=True)
