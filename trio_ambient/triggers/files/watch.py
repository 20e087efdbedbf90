"""One run of a watch: look where hints point, scan now and then, and report what has settled."""

import time
from collections.abc import Awaitable, Callable

import trio

from .hints import Hints
from .ledger import Change, Ledger
from .tree import Sightings, Tree

POLL_SECONDS = 0.25  # between scans when there are no hints to go by
AFTER_HINTS_SECONDS = 2.0  # hints get lost when there are many, so a scan follows them
IDLE_SECONDS = 30.0
REST_PER_SCAN = 10  # a big tree is scanned less often, to keep to a tenth of a core
FRESH_SECONDS = 0.05  # how old our last look at a file may be when we report it
BATCH = 64


class Watch:
    def __init__(self, tree: Tree, hints: Hints, settle: float) -> None:
        self._tree = tree
        self._hints = hints
        self._settle = settle
        self._ledger = Ledger(settle, {})
        self._clock = trio.lowlevel.current_clock()
        self._own_thread = trio.CapacityLimiter(1)  # a slow disk must not use up the shared ones
        self._scanned_at = self._rest = self._scan_after = 0.0

    async def take_stock(self, *, report_existing: bool) -> None:
        """Note the files that are already there. Cancellation stops the scan between files."""
        await self._in_thread(self._scan if report_existing else self._scan_silently)

    async def follow(self, report: Callable[[Change], Awaitable[None]]) -> None:
        """Report changes until cancelled. What is still settling then is forgotten."""
        while True:
            with trio.move_on_at(min(self._next_scan(), self._ledger.next_deadline())):
                await self._hints.arrived.wait()
            if hints := self._hints.take():
                await self._in_thread(self._follow_hints, hints)
            if trio.current_time() >= self._next_scan():
                await self._in_thread(self._scan)
            await self._report_settled(report)

    async def _report_settled(self, report: Callable[[Change], Awaitable[None]]) -> None:
        now = trio.current_time()
        if candidates := self._ledger.settled(now, BATCH):
            await self._in_thread(self._look_at, candidates)
            stale_at = trio.current_time() + FRESH_SECONDS
            for path in self._ledger.settled(now, BATCH):
                if path not in candidates or trio.current_time() > stale_at:
                    break  # a full queue held us up, and the file may be changing again
                await report(self._ledger.report(path))

    def _next_scan(self) -> float:
        return self._scanned_at + max(self._scan_after, self._rest)

    async def _in_thread(self, work: Callable[..., None], *args: object) -> None:
        await trio.to_thread.run_sync(work, *args, limiter=self._own_thread)

    # The rest runs in a thread, while the only task that uses the ledger waits for it.

    def _follow_hints(self, hints: set[str]) -> None:
        files, folder_changed = self._tree.sort_hints(hints)
        self._look_at(files)
        self._scan_after = min(self._scan_after, 0 if folder_changed else AFTER_HINTS_SECONDS)

    def _look_at(self, paths: list[str]) -> None:
        self._observe(self._tree.look_at(paths))

    def _scan(self) -> None:
        self._observe(self._timed_scan())

    def _scan_silently(self) -> None:
        files = {path: version for path, version in self._timed_scan().items() if version}
        self._ledger = Ledger(self._settle, files)

    def _timed_scan(self) -> Sightings:
        began = time.thread_time()
        sightings = self._tree.scan(self._ledger.paths())
        self._rest = (time.thread_time() - began) * REST_PER_SCAN
        self._scanned_at = self._clock.current_time()
        self._scan_after = IDLE_SECONDS if self._hints.listening else POLL_SECONDS
        return sightings

    def _observe(self, sightings: Sightings) -> None:
        now = self._clock.current_time()
        news = [item for item in sightings.items() if item[1] != self._ledger.last_seen(item[0])]
        news.sort(key=lambda item: (item[1].modified_ns if item[1] else 0, item[0]))
        for path, version in news:
            self._ledger.observe(path, version, now)
