"""Values: what payloads, results, steps and signals may be, and how they become JSON and back.

A value is JSON itself, an attrs class, a dataclass, a pydantic model, a date or a time, a
``timedelta``, a ``Decimal``, a ``UUID``, a ``Path``, an enum or a set, nested at will.

Writing goes by what an object is. Reading goes by an annotation, through cattrs, with its
coercions replaced: another spelling of the same value is accepted, and anything else is an error.
Messages name fields and types but never quote a value, which may be a secret.
"""

import collections.abc
import copy
import dataclasses
import inspect
import json
import math
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin
from uuid import UUID

import attrs
import cattrs
from cattrs.cols import is_mapping, list_structure_factory, mapping_structure_factory
from cattrs.gen.typeddicts import make_dict_structure_fn as typeddict_structure_factory

MAX_DEPTH = 200
"""Of what is written. It is far below Python's limit, so whatever is written can be read back."""

_MAX_PROBLEMS = 20
_Hook = Callable[[Any, Any], Any]

MAX_VALUE_BYTES = 2**20
"""Of a result, of a step's and of a signal's payload, as UTF-8."""


class NotAValue(ValueError):
    """Something cannot be written as JSON. The message says where it is, and its type."""


def to_json(value: object) -> str:
    """Compact JSON that can be encoded as UTF-8 and holds no NUL. Raises ``NotAValue``."""
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError):
        pass
    else:
        if not _is_too_deep(text):
            return _escape_surrogates(text)
    # The slow way also converts keys such as dates, and can say where a fault is.
    return _escape_surrogates(_encode(_as_data(value, "$", ())))


def checked_size(text: str, what: str) -> str:
    if 4 * len(text) > MAX_VALUE_BYTES and (size := len(text.encode())) > MAX_VALUE_BYTES:
        raise NotAValue(f"{what} has {size:,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
    return text


def canonical(value: object) -> str:
    """``to_json`` with sorted keys and sets, so that every process gives the same text."""
    return _escape_surrogates(_encode_sorted(_as_data(value, "$", ())))


def as_data(value: object) -> Any:
    """``value`` as it comes back from JSON. Raises ``NotAValue``."""
    return _decode(to_json(value))


def copied(value: Any) -> Any:
    """A copy that shares nothing changeable with ``value``, except objects such as locks."""
    try:
        return value if type(value) in _IMMUTABLE else _copy(value)
    except RecursionError:  # it contains itself
        return value


def fields_of(value: object) -> list[Any]:
    """What an attrs class, a dataclass or a pydantic model holds. Nothing, for any other object."""
    kind: Any = type(value)
    return [getattr(value, name, None) for name in held_by(kind)]


def from_json(text: str | bytes, kind: Any = Any) -> Any:
    """Parse ``text`` as a ``kind``. Raises a ``ValueError`` that names each field at fault."""
    text = (text if isinstance(text, str) else text.decode()).removeprefix("\ufeff")
    try:
        data = _decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return structure(data, kind)


def structure(data: Any, kind: Any) -> Any:
    """Like ``from_json``, for JSON that has been parsed. Keys that ``kind`` lacks are ignored."""
    if kind is Any:
        return data
    try:
        return _converter.structure(data, NoneType if kind is None else kind)
    except Exception as error:
        problems = list(dict.fromkeys(_problems(error, "$")))
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    raise ValueError("; ".join(problems))


def check_kind(kind: Any, what: str) -> None:
    """Raises ``TypeError`` now, for an annotation that nothing could be read as."""
    try:
        is_readable = _converter.get_structure_hook(kind) is not _unsupported
    except Exception as error:  # such as a `NameError`, for a field's annotation
        raise TypeError(f"{what} cannot be {kind!r}: {error}") from error
    if not is_readable or kind is bytes:
        raise TypeError(f"{what} must be a class that JSON can be read as, not {kind!r}")


def name_of(kind: Any) -> str:
    if _is_union(kind):
        return " | ".join(map(name_of, get_args(kind)))
    return getattr(kind, "__name__", None) or str(kind)


def classes_in(kind: Any) -> set[Any]:
    """All that an annotation is made of: ``list[A | B]`` has ``list``, ``A`` and ``B``."""
    if _is_literal(kind):
        return set(map(type, get_args(kind)))
    inner = (classes_in(each) for each in get_args(kind) if not isinstance(each, list))
    return (set() if _is_union(kind) else {get_origin(kind) or kind}).union(*inner)


def return_type(fn: Callable[..., Any]) -> Any:
    """What awaiting ``fn(...)`` gives, by its annotation. ``Any`` if that cannot be told."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    if not inspect.isroutine(fn):
        fn = type(fn).__call__
    function = getattr(fn, "__func__", fn)
    return _return_type_of(function) if inspect.isfunction(function) else Any


def seconds(duration: float | timedelta, what: str) -> float:
    """``duration`` in seconds. Its range is for the caller to check. ``what`` names it."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, not {type(duration).__name__}")
    if math.isnan(duration):
        raise ValueError(f"{what} must be seconds or a timedelta, not NaN")
    return float(duration)


