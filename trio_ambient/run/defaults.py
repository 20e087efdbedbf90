"""Keeps the defaults that classes generate, such as a new ``UUID``, the same in every replay.

The same JSON is read twice. Whatever differs between the two was generated, and the journal keeps
it. A default that is the same each time, such as a key from the environment, is never stored.
"""

import dataclasses
import json
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple

import attrs

from ..queue.journal import DEFAULTS, DONE, Entry
from ..values import as_data, is_model, structure, to_json
from .journal import Journal

_PLAIN_FACTORIES = (None, dataclasses.MISSING, list, dict, set, tuple, frozenset)
_A_MOMENT = timedelta(seconds=5)


class _Field(NamedTuple):
    name: str
    factory: Callable[[], object] | None  # of a default that may vary
    is_shown: bool  # one that is kept out of the `repr` may be a secret


class _Place(NamedTuple):
    path: str
    value: object
    may_vary: bool
    assign: Callable[[object], object]


def generates_defaults(kind: Any) -> bool:
    """Whether reading the same JSON as a ``kind`` may give different values."""
    try:
        return _generates_defaults(kind)
    except (NameError, TypeError):  # an annotation that cannot be evaluated, or hashed
        return True


def keep_defaults(journal: Journal, name: str, value: object, twin: object) -> bool:
    """Give ``value`` the defaults that it had before. ``twin`` was read from the same JSON.

    Says whether there are new ones, which are saved with the next commit.
    """
    entry = journal.entries.get(key := f"{DEFAULTS} {name}")
    kept = {} if entry is None else json.loads(entry.value or "{}")
    count = len(kept)
    for place in _places(value, twin, "", set()):
        with suppress(ValueError):  # it is no value, or a deploy has changed its type
            if place.path in kept:
                place.assign(structure(kept[place.path], type(place.value)))
            elif place.may_vary and _is_read_back(place.value):
                kept[place.path] = place.value
    if are_new := len(kept) > count:
        journal.put(Entry(key, DEFAULTS, status=DONE, value=to_json(kept)))
    return are_new


def _places(value: Any, twin: Any, path: str, seen: set[int]) -> Iterator[_Place]:
    """All that could be assigned in ``value``, except what has such places of its own."""
    if value is twin or type(value) is not type(twin) or id(value) in seen:
        return
    seen.add(id(value))
    kind: Any = type(value)
    parts: list[tuple[object, object, object, Callable[[], object] | None]] = []
    assign: Any = getattr(value, "__setitem__", None)
    if fields := _fields_of(kind):
        assign = partial(object.__setattr__, value)  # it may be frozen, or have validators
        parts = [
            (name, getattr(value, name, None), getattr(twin, name, None), factory)
            for name, factory, is_shown in fields
            if is_shown
        ]
    elif isinstance(value, dict) and value.keys() == twin.keys():
        parts = [(key, item, twin[key], None) for key, item in value.items()]
    elif isinstance(value, list | tuple) and len(value) == len(twin):
        parts = [(index, item, twin[index], None) for index, item in enumerate(value)]
    for key, part, its_twin, factory in parts:
        below, its_kind = f"{path}/{key!r}", typing.cast(Any, type(part))
        if isinstance(part, dict | list | tuple) or _fields_of(its_kind):
            yield from _places(part, its_twin, below, seen)
        elif assign is not None:
            may_vary = _differ(part, its_twin) or _is_present_time(part, factory)
            yield _Place(below, part, may_vary, partial(assign, key))


def _is_read_back(value: object) -> bool:
    return bool(structure(as_data(value), type(value)) == value)


def _differ(one: object, other: object) -> bool:
    return one is not other and (one != other) is True  # an array's `!=` gives an array


def _is_present_time(value: object, factory: Callable[[], Any] | None) -> bool:
    """Such as today's date, which differs only in a later attempt."""
    if factory is not None and isinstance(value, date):
        with suppress(TypeError):  # the factory takes arguments, or gives something else
            return bool(abs(factory() - value) < _A_MOMENT)
    return False


@lru_cache(maxsize=1024)
def _generates_defaults(kind: Any) -> bool:
    found = [kind]
    for each in found:  # grows as we go
        inner = [*typing.get_args(each), getattr(each, "__supertype__", None)]
        if isinstance(cls := typing.get_origin(each) or each, type):
            if any(field.factory for field in _fields_of(typing.cast(Any, cls))):
                return True
            inner += _annotations_of(cls)
        found += [hint for hint in inner if hint not in found]
    return False


def _annotations_of(kind: Any) -> list[Any]:
    if is_model(kind):
        return [field.annotation for field in kind.model_fields.values()]
    has_fields = _fields_of(kind) or typing.is_typeddict(kind)
    return list(typing.get_type_hints(kind).values()) if has_fields else []


@lru_cache(maxsize=1024)
def _fields_of(kind: Any) -> list[_Field]:
    if attrs.has(kind):
        found = [(f.name, getattr(f.default, "factory", None), f.repr) for f in attrs.fields(kind)]
    elif models := getattr(kind, "__pydantic_fields__", None):
        found = [(name, field.default_factory, field.repr) for name, field in models.items()]
    elif dataclasses.is_dataclass(kind):
        found = [(f.name, f.default_factory, f.repr) for f in dataclasses.fields(kind)]
    else:
        found = []
    return [
        _Field(name, None if made in _PLAIN_FACTORIES else made, bool(shown))
        for name, made, shown in found
    ]
