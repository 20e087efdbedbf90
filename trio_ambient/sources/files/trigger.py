"""``FileWatchTrigger``: one trigger for each file that changes."""

import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import trio

from ..._nursery import open_plain_nursery
from ...events import TriggerEvent
from ...values import seconds
from ..cursor import NothingSeen
from ..delivery import Deliver
from ..source import EventSource
from ..storage import SeenItems, SourceStorage
from .notifications import Notifications
from .selection import Selection
from .tracker import SELECTION, Change
from .tree import Tree
from .watch import Watch

# File times move in steps of up to 10 ms. Within one, two versions could look the same.
MIN_SETTLE_SECONDS = 0.02


class FileWatchTrigger(EventSource):
    """Emits one trigger for each matching file under ``path`` once it is quiet for ``settle``.

    Only regular files and links to them count. Links to folders are not followed, except those of
    a Kubernetes volume. A change of permissions or owner is ``modified``, since it looks like a
    rewrite that kept the size and the time. So is every file of a restored backup.

    On Linux, a file that a process of the same user and container has open for writing is held
    back: a new one until it has been quiet for 60 s, and a known one for 60 s in all. A download
    that already has its final name, as those of Firefox and aria2 do, is absent until it ends.

    The system drops notifications under load, so the whole folder is also scanned: when a subfolder
    changes, within 2 s of a notification, and every 30 s (0.25 s with ``polling``). Scans use about
    a tenth of a core at most. Where notifications fail, the watch logs that and polls. Setting
    them up pauses the program briefly for thousands of folders. A subfolder that cannot be read
    is logged, and its files do not count as deleted.

    Args:
        path: The folder to watch, with all below it. It must exist when the watch starts.
        pattern: Which files to report, such as ``*.md``, ``*.{jpg,png}`` or ``docs/**/*.md``.
        settle: How long a file must be unchanged before it is reported; 0.02 s at least.
        existing: Also report the files that are there at the first start, oldest first. Without a
            store, every start is the first.
        polling: Scan in place of listening, for file systems that send no notifications.
        ignore: Patterns for files and folders to leave out.
        ignore_temporary: Also leave out what editors, transfers and operating systems put
            beside documents, such as ``*.part`` and ``._*``, unless ``pattern`` names them.
        case_sensitive: Whether ``pattern`` and ``ignore`` tell ``a.pdf`` from ``A.PDF``.
        name: The triggers' source. By default ``files:<absolute path>``, then the pattern.
            A store remembers what was reported under this name.
    """

    rerun_failed = False  # every replica that watches the folder delivers every change

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str = "*",
        *,
        settle: float | timedelta = 0.5,
        existing: bool = False,
        polling: bool = False,
        ignore: Iterable[str] = (),
        ignore_temporary: bool = True,
        case_sensitive: bool = True,
        name: str | None = None,
    ) -> None:
        if path == "":  # most likely an unset variable, and `Path` would read it as "."
            raise ValueError("path is empty; use '.' for the current folder")
        if not 0 <= (settle := seconds(settle, "settle")) < inf:
            raise ValueError(f"settle must be 0 or more seconds, got {settle!r}")
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be one str such as '*.md', got {pattern!r}")
        self.path = Path(path).expanduser().absolute()
        self.pattern = pattern
        self._selection = Selection(pattern, ignore, ignore_temporary, case_sensitive)
        self._settle = max(settle, MIN_SETTLE_SECONDS)
        self._existing = existing
        self._polling = polling
        pattern_suffix = "" if pattern == "*" else f"/{pattern}"
        self.name = f"files:{self.path}{pattern_suffix}" if name is None else name
        self._has_default_name = name is None
        self._storage: SourceStorage | None = None
        self._stores_files: Sequence[Path] = ()
        self._delivering = trio.Lock()

    def use_store(self, storage: SourceStorage) -> None:
        """Remember in ``storage`` what was reported, and leave its own files out."""
        self._storage, self._stores_files = storage, storage.files

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Watch until cancelled, which ends the watch's threads.

        With a store, the next run reports the files that were still settling.
        """
        storage, self._storage = self._storage, None
        seen = NothingSeen() if storage is None else storage.seen(self.name)
        # Asked first, so that the runs of a replica that has just made its first start don't count.
        forgotten_before = await seen.forgotten_before() if self._existing else None
        stored = await seen.read_all()
        if not stored and storage is not None and self._has_default_name:
            await seen.update(stored := await self._seen_under_last_pattern(storage))
        tree = await trio.to_thread.run_sync(Tree, self.path, self._selection, self._stores_files)
        notifications = Notifications(tree)
        watch = Watch(tree, notifications, self._settle)
        async with open_plain_nursery() as nursery:
            if not self._polling:
                # Listen before the first scan, or a change between the two would be missed.
                await nursery.start(notifications.listen)
            await seen.update(await watch.first_scan(stored, self._existing, forgotten_before))
            del stored
            task_status.started()
            await watch.follow(partial(self._deliver_change, deliver, seen))

    async def flush(self) -> None:
        """Wait for an accepted change to be remembered. Cancelling ends the wait."""
        async with self._delivering:
            pass

    async def _seen_under_last_pattern(self, storage: SourceStorage) -> dict[str, Any]:
        """The default name changes with the pattern, so the folder keeps a list of its watches."""
        watches = storage.seen(f"watches of {self.path}")
        numbers = await watches.read_all()
        await watches.update({self.name: len(numbers)})
        gone = numbers.keys() - {self.name, *storage.source_names}
        stored = await storage.seen(max(gone, key=numbers.__getitem__)).read_all() if gone else {}
        if (selection := stored.pop(SELECTION, None)) is None:
            return {}
        return stored | {SELECTION: selection}  # last, since it says that the rest is whole

    async def _deliver_change(self, deliver: Deliver, seen: SeenItems, change: Change) -> None:
        version = change.version
        payload: dict[str, Any] = {
            "event": change.event,
            "path": str(self.path / change.path),
            "size": version.size if version else None,
            "modified_at": _rfc_3339(version.modified_ns) if version else None,
        }
        async with self._delivering:
            await deliver(TriggerEvent(self.name, payload, id=change.id))
            await seen.update(change.entries)


def _rfc_3339(nanoseconds: int) -> str | None:
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    except OverflowError:  # anyone who can drop a file can date it past the year 9999
        return None
    return moment.isoformat()
