"""Read the disk. Everything here blocks, and runs in a worker thread."""

import logging
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import trio

from ...errors import AmbientError
from .selection import Download, Selection, download_marked_by
from .tracker import Version

logger = logging.getLogger("trio_ambient.triggers.files")

# In a Kubernetes volume, each name `a` is a link to `..data/a`. An update writes a new folder and
# points the link `..data` at it, so no notification names the files that changed.
_KUBERNETES_LINK = "..data"

Versions = dict[str, Version | None]


class Tree:
    """The watched folder. What cannot be read is left out of the answers, not called deleted."""

    def __init__(self, root: Path, selection: Selection, own_files: Iterable[Path]) -> None:
        self.root_was_deleted = False
        self.selection = selection
        self._root = root
        self._folders: set[str] = set()
        self._unreadable: set[str] = set()
        self._linked_folders: tuple[str, ...] = ()  # the links that were followed, each with a "/"
        self._downloads: dict[str, Download] = {}  # by the path of the file being downloaded
        try:
            os.scandir(root).close()
            self._identity = root.stat()
            self.real_root = root.resolve()
        except OSError as error:
            hint = "; watch its folder, with its name as the pattern" if root.is_file() else ""
            raise AmbientError(
                "agent.ambient.watch_failed", f"cannot watch {str(root)!r}: {error.strerror}{hint}"
            ) from error
        inside = (file for file in map(Path.resolve, own_files) if self.real_root in file.parents)
        self._own_files = {file.relative_to(self.real_root).as_posix() for file in inside}

    def open_for_writing(self) -> set[str]:
        """The files that a process is writing. Only Linux tells, and only of those we may inspect.

        A lease on the file would tell too, but closing a file drops this process's locks on it.
        """
        root, found = f"{self.real_root}/", set()
        for process in Path("/proc").glob("[0-9]*"):
            trio.from_thread.check_cancelled()
            with suppress(OSError), os.scandir(process / "fd") as descriptors:
                for link in descriptors:
                    with suppress(OSError):  # it has been closed meanwhile
                        target = os.readlink(link)  # noqa: PTH115 - a Path for each is slow
                        if target.startswith(root) and os.lstat(link).st_mode & stat.S_IWUSR:
                            found.add(target.removeprefix(root))
        return found

    def scan(self, known: Iterable[str]) -> Versions:
        """Every wanted file, and ``None`` for each of the ``known`` paths that has gone."""
        found: Versions = {}
        self._linked_folders, self._downloads = (), {}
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
        unknown = tuple(f"{folder}/" if folder else "" for folder in unreadable)
        for path in known:
            if path not in found and not path.startswith(unknown):
                found[path] = None
        self._check_root()
        return found

    def stat_files(self, paths: Iterable[str]) -> Versions:
        found: Versions = {}
        for path in paths:
            trio.from_thread.check_cancelled()
            try:
                found[path] = self._version(path)
            except OSError:
                continue  # unreadable, which the next scan will log
        self._check_root()
        return found

    def classify(self, notified: Iterable[str]) -> tuple[list[str], bool]:
        """The wanted files among paths said to have changed, and whether a folder changed too."""
        files: list[str] = []
        folder_changed = False
        for path in notified:
            folder, _, name = path.rpartition("/")
            if folder not in self._folders or path in self._own_files:
                continue
            files += filter(self.selection.wants, self._note_download(path))
            if self.selection.ignores(path) and name != _KUBERNETES_LINK:
                continue
            if path in self._folders or os.path.isdir(self._root / path):  # noqa: PTH112 - never raises
                folder_changed = True
            elif self.selection.wants(path):
                files.append(path)
        return files, folder_changed

    def _list(self, folder: str, found: Versions) -> list[str]:
        subfolders, files = [], []
        with os.scandir(self._root / folder) as entries:
            for entry in entries:
                trio.from_thread.check_cancelled()
                path = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_dir(follow_symlinks=False) or self._follow_link(entry, path):
                    if not self.selection.ignores(path):
                        subfolders.append(path)
                else:
                    self._note_download(path)
                    if self.selection.wants(path) and path not in self._own_files:
                        files.append(path)
        for path in files:  # only now is it known which of them are still being downloaded
            trio.from_thread.check_cancelled()
            found[path] = self._version(path)
        return subfolders

    def _follow_link(self, entry: os.DirEntry[str], path: str) -> bool:
        """Only Kubernetes' links to folders are followed, and none within one, so none can loop."""
        if not entry.is_symlink() or path.startswith(self._linked_folders):
            return False
        try:
            if Path(entry).readlink() != Path(_KUBERNETES_LINK, entry.name) or not entry.is_dir():
                return False
        except OSError:
            return False
        self._linked_folders += (f"{path}/",)
        return True

    def _note_download(self, path: str) -> set[str]:
        """If ``path`` marks a download, the paths that its file may have."""
        if not self.selection.ignore_temporary or not (download := download_marked_by(path)):
            return set()
        self._downloads.update(dict.fromkeys(download.targets, download))
        return download.targets

    def _is_downloading(self, path: str, size: int) -> bool:
        download = self._downloads.get(path)
        if download is None or (download.only_if_empty and size):
            return False
        return os.path.lexists(self._root / download.marker)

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
        if not stat.S_ISREG(status.st_mode) or self._is_downloading(path, status.st_size):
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