def in_seconds(duration: float | timedelta) -> float:
    """Converts a ``timedelta``, and leaves anything else for the caller's own checks."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def in_seconds_if_any(duration: float | timedelta | None) -> float | None:
    return None if duration is None else in_seconds(duration)


@lru_cache(maxsize=1024)
def _return_type_of(function: Callable[..., Any]) -> Any:
    try:
        function = inspect.unwrap(function)
        if sys.version_info >= (3, 14):
            from annotationlib import Format, get_annotations

            annotations = get_annotations(function, format=Format.FORWARDREF)
        else:
            annotations = function.__annotations__
        # Only the return annotation: a parameter's may name what only a type checker imports.
        only_return = SimpleNamespace(__annotations__={"return": annotations["return"]})
        kind = typing.get_type_hints(only_return, function.__globals__)["return"]
    except Exception:  # evaluating an annotation can raise anything
        return Any
    if get_origin(kind) in (collections.abc.Awaitable, collections.abc.Coroutine):
        kind = (get_args(kind) or (Any,))[-1]
    return Any if isinstance(kind, TypeVar) else kind


# Writing.


def _simplify(value: Any) -> Any:
    """One step towards JSON, for what the ``json`` module does not know."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, UUID | PurePath) or (isinstance(value, Decimal) and value.is_finite()):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=canonical)
    if isinstance(value, Mapping):
        return dict(value)
    if is_model(type(value)):
        dump = partial(value.model_dump, by_alias=True, round_trip=True)
        return _with_sets_sorted(dump(mode="json"), dump(mode="python"))
    if _is_record(record := value.__class__) and not _is_resource(record):
        return {name: getattr(value, name) for name in _field_names(record)}
    raise TypeError


def _with_sets_sorted(data: Any, original: Any) -> Any:
    """Pydantic writes a set as a list, in an order that differs between processes."""
    if isinstance(data, list) and isinstance(original, set | frozenset):
        return sorted(data, key=canonical)
    if isinstance(data, list) and isinstance(original, list | tuple) and len(data) == len(original):
        return list(map(_with_sets_sorted, data, original))
    if isinstance(data, dict) and isinstance(original, dict) and len(data) == len(original):
        return dict(
            zip(data, map(_with_sets_sorted, data.values(), original.values()), strict=True)
        )
    return data


def _as_data(value: Any, path: str, parents: tuple[int, ...]) -> Any:
    """``value`` as plain JSON data. ``parents`` are the ids of the containers around it."""
    identity, kind = id(value), type(value).__name__
    try:
        while not isinstance(value, str | int | float | list | tuple | dict | None):
            value = _simplify(value)
        if not isinstance(value, str | list | tuple | dict):
            _encode(value)  # refuses NaN, infinity and an integer of thousands of digits
    except (TypeError, ValueError, RecursionError) as error:
        raise NotAValue(f"{path}: this {kind} cannot be written as JSON") from error
    if not isinstance(value, list | tuple | dict):
        return value
    if identity in parents:
        raise NotAValue(f"{path}: this {kind} contains itself")
    if len(parents) == MAX_DEPTH:
        raise NotAValue(f"{path[:60]}...: this {kind} is nested more than {MAX_DEPTH} deep")
    parents += (identity,)
    if not isinstance(value, dict):
        return [_as_data(item, f"{path}[{index}]", parents) for index, item in enumerate(value)]
    keys = [_as_key(key, path) for key in value]
    return {
        key: _as_data(item, _below(path, key), parents)
        for key, item in zip(keys, value.values(), strict=True)
    }


