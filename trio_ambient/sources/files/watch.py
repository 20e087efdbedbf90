"""One run of a watch: check notified paths, scan now and then, and report what has settled."""

import logging
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from math import inf
from typing import Any, TypeVar

import trio

from .notifications import Notifications
from .selection import Selection
from .tracker import SELECTION, Change, ChangeTracker
from .tree import Tree, Versions

logger = logging.getLogger("trio_ambient.triggers.files")

POLL_SECONDS = 0.25  # between scans where there are no notifications, so nothing to wait on
AFTER_NOTIFICATION_SECONDS = 2.0  # some get lost in a burst, so a scan follows them
IDLE_SECONDS = 30.0
REST_PER_SCAN = 10  # wait this many times a scan's CPU time, to use about a tenth of a core
FRESH_SECONDS = 0.05  # how old our last look at a file may be when we report it
BATCH = 64

T = TypeVar("T")


class Watch:
    def __init__(self, tree: Tree, notifications: Notifications, settle: float) -> None:
        self._tree = tree
        self._notifications = notifications
        self._settle = settle
        self._tracker = ChangeTracker(settle)
        self._clock = trio.lowlevel.current_clock()
        self._own_thread = trio.CapacityLimiter(1)  # a slow disk must not use up the shared ones
        self._scanned_at = self._rest = self._scan_after = 0.0
        self._being_written: set[str] = set()
        self._writers_listed_at, self._writers_rest = -inf, 0.0

    async def first_scan(
        self, stored: dict[str, Any], existing: bool, forgotten_before: datetime | None
    ) -> dict[str, Any]:
        """Compare the folder with what was stored, and give the entries to store now.

        Cancellation stops the scan between files.
        """
        return await self._in_thread(self._first_scan, stored, existing, forgotten_before)

    async def follow(self, report: Callable[[Change], Awaitable[None]]) -> None:
        """Report changes until cancelled."""
        while True:
            with trio.move_on_at(min(self._next_scan(), self._tracker.next_deadline())):
                await self._notifications.arrived.wait()
            if paths := self._notifications.take():
                await self._in_thread(self._check_notified, paths)
            if trio.current_time() >= self._next_scan():
                await self._in_thread(self._scan)
            await self._report_settled(report)

    async def _report_settled(self, report: Callable[[Change], Awaitable[None]]) -> None:
        now = trio.current_time()
        if candidates := self._tracker.settled(now, BATCH):
            await self._in_thread(self._check_settled, candidates)
            stale_at = trio.current_time() + FRESH_SECONDS
            for path in self._tracker.settled(now, BATCH):
                if path not in candidates or trio.current_time() > stale_at:
                    break  # a full queue held us up, and the file may be changing again
                await report(self._tracker.report(path))

    def _next_scan(self) -> float:
        return self._scanned_at + max(self._scan_after, self._rest)

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await trio.to_thread.run_sync(work, *args, limiter=self._own_thread)

    # The methods below run in a thread. The tracker needs no lock, since the only task that uses
    # it is waiting for that thread.

    def _check_notified(self, paths: set[str]) -> None:
        files, folder_changed = self._tree.classify(paths)
        self._stat_files(files)
        self._scan_after = min(
            self._scan_after, 0 if folder_changed else AFTER_NOTIFICATION_SECONDS
        )

    def _stat_files(self, paths: list[str]) -> None:
        self._observe(self._tree.stat_files(paths))

    def _scan(self) -> None:
        self._observe(self._timed_scan())

    def _first_scan(
        self, stored: dict[str, Any], existing: bool, forgotten_before: datetime | None
    ) -> dict[str, Any]:
        selection, earlier = self._tree.selection, stored.get(SELECTION)
        entries: dict[str, Any] = {}
        if earlier == selection.arguments:
            self._tracker.restore(stored, lambda path: True)
        elif earlier is not None:
            entries = dict.fromkeys(self._tracker.restore(stored, selection.covers))
        else:
            entries = dict.fromkeys(stored)  # left by a first start that was interrupted
        was_watched = (lambda path: False) if earlier is None else Selection(*earlier).covers
        found = self._timed_scan()
        old = _handled_before(found, forgotten_before) if earlier is None else set()
        entries |= self._tracker.adopt(
            found, lambda path: (existing and path not in old) or was_watched(path)
        )
        self._observe(found)
        if earlier != selection.arguments:
            entries[SELECTION] = selection.arguments
        return entries

    def _check_settled(self, paths: list[str]) -> None:
        """Writers are listed first, so that what one wrote just before it closed is seen."""
        now = self._clock.current_time()
        # Closing a file changes nothing that we are notified of, so we have to look again. A list
        # that was made while these files were settling names any writer that has only paused.
        all_open = self._being_written.issuperset(paths)
        if now - self._writers_listed_at > (self._writers_rest if all_open else self._settle):
            began = time.thread_time()
            self._being_written, self._writers_listed_at = self._tree.open_for_writing(), now
            self._writers_rest = max(POLL_SECONDS, (time.thread_time() - began) * REST_PER_SCAN)
        for path in self._being_written.intersection(paths):
            self._tracker.wait_for_writer(path, self._clock.current_time())
        self._stat_files(paths)

    def _timed_scan(self) -> Versions:
        began = time.thread_time()
        versions = self._tree.scan(self._tracker.paths())
        self._rest = (time.thread_time() - began) * REST_PER_SCAN
        self._scanned_at = self._clock.current_time()
        self._scan_after = IDLE_SECONDS if self._notifications.listening else POLL_SECONDS
        return versions

    def _observe(self, versions: Versions) -> None:
        now = self._clock.current_time()
        changed = [item for item in versions.items() if item[1] != self._tracker.last_seen(item[0])]
        changed.sort(key=lambda item: (item[1].modified_ns if item[1] else 0, item[0]))
        for path, version in changed:
            self._tracker.observe(path, version, now)


def _handled_before(found: Versions, moment: datetime | None) -> set[str]:
    """Release 0.2 stored only runs, so a watch that it ran has no record of its older files."""
    if moment is None:
        return set()
    limit = moment.timestamp() * 1e9
    if old := {path for path, version in found.items() if version and version.changed_ns < limit}:
        logger.warning(
            "%d files that last changed before %s are taken as handled, since this watch ran "
            "before its store kept track of files. To report them, give the watch a new `name`",
            *(len(old), f"{moment:%Y-%m-%d %H:%M:%S %Z}"),
        )
    return old
