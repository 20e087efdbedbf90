"""Searches and summaries of the in-memory queue, and its dead letters."""

import bisect
from collections.abc import Callable

import attrs
import trio

from ...errors import IntakeClosed
from ..classifier import Classifier
from ..records import (
    QueueStatistics,
    RunPage,
    RunRecord,
    Search,
    Spending,
    Throughput,
    not_found,
    queue_statistics,
    throughput_of,
)
from ..scheduler import NANO, Scheduler
from ..states import DEAD, FINAL, INCOMING, RunState
from ..statistics import Counters
from ..table import scope_of
from .directory import MemoryDirectory
from .table import MemoryTable

_LOOKED_AT_PER_TURN = 2000


@attrs.frozen
class MemoryInspection:
    """It goes on answering after its ambient agent has stopped."""

    _table: MemoryTable
    _scheduler: Scheduler
    _directory: MemoryDirectory
    _counters: Counters
    _now: Callable[[], float]
    _changed: Callable[[], None]
    _is_closed: Callable[[], bool]

    async def find(self, search: Search) -> RunPage:
        found: dict[int, RunState] = {}
        for index, (run_id, run) in enumerate(reversed(self._table.runs.copy().items())):
            if not index % _LOOKED_AT_PER_TURN:
                await trio.lowlevel.checkpoint()
            # A batch is also listed under its members' ids, which are passed over.
            if run.id == run_id and _matches(run, search):
                found[run.number] = run
                if len(found) > search.limit:
                    break
        numbers, older = search.page_of(list(found), None)
        return RunPage([self._directory.record_of(found[number]) for number in numbers], older)

    def get(self, run: int | str) -> RunRecord:
        return self._directory.record_of(self._find(run))

    def statistics(self) -> QueueStatistics:
        oldest = next((run for run in self._table.runs.values() if run.state not in FINAL), None)
        age = None if oldest is None else trio.current_time() - oldest.accepted_at
        return queue_statistics(self._table.totals, age)

    def throughput(self, seconds: float) -> Throughput:
        epoch, finished = self._directory.epoch, self._table.finished
        times = [epoch + (run.finished_at or 0.0) for run in finished if run.state != DEAD]
        now = epoch + trio.current_time()
        return throughput_of(times, now - seconds, now, is_all=not self._table.has_expired_runs)

    def spending(self) -> Spending:
        return Spending(self._used("tokens"), self._used("usd") / NANO)

    def retry(self, run: int | str, classifier: Classifier) -> int:
        found = self._find(run)
        if self._is_closed():
            raise IntakeClosed(message="its ambient agent has stopped, and has no store")
        self._scheduler.retry(found, now := self._now())
        self._table.reopen(found)
        self._counters.accepted += found.size  # as with a store: the failure stays counted
        if found.state == INCOMING:
            like = attrs.evolve(found)
            self._scheduler.classify(found, like if classifier.classify(like) else None, now)
        self._changed()
        return found.number

    def discard(self, run: int | str) -> None:
        found = self._find(run)
        if found.state == DEAD:
            self._table.reopen(found)
        self._scheduler.discard(found, trio.current_time())
        self._counters.cancelled -= found.size  # its triggers were counted already, as failed

    def _find(self, run: int | str) -> RunState:
        runs = self._table.runs
        by_number = (each for each in runs.values() if each.number == run)
        if (found := runs.get(run) if isinstance(run, str) else next(by_number, None)) is None:
            raise not_found(run)
        return found

    def _used(self, measure: str) -> int:
        window = self._table.window(scope_of(measure, None))
        expired = bisect.bisect(window.entries, trio.current_time(), key=lambda e: e.expires_at)
        return window.used_from(window.entries[expired]) if expired < len(window.entries) else 0


def _matches(run: RunState, search: Search) -> bool:
    return (
        run.number < search.below
        and (search.status is None or run.state in search.states)
        and search.key in (None, run.key)
        and search.tenant in (None, run.tenant)
        and any(search.source in (None, each.source) for each in run.triggers)
        and any(search.trigger_id in (None, str(each.id)) for each in run.triggers)
    )