def _as_key(key: object, path: str) -> str:
    data = _as_data(key, f"a key of {path}", ())
    if isinstance(data, list | dict):
        raise NotAValue(f"a key of {path}: a {type(key).__name__} cannot be a key in JSON")
    return data if isinstance(data, str) else _encode(data)


def _below(path: str, key: object) -> str:
    is_plain = isinstance(key, str) and key.isidentifier() and len(key) <= 60
    return f"{path}.{key}" if is_plain else f"{path}[{repr(key)[:60]}]"


def _escape_surrogates(text: str) -> str:
    """Python's escape for a surrogate is also JSON's, and UTF-8 can hold everything else."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def _is_too_deep(text: str) -> bool:
    """Uses only operations on whole strings, since a loop would cost more than the encoding."""
    if len(text) <= MAX_DEPTH or text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    unescaped = text.encode(errors="ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # those outside strings
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
    return bool(brackets)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_encoder = partial(
    json.JSONEncoder, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_simplify
)
_encode = _encoder().encode
_encode_sorted = _encoder(sort_keys=True).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


# Copying.

_IMMUTABLE = frozenset({str, int, float, bool, NoneType, bytes, datetime, date, Decimal, UUID})


def _copy(value: Any) -> Any:
    kind: Any = type(value)
    if kind is dict or (kind is not list and isinstance(value, dict)):
        new = value.copy() if kind is dict else copy.copy(value)
        for key, item in value.items():
            if type(item) not in _IMMUTABLE:
                new[key] = _copy(item)
        return new
    if kind is list or kind is tuple:
        items = [item if type(item) in _IMMUTABLE else _copy(item) for item in value]
        return items if kind is list else tuple(items)
    if kind is set:
        return value.copy()
    if isinstance(value, tuple) and hasattr(kind, "_make"):  # a named one
        return kind._make(map(_copy, value))
    if not (names := held_by(kind)):
        return value
    new = copy.copy(value)
    for name in names:
        if type(item := getattr(value, name, None)) not in _IMMUTABLE:
            object.__setattr__(new, name, _copy(item))  # it may be frozen
    return new


# The kinds of classes.


@lru_cache(maxsize=1024)
def held_by(kind: Any) -> tuple[str, ...]:
    if is_model(kind):
        return tuple(kind.model_fields)
    return _field_names(kind) if _is_record(kind) and not _is_resource(kind) else ()


@lru_cache(maxsize=1024)
def _is_resource(record: Any) -> bool:
    """It has an identity and private fields, as Trio's events and channels do."""
    fields = attrs.fields(record) if attrs.has(record) else dataclasses.fields(record)
    return record.__eq__ is object.__eq__ and any(each.name.startswith("_") for each in fields)


def is_model(kind: Any) -> bool:
    pydantic = sys.modules.get("pydantic.main")  # whoever has a model has imported it
    return pydantic is not None and _is_subclass(kind, pydantic.BaseModel)


def _is_record(kind: Any) -> bool:
    kind = get_origin(kind) or kind
    return isinstance(kind, type) and (attrs.has(kind) or dataclasses.is_dataclass(kind))


def _is_literal(kind: Any) -> bool:
    return get_origin(kind) is Literal


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (typing.Union, UnionType)


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


@lru_cache(maxsize=1024)
def _field_names(record: Any) -> tuple[str, ...]:
    fields = attrs.fields(record) if attrs.has(record) else dataclasses.fields(record)
    return tuple(field.name for field in fields if field.init)


