"""Keeps a replay's values as they first were, whatever their classes do.

A field's default may be made afresh each time, as by ``uuid4``, so the journal keeps the first.
A deploy may add or remove a field, so an entry's arguments can also be compared field by field.
"""

import dataclasses
import hashlib
import json
import typing
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from ..queue.journal import ASK, DEFAULTS, DONE, FOLLOW_UP, Entry
from ..queue.payloads import BadPayload, as_kind, with_payload
from ..values import (
    NotAValue,
    as_data,
    classes_in,
    copied,
    held_by,
    is_model,
    structure,
    to_json,
)

if TYPE_CHECKING:
    from .run import Run

Path = tuple[Any, ...]  # the keys and indexes that lead into JSON data
Fields = Mapping[str, str]
_Paths = frozenset[str]

_MAX_PATHS = 200
_encode = json.JSONEncoder(sort_keys=True).encode


class _Field(NamedTuple):
    name: str
    keys: tuple[str, ...]  # those that it may have in JSON
    is_generated: bool  # its default comes from a function


def generates_defaults(kind: Any) -> bool:
    """Whether reading the same JSON as a ``kind`` may give different values."""
    classes = list(classes_in(kind))
    for each in classes:  # grows as we go
        if any(field.is_generated for field in _fields_of(each)):
            return True
        try:
            hints = _annotations_of(each)
        except NameError:
            return True
        classes += set().union(*map(classes_in, hints)).difference(classes)
    return False


async def keep_generated_defaults(run: "Run") -> None:
    """Give the payloads the defaults of the first attempt, committed before any code sees them."""
    entry = run._journal.entries.get(DEFAULTS)
    kept = [] if entry is None else json.loads(entry.value or "[]")
    submitted = run._attempt.run.triggers
    data = [copied(trigger.payload) for trigger in submitted]
    if kept:
        for path, default in kept:
            _set(data, path, default)
        filled, kind = map(with_payload, submitted, data), run._host.payload_type
        with suppress(BadPayload):  # a deploy has changed such a field's type
            run._triggers = tuple(as_kind(trigger, kind) for trigger in filled)
    if new := list(_generated([trigger.payload for trigger in run._triggers], data)):
        run._journal.put(Entry(DEFAULTS, DEFAULTS, status=DONE, value=to_json(kept + new)))
        await run._journal.commit()()


class FieldDigests:
    """A digest for each path of fields in some values, as ``.items.sku``, and one of the rest."""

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
        for key, part, name in sorted(_parts_of(value, data), key=itemgetter(0)):
            if name is None:
                data[key] = self._without_fields(part, data[key], path)
            else:
                text = _encode(self._without_fields(part, data.pop(key), below := f"{path}.{name}"))
                self._hashes[below].update(f"{text}\n".encode())
        return data


def are_alike(one: Fields | None, other: Fields | None) -> bool:
    """Whether they differ only in that one has more fields."""
    return bool(one and other and (one.items() <= other.items() or other.items() <= one.items()))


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


def _generated(value: object, data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The defaults that were made when ``data`` was read as ``value``, if they can be kept."""
    for field in _fields_in(value) if isinstance(data, dict) else ():
        was_read = field.name in getattr(value, "model_fields_set", ())
        if field.is_generated and not was_read and data.keys().isdisjoint(field.keys):
            with suppress(ValueError):
                written = as_data(default := getattr(value, field.name))
                # A model writes its secrets as asterisks.
                if not is_model(type(default)) or structure(written, type(default)) == default:
                    yield (*path, field.name), written
    for key, part, _ in _parts_of(value, data):
        yield from _generated(part, data[key], (*path, key))


def _parts_of(value: object, data: Any) -> list[tuple[Any, object, str | None]]:
    """What ``value`` holds, each with its key in ``data``, and its name if it is a field."""
    if isinstance(data, dict) and (fields := _fields_in(value)):
        keys = ((next((key for key in f.keys if key in data), None), f.name) for f in fields)
        return [(key, getattr(value, name), name) for key, name in keys if key is not None]
    if isinstance(data, dict | list | tuple) and len(items := _items_of(value)) == len(data):
        places = data if isinstance(data, dict) else range(len(data))
        return [(key, item, None) for key, item in zip(places, items, strict=True)]
    return []


def _items_of(value: object) -> Collection[object]:
    """Not a set's, whose order is not that of its JSON."""
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _set(data: Any, path: Path, value: object) -> None:
    for key in path[:-1]:
        data = data[key]
    data[path[-1]] = value


def _annotations_of(kind: Any) -> list[Any]:
    if is_model(kind):
        return [field.annotation for field in kind.model_fields.values()]
    has_fields = _fields_of(kind) or typing.is_typeddict(kind)
    return list(typing.get_type_hints(kind).values()) if has_fields else []


def _fields_in(value: object) -> tuple[_Field, ...]:
    kind: Any = type(value)
    return _fields_of(kind)


@lru_cache(maxsize=1024)
def _fields_of(kind: Any) -> tuple[_Field, ...]:
    return tuple(_field_of(kind, name) for name in held_by(kind))


def _field_of(kind: Any, name: str) -> _Field:
    keys = [name]
    if is_model(kind):
        field = kind.model_fields[name]
        aliases = (field.validation_alias, field.serialization_alias)
        keys[:0] = [alias for alias in aliases if isinstance(alias, str)]
        factory = field.default_factory
    elif attrs.has(kind):
        factory = getattr(attrs.fields_dict(kind)[name].default, "factory", None)
    else:
        factory = kind.__dataclass_fields__[name].default_factory
    is_generated = factory not in (None, dataclasses.MISSING, list, dict, set, tuple, frozenset)
    return _Field(name, tuple(keys), is_generated)
