"""The operating system's notifications of which paths have changed.

It drops events under load and misses files in brand-new folders, so a notification only says where
to look.
"""

import logging
import os
from pathlib import Path

import trio
from watchfiles import Change

# Not `awatch`, which holds one of Trio's 40 shared threads for as long as it watches.
from watchfiles._rust_notify import RustNotify

from .tree import Tree

logger = logging.getLogger("trio_ambient.triggers.files")

MAX_PATHS = 10_000
STEP_MS = 25  # watchfiles has no call that blocks: it looks for changes and for a stop this often
NATIVE_POLL_MS = 1000  # for the poller that watchfiles starts where there is no inotify


class Notifications:
    def __init__(self, tree: Tree) -> None:
        self.listening = False
        self.arrived = trio.Event()
        self._tree = tree
        self._paths: set[str] = set()

    def take(self) -> set[str]:
        paths, self._paths, self.arrived = self._paths, set(), trio.Event()
        return paths

    async def listen(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Gather notifications until cancelled. If the system has none, log that and return."""
        own_thread = trio.CapacityLimiter(1)
        root = self._tree.real_root
        try:
            with await trio.to_thread.run_sync(_open, root, limiter=own_thread) as notifier:
                self.listening = True
                task_status.started()
                while True:
                    self._add(
                        await trio.to_thread.run_sync(self._wait, notifier, limiter=own_thread)
                    )
        except (OSError, RuntimeError, UnicodeError) as error:
            # No inotify, no instances or watches left, or a name that is not UTF-8.
            logger.warning("polling %r, as notifications failed: %r", str(root), error)
        if not self.listening:
            task_status.started()
        self.listening = False
        self._add({""})  # asks for a full scan, since notifications may have been lost

    def _wait(self, notifier: RustNotify) -> set[str]:
        changes = notifier.watch(STEP_MS, STEP_MS, 0, _StopIfCancelled())
        trio.from_thread.check_cancelled()
        if isinstance(changes, str):
            return set()
        root = str(self._tree.real_root)
        # A folder that is deleted and made again may get the same inode, and then a scan could
        # not tell that the notifications are for a folder that has gone.
        if (Change.deleted, root) in changes:
            self._tree.root_was_deleted = True
        return {path.removeprefix(root).replace(os.sep, "/").lstrip("/") for _, path in changes}

    def _add(self, paths: set[str]) -> None:
        self._paths |= paths
        if len(self._paths) > MAX_PATHS:
            self._paths = {""}  # the folder itself, which asks for a full scan
        self.arrived.set()


class _StopIfCancelled:
    def is_set(self) -> bool:
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            return True  # raised again as soon as the native call has returned
        return False


def _open(root: Path) -> RustNotify:
    debug = force_polling = False
    recursive = ignore_permission_denied = True
    notifier = RustNotify(
        [str(root)], debug, force_polling, NATIVE_POLL_MS, recursive, ignore_permission_denied
    )
    # Our own polling is better than that poller: it skips ignored folders, and rests longer
    # after scanning a big tree.
    if "PollWatcher" in repr(notifier):
        notifier.close()
        raise OSError("this system has no file notifications")
    return notifier
