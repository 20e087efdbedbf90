"""Look at the disk. Everything here blocks, and runs in a worker thread."""

import logging
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import trio

from ...errors import AmbientError
from .ledger import Version
from .selection import Selection

logger = logging.getLogger("trio_ambient.triggers.files")

Sightings = dict[str, Version | None]


class Tree:
    """The watched folder. What cannot be read is left out of the answers, not called deleted."""

    def __init__(self, root: Path, selection: Selection) -> None:
        self.root_was_deleted = False
        self._root = root
        self._selection = selection
        self._folders: set[str] = set()
        self._unreadable: set[str] = set()
        try:
            os.scandir(root).close()
            self._identity = root.stat()
            self.real_root = root.resolve()
        except OSError as error:
            hint = "; watch its folder, with its name as the pattern" if root.is_file() else ""
            raise AmbientError(
                "agent.ambient.watch_failed", f"cannot watch {str(root)!r}: {error.strerror}{hint}"
            ) from error

    def scan(self, known: Iterable[str]) -> Sightings:
        """Every wanted file, and ``None`` for each of the ``known`` paths that has gone."""
        found: Sightings = {}
        self._folders, unreadable, to_visit = set(), set(), [""]
        while to_visit:
            folder = to_visit.pop()
            self._folders.add(folder)
            try:
                to_visit += self._list(folder, found)
            except (FileNotFoundError, NotADirectoryError):
                pass  # gone since its parent was listed
            except OSError as error:
                unreadable.add(folder)
                if folder not in self._unreadable:
                    logger.warning("cannot read %r: %s", str(self._root / folder), error.strerror)
        self._unreadable = unreadable
        hidden = tuple(f"{folder}/" if folder else "" for folder in unreadable)
        for path in known:
            if path not in found and not path.startswith(hidden):
                found[path] = None
        self._check_root()
        return found

    def look_at(self, paths: Iterable[str]) -> Sightings:
        found: Sightings = {}
        for path in paths:
            trio.from_thread.check_cancelled()
            try:
                found[path] = self._version(path)
            except OSError:
                continue  # the next scan logs it
        self._check_root()
        return found

    def sort_hints(self, hints: Iterable[str]) -> tuple[list[str], bool]:
        """The wanted files among paths said to have changed, and whether a folder changed too."""
        files, folder_changed = [], False
        for path in hints:
            if path.rpartition("/")[0] not in self._folders or self._selection.ignores(path):
                continue
            if path in self._folders or os.path.isdir(self._root / path):  # noqa: PTH112 - never raises
                folder_changed = True
            elif self._selection.wants(path):
                files.append(path)
        return files, folder_changed

    def _list(self, folder: str, found: Sightings) -> list[str]:
        subfolders = []
        with os.scandir(self._root / folder) as entries:
            for entry in entries:
                trio.from_thread.check_cancelled()
                path = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_dir(follow_symlinks=False):
                    if not self._selection.ignores(path):
                        subfolders.append(path)
                elif self._selection.wants(path):
                    found[path] = self._version(path)
        return subfolders

    def _version(self, path: str) -> Version | None:
        location = f"{self._root}/{path}"
        try:
            status = entry = os.lstat(location)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISLNK(entry.st_mode):
            try:
                status = os.stat(location)  # noqa: PTH116 - a Path for each file slows a scan
            except OSError:
                return None  # a link that leads nowhere
        if not stat.S_ISREG(status.st_mode):
            return None
        changed_ns = max(status.st_ctime_ns, entry.st_ctime_ns)
        return Version(status.st_mtime_ns, changed_ns, status.st_size, status.st_ino)

    def _check_root(self) -> None:
        try:
            is_same = os.path.samestat(self._root.stat(), self._identity)
        except OSError:
            is_same = False
        if self.root_was_deleted or not is_same:
            raise AmbientError(
                "agent.ambient.watch_lost",
                f"the watched folder {str(self._root)!r} was deleted, moved or replaced",
            )
