"""What has been reported of each file, and what is still settling. Pure: no clock, no I/O.

With a store, what was reported outlasts the process as these entries:

- ``file:<path>`` is the version that was last reported.
- ``replaced:<id>`` is the id of an earlier version, with a number that gives its age.
- ``selection`` has the watch's patterns. It is written last, so it shows that the rest is whole.
"""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import islice, takewhile
from math import inf
from typing import Any, Literal, NamedTuple

REMEMBERED_IDS = 50_000
WRITER_WAIT_SECONDS = 60.0  # a log or a database is never closed

SELECTION = "selection"
_FILE, _REPLACED = "file:", "replaced:"


class Version(NamedTuple):
    modified_ns: int
    changed_ns: int  # unlike the modification time, it cannot be set, and a rename moves it
    size: int
    inode: int


class Change(NamedTuple):
    event: Literal["created", "modified", "deleted"]
    path: str
    version: Version | None
    id: str
    entries: dict[str, Any]  # to store once it is delivered; `None` deletes one


class ChangeTracker:
    """A version of ``None`` means that there is no such file."""

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._reported: dict[str, Version] = {}
        self._settling: OrderedDict[str, tuple[Version | None, float]] = OrderedDict()
        self._replaced_ids: OrderedDict[str, int] = OrderedDict()
        self._open_since: dict[str, float] = {}

    def restore(self, entries: Mapping[str, Any], is_watched: Callable[[str], bool]) -> list[str]:
        """Take up what was stored. Gives the keys of the files that are no longer watched."""
        unwatched, replaced = [], []
        for key, value in entries.items():
            if key.startswith(_REPLACED):
                replaced.append((value, key.removeprefix(_REPLACED)))
            elif key.startswith(_FILE):
                if is_watched(path := key.removeprefix(_FILE)):
                    self._reported[path] = Version(*value)
                else:
                    unwatched.append(key)
        self._replaced_ids.update((id, age) for age, id in sorted(replaced))
        return unwatched

    def adopt(
        self, found: Mapping[str, Version | None], is_news: Callable[[str], bool]
    ) -> dict[str, Any]:
        """At the start, take the files that are no news as reported. Gives their entries."""
        entries = {}
        for path, version in found.items():
            if version is None or version == (known := self._reported.get(path)):
                continue
            # Some file systems number their inodes afresh each time they are mounted.
            if version == known._replace(inode=version.inode) if known else not is_news(path):
                self._reported[path] = entries[_FILE + path] = version
        return entries

    def paths(self) -> set[str]:
        return self._reported.keys() | self._settling.keys()

    def last_seen(self, path: str) -> Version | None:
        return self._settling[path][0] if path in self._settling else self._reported.get(path)

    def observe(self, path: str, version: Version | None, now: float) -> None:
        if version != self.last_seen(path):
            self._settling.pop(path, None)
            if path not in self._reported:  # an upload may take any time, so long as it advances
                self._open_since.pop(path, None)
            if version != self._reported.get(path):
                self._settling[path] = version, now + self._settle

    def wait_for_writer(self, path: str, now: float) -> None:
        """Let a file that is still open settle again, unless it has been open for too long."""
        if now - self._open_since.setdefault(path, now) < WRITER_WAIT_SECONDS:
            self._settling[path] = self._settling.pop(path)[0], now + self._settle

    def next_deadline(self) -> float:
        return next((deadline for _, deadline in self._settling.values()), inf)

    def settled(self, now: float, limit: int) -> list[str]:
        """The paths that were last seen to change at least ``settle`` ago, oldest first."""
        ready = takewhile(lambda path: self._settling[path][1] <= now, self._settling)
        return list(islice(ready, limit))

    def report(self, path: str) -> Change:
        version, _ = self._settling.pop(path)
        self._open_since.pop(path, None)
        entries: dict[str, Any] = {_FILE + path: version}
        if (previous := self._reported.pop(path, None)) is not None:
            previous_id = self._id_of(path, previous)
            age = next(reversed(self._replaced_ids.values()), 0) + 1
            self._replaced_ids[previous_id] = entries[_REPLACED + previous_id] = age
            while len(self._replaced_ids) > REMEMBERED_IDS:
                entries[_REPLACED + self._replaced_ids.popitem(last=False)[0]] = None
        if version is None:
            return Change("deleted", path, None, _digest(previous_id, "deleted"), entries)
        self._reported[path] = version
        event: Literal["created", "modified"] = "created" if previous is None else "modified"
        return Change(event, path, version, self._id_of(path, version), entries)

    def _id_of(self, path: str, version: Version) -> str:
        """The same in every replica. Stores keep ids across releases, so the recipe must stay."""
        id = _digest(path, *version)
        # A file whose folder is moved away and back has an earlier version again. Under the same
        # id, it would be dropped as a duplicate.
        while id in self._replaced_ids:
            id = _digest(id)
        return id


def _digest(*facts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, facts)))).hexdigest()[:32]
