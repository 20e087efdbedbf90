"""What has been reported of each file, and what is still settling. Pure: no clock, no I/O."""

import hashlib
import os
from collections import OrderedDict
from itertools import islice, takewhile
from math import inf
from typing import Literal, NamedTuple

REMEMBERED_IDS = 50_000


class Version(NamedTuple):
    modified_ns: int
    changed_ns: int  # unlike the modification time, it cannot be set, and a rename moves it
    size: int
    inode: int


class Change(NamedTuple):
    event: Literal["created", "modified", "deleted"]
    path: str
    version: Version | None
    id: str | None  # `None` if the trigger should get a new, random id


class ChangeTracker:
    """A version of ``None`` means that there is no such file."""

    def __init__(self, settle: float, existing: dict[str, Version]) -> None:
        self._settle = settle
        self._reported = existing
        self._settling: OrderedDict[str, tuple[Version | None, float]] = OrderedDict()
        self._replaced_ids: OrderedDict[str, None] = OrderedDict()

    def paths(self) -> set[str]:
        return self._reported.keys() | self._settling.keys()

    def last_seen(self, path: str) -> Version | None:
        return self._settling[path][0] if path in self._settling else self._reported.get(path)

    def observe(self, path: str, version: Version | None, now: float) -> None:
        if version != self.last_seen(path):
            self._settling.pop(path, None)
            if version != self._reported.get(path):
                self._settling[path] = version, now + self._settle

    def next_deadline(self) -> float:
        return next((deadline for _, deadline in self._settling.values()), inf)

    def settled(self, now: float, limit: int) -> list[str]:
        """The paths that were last seen to change at least ``settle`` ago, oldest first."""
        ready = takewhile(lambda path: self._settling[path][1] <= now, self._settling)
        return list(islice(ready, limit))

    def report(self, path: str) -> Change:
        version, _ = self._settling.pop(path)
        previous = self._reported.pop(path, None)
        if previous is not None:
            self._replaced_ids[_id_of(path, previous)] = None
            if len(self._replaced_ids) > REMEMBERED_IDS:
                self._replaced_ids.popitem(last=False)
        if version is None:
            return Change("deleted", path, None, None)
        self._reported[path] = version
        # A file whose folder is moved away and back has the same version, and so the same id, as
        # before. That id would be dropped as a duplicate, so it gets a random one.
        id = _id_of(path, version)
        event: Literal["created", "modified"] = "created" if previous is None else "modified"
        return Change(event, path, version, None if id in self._replaced_ids else id)


def _id_of(path: str, version: Version) -> str:
    """Stores keep these ids across releases, so the recipe must not change."""
    text = "\0".join([path, *map(str, version)])
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