@lru_cache(maxsize=1024)
def _literal_fields(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(get_origin(kind) or kind) if _is_record(kind) else {}
    return {name: hint for name, hint in hints.items() if _is_literal(hint)}


# Reading.

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_JSON_NAMES = {
    **{NoneType: "null", bool: "true or false", str: "text", list: "an array", dict: "an object"},
    **dict.fromkeys([int, float], "a number"),
}
_COLLECTIONS: dict[Any, Any] = {
    **{each: each for each in (list, tuple, set, frozenset)},
    **dict.fromkeys([collections.abc.Sequence, collections.abc.MutableSequence], list),
    **dict.fromkeys([collections.abc.Collection, collections.abc.Iterable], list),
    **dict.fromkeys([collections.abc.Set, collections.abc.MutableSet], set),
}


def _expect(kind: type, data: Any) -> Any:
    if not isinstance(data, kind):
        found = _JSON_NAMES.get(type(data), type(data).__name__)
        raise ValueError(f"expected {_JSON_NAMES[kind]}, not {found}")
    return data


def _only_from(shape: type, hook: _Hook) -> _Hook:
    """By itself, cattrs would take text for a list of its letters."""
    return lambda data, kind: hook(_expect(shape, data), kind)


def _decimal(data: Any, kind: Any = Decimal) -> Decimal:
    if type(data) not in (int, float, str) or not _NUMBER.fullmatch(text := str(data).strip()):
        raise ValueError("expected a number")
    return Decimal(text)


def _integer(data: Any, kind: Any) -> int:
    if type(data) is int:
        return data
    number = _decimal(data)
    # A large float has lost digits, and making an integer of very long text takes very long.
    is_too_large = abs(data) > 2**53 if type(data) is float else number.adjusted() > 1000
    if is_too_large or number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def _float(data: Any, kind: Any = float) -> float:
    if not math.isfinite(number := data if type(data) is float else float(_decimal(data))):
        raise ValueError("expected a finite number")
    return number


def _parsed(parse: Callable[[str], object], expected: str) -> _Hook:
    def hook(data: Any, kind: Any) -> object:
        if isinstance(data, str):
            with suppress(ValueError):
                return parse(data.strip().upper())
        raise ValueError(f"expected {expected}")

    return hook


def _choice(data: Any, kind: Any) -> Any:
    """For enums and literals. Python's own comparison would take ``true`` for 1."""
    options = get_args(kind) or list(kind)
    written = [_as_data(option, "$", ()) for option in options]
    for option, its_data in zip(options, written, strict=True):
        if its_data == data and isinstance(its_data, bool) == isinstance(data, bool):
            return option
    for option, its_data in zip(options, written, strict=True):
        if isinstance(its_data, int | float) and _encode(its_data) == data:
            return option
    raise ValueError(f"expected one of {', '.join(map(to_json, written))}")


def _or_choice(hook: _Hook) -> _Hook:
    """cattrs gives an enum that is also a ``str`` or an ``int`` to the hook of that class."""
    return lambda data, kind: (_choice if _is_subclass(kind, Enum) else hook)(data, kind)


def _collection_factory(kind: Any) -> _Hook:
    make, arguments = _COLLECTIONS[get_origin(kind) or kind], get_args(kind)
    if make is tuple and arguments and arguments[-1] is not ...:
        return _only_from(list, _fixed_tuple)
    as_list = list.__class_getitem__(arguments[0] if arguments else Any)
    items = list_structure_factory(typing.cast(Any, as_list), _converter)
    return _only_from(list, lambda data, _: make(items(data, as_list)))


def _fixed_tuple(data: list[Any], kind: Any) -> tuple[Any, ...]:
    if len(data) != len(kinds := get_args(kind)):
        raise ValueError(f"expected {len(kinds)} items, not {len(data)}")
    items, errors = [], []
    for index, (item, its_kind) in enumerate(zip(data, kinds, strict=True)):
        try:
            items.append(_converter.structure(item, its_kind))
        except Exception as error:
            error.add_note(cattrs.IterableValidationNote(f"item {index}", index, its_kind))
            errors.append(error)
    if errors:
        raise cattrs.IterableValidationError("in a tuple", errors, kind)
    return tuple(items)


def _union(data: Any, kind: Any) -> Any:
    """The member that fits best: one that changes nothing, or else one that uses the most keys."""
    if data is None and NoneType in get_args(kind):
        return None
    members = [each for each in get_args(kind) if each is not NoneType]
    members = [each for each in members if _has_tags_of(each, data)] or members
    if len(members) == 1:
        return _converter.structure(data, members[0])
    fits, errors = [], []
    for member in members:
        try:
            fits.append(_converter.structure(data, member))
        except Exception as error:
            errors.append(error)
    if not fits:
        raise ExceptionGroup("no member of the union fits", errors)
    if len(fits) == 1:
        return fits[0]
    scores = [_closeness(fit, data) for fit in fits]
    best = [fit for fit, score in zip(fits, scores, strict=True) if score == max(scores)]
    classes = [type(fit) for fit in best if _is_record(type(fit)) or is_model(type(fit))]
    if len(classes) > 1:
        names = " and ".join(each.__name__ for each in classes)
        raise ValueError(f"fits {names} alike: give them a Literal field that tells them apart")
    return best[0]


def _has_tags_of(member: Any, data: Any) -> bool:
    """Saves trying every member at every level of a tree, which would take exponential time."""
    try:
        for name, literal in _literal_fields(member).items():
            if isinstance(data, dict) and name in data:
                _choice(data[name], literal)
    except ValueError:
        return False
    return True


def _closeness(value: object, data: Any) -> tuple[bool, int]:
    written = _as_data(value, "$", ())
    are_objects = isinstance(written, dict) and isinstance(data, dict)
    return canonical(written) == canonical(data), len(written.keys() & data) if are_objects else 0


def _model(data: Any, kind: Any) -> Any:
    # As JSON, since a strict model takes text for a date only from JSON.
    return kind.model_validate_json(to_json(data), by_alias=True, by_name=True)


def _unsupported(data: Any, kind: Any) -> NoReturn:
    raise ValueError(f"{getattr(kind, '__name__', kind)} cannot be read from JSON")


def _problems(error: BaseException, path: str) -> Iterator[str]:
    if isinstance(error, cattrs.ClassValidationError | cattrs.IterableValidationError):
        located, others = error.group_exceptions()
        for each, note in located:
            is_field = isinstance(note, cattrs.AttributeValidationNote)
            below = _below(path, getattr(note, "name" if is_field else "index"))
            yield from [f"{below}: missing"] if type(each) is KeyError else _problems(each, below)
        for each in others:
            yield from _problems(each, path)
    elif isinstance(error, ExceptionGroup):
        for each in error.exceptions:
            yield from _problems(each, path)
    elif type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
        for found in error.errors():
            yield f"{path}{''.join(_below('', part) for part in found['loc'])}: {found['msg']}"
    elif isinstance(error, RecursionError):
        yield "the JSON is nested too deeply for this class"
    else:  # from a hook above, or a class's own validator
        yield f"{path}: {error.args[0] if error.args else type(error).__name__}"


_converter = cattrs.Converter(structure_fallback_factory=lambda kind: _unsupported)


def _register_hooks(converter: cattrs.Converter) -> None:
    by_class: dict[type, _Hook] = {
        NoneType: lambda data, kind: _expect(NoneType, data),
        bool: lambda data, kind: _expect(bool, data),
        str: lambda data, kind: _expect(str, data),
        int: _integer,
        float: _float,
        Decimal: _decimal,
        timedelta: lambda data, kind: timedelta(seconds=_float(data)),
        # Only ISO 8601, since 03/04/2027 is March to some and April to others.
        datetime: _parsed(datetime.fromisoformat, "a time such as 2027-01-31T09:30:00Z"),
        date: _parsed(date.fromisoformat, "a date such as 2027-01-31"),
        time: _parsed(time.fromisoformat, "a time of day such as 09:30:00"),
        UUID: _parsed(UUID, "a UUID"),
        **{each: lambda data, kind: kind(_expect(str, data)) for each in (PurePath, Path)},
        Enum: _choice,
        bytes: _unsupported,
    }
    for each, hook in by_class.items():
        converter.register_structure_hook(each, _or_choice(hook))

    hook_if, factory_if = (
        converter.register_structure_hook_func,
        converter.register_structure_hook_factory,
    )
    hook_if(lambda kind: kind is object or isinstance(kind, TypeVar), lambda data, kind: data)
    hook_if(_is_literal, _choice)
    hook_if(_is_union, _union)
    hook_if(is_model, _model)
    # cattrs would hand the NewType itself to the hook of its base.
    hook_if(
        lambda kind: isinstance(kind, typing.NewType),
        lambda data, kind: converter.structure(data, kind.__supertype__),
    )
    factory_if(lambda kind: (get_origin(kind) or kind) in _COLLECTIONS, _collection_factory)
    factory_if(
        is_mapping, lambda kind: _only_from(dict, mapping_structure_factory(kind, converter))
    )
    factory_if(
        typing.is_typeddict,
        lambda kind: _only_from(dict, typeddict_structure_factory(kind, converter)),
    )
    factory_if(
        _is_record, lambda kind: _only_from(dict, converter.gen_structure_attrs_fromdict(kind))
    )


_register_hooks(_converter)
