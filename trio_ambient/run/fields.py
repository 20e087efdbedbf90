"""Compares an entry's arguments field by field, since a deploy may add fields or remove some."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ..queue.journal import ASK, FOLLOW_UP, Entry
from ..values import NotAValue, as_data, held_by, is_model

Fields = Mapping[str, str]
_Paths = frozenset[str]

_MAX_PATHS = 200
_encode = json.JSONEncoder(sort_keys=True).encode


class FieldDigests:
    """A digest of each field of the classes in some values, and one of the rest."""

    def __init__(self, *values: object) -> None:
        self._hashes = defaultdict[str, Any](partial(hashlib.blake2s, digest_size=6))
        for value in values:
            self.add(value)

    def add(self, value: object) -> None:
        """What is no value, such as a client, is not compared."""
        try:
            text = _encode(value)  # plain JSON has no fields, and this is much faster
        except (TypeError, ValueError, RecursionError):
            try:
                text = _encode(self._without_fields(value, as_data(value), ""))
            except NotAValue:
                text = "?"
        self._hashes[""].update(f"{text}\n".encode())

    def result(self) -> Fields | None:
        if not 1 < len(self._hashes) <= _MAX_PATHS:
            return None
        return {path: its.hexdigest() for path, its in self._hashes.items()}

    def _without_fields(self, value: object, data: Any, path: str) -> Any:
        """``data``, which is ``value`` as JSON, with each instance's class for its fields."""
        kind: Any = type(value)
        if isinstance(data, dict) and (names := held_by(kind)):
            for name in names:
                if (key := _key_of(kind, name)) in data:
                    below = f"{path}/{kind.__name__}.{name}"
                    text = _encode(self._without_fields(getattr(value, name), data.pop(key), below))
                    self._hashes[below].update(f"{text}\n".encode())
            return [kind.__name__, data]
        if isinstance(data, dict | list) and len(items := _items_of(value)) == len(data):
            keys: Iterable[Any] = data if isinstance(data, dict) else range(len(data))
            for place, item in sorted(zip(keys, items, strict=True)):
                data[place] = self._without_fields(item, data[place], path)
        return data


def are_alike(one: Fields | None, other: Fields | None) -> bool:
    """Whether they differ only in that one has more fields."""
    return bool(one and other and (one.items() < other.items() or other.items() < one.items()))


class EarlierContents:
    """Finds the entries that have no name, a question or a follow-up, by their fields."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_paths = defaultdict[_Paths, list[Entry]](list)
        self._indexes: dict[tuple[_Paths, _Paths], dict[object, list[str]]] = {}
        for entry in entries:
            if entry.fields and entry.kind in (ASK, FOLLOW_UP):
                self._by_paths[frozenset(entry.fields)].append(entry)

    def digests_like(self, fields: Fields) -> Iterator[str]:
        """Of those that were recorded with more fields or fewer, and are otherwise the same."""
        own = frozenset(fields)
        for paths in self._by_paths:
            if paths < own or own < paths:
                yield from self._index(paths, own & paths).get(_only(own & paths, fields), ())

    def _index(self, paths: _Paths, common: _Paths) -> dict[object, list[str]]:
        if (index := self._indexes.get((paths, common))) is None:
            index = self._indexes[paths, common] = {}
            for entry in {each.digest: each for each in self._by_paths[paths]}.values():
                index.setdefault(_only(common, entry.fields or {}), []).append(entry.digest)
        return index


def _only(paths: _Paths, fields: Fields) -> object:
    return frozenset((path, fields[path]) for path in paths)


def _items_of(value: object) -> Collection[object]:
    """Not a set's, whose order is not that of its JSON."""
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _key_of(kind: Any, name: str) -> str:
    return (kind.model_fields[name].serialization_alias or name) if is_model(kind) else name
