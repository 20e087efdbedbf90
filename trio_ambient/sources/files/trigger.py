"""``FileWatchTrigger``: one trigger for each file that changes."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import trio

from ..._nursery import open_plain_nursery
from ...events import TriggerEvent
from ..delivery import Deliver
from ..source import EventSource
from .notifications import Notifications
from .selection import Selection
from .tracker import Change
from .tree import Tree
from .watch import Watch

# File times move in steps of up to 10 ms. Within one, two versions could look the same.
MIN_SETTLE_SECONDS = 0.02


class FileWatchTrigger(EventSource):
    """Emits one trigger for each matching file under ``path`` once it is quiet for ``settle``.

    Args:
        path: The folder to watch, with all below it. It must exist when the watch starts.
        pattern: Which files to report, such as ``*.md``, ``*.{jpg,png}`` or ``docs/**/*.md``.
        settle: For how many seconds a file must be unchanged before it is reported.
        existing: Also report the files that are already there.
        polling: Scan in place of listening, for file systems that send no notifications.
        ignore: Patterns for files and folders to leave out.
        ignore_temporary: Also leave out what editors, transfers and operating systems put
            beside documents, such as ``*.part`` and ``._*``.
        case_sensitive: Whether ``pattern`` and ``ignore`` tell ``a.pdf`` from ``A.PDF``.
        name: The triggers' source. By default ``files:<absolute path>``, then the pattern.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str = "*",
        *,
        settle: float = 0.5,
        existing: bool = False,
        polling: bool = False,
        ignore: Iterable[str] = (),
        ignore_temporary: bool = True,
        case_sensitive: bool = True,
        name: str | None = None,
    ) -> None:
        if path == "":  # most likely an unset variable, and `Path` would read it as "."
            raise ValueError("path is empty; use '.' for the current folder")
        if not 0 <= settle < inf:
            raise ValueError(f"settle must be 0 or more seconds, got {settle!r}")
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be one str such as '*.md', got {pattern!r}")
        self.path = Path(path).expanduser().absolute()
        self.pattern = pattern
        self._selection = Selection(
            pattern, ignore, ignore_temporary=ignore_temporary, case_sensitive=case_sensitive
        )
        self._settle = max(settle, MIN_SETTLE_SECONDS)
        self._existing = existing
        self._polling = polling
        pattern_suffix = "" if pattern == "*" else f"/{pattern}"
        self.name = f"files:{self.path}{pattern_suffix}" if name is None else name

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Watch until cancelled, which ends the watch's threads and forgets unsettled files."""
        tree = await trio.to_thread.run_sync(Tree, self.path, self._selection)
        notifications = Notifications(tree)
        watch = Watch(tree, notifications, self._settle)
        async with open_plain_nursery() as nursery:
            if not self._polling:
                # Listen before the first scan, or a change between the two would be missed.
                await nursery.start(notifications.listen)
            await watch.first_scan(report_existing=self._existing)
            task_status.started()
            await watch.follow(partial(self._deliver_change, deliver))

    async def _deliver_change(self, deliver: Deliver, change: Change) -> None:
        version = change.version
        payload: dict[str, Any] = {
            "event": change.event,
            "path": str(self.path / change.path),
            "size": version.size if version else None,
            "modified_at": _rfc_3339(version.modified_ns) if version else None,
        }
        if change.id is None:
            await deliver(TriggerEvent(self.name, payload))
        else:
            await deliver(TriggerEvent(self.name, payload, id=change.id))


def _rfc_3339(nanoseconds: int) -> str | None:
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    except OverflowError:  # anyone who can drop a file can date it past the year 9999
        return None
    return moment.isoformat()
