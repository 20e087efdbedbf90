"""The native form: events to JSON trees and back. The other dialects override its steps."""

import base64
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, ClassVar, get_args, get_origin

import attrs
import cattrs

from ..content import Value
from ..event import Event
from ..metadata import FinishReason
from . import leaves
from .fields import (
    Field,
    ReadHook,
    Tree,
    WriteHook,
    array_reader,
    array_writer,
    class_reader,
    class_writer,
)
from .leaves import LAST_MILLI, SECONDS_BELOW, wrong_type

_FINISH_REASONS = {reason.value: reason for reason in FinishReason}
_SCALARS = {str: leaves.string, bool: leaves.boolean, int: leaves.integer, float: leaves.number}


class Codec:
    """Both directions check every type, so that whatever was written can be read."""

    bytes_alphabet: ClassVar[bytes] = b"+/"

    def __init__(self) -> None:
        self.converter = cattrs.Converter()
        self._register_hooks(self.converter)
        self._write_event: Callable[[Event], Tree] = self.converter.get_unstructure_hook(Event)
        self._read_event: Callable[[Any, Any], Event] = self.converter.get_structure_hook(Event)

    def write(self, event: Event) -> Tree:
        return self._write_event(event)

    def read(self, tree: Any) -> Event:
        return self._read_event(tree, Event)

    def write_time(self, value: Any) -> float:
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        millis = leaves.millis(leaves.integer(value))
        # `read_time` takes a small number for seconds, so a time this early is written as seconds.
        return millis / 1000 if millis and millis < SECONDS_BELOW else millis

    def read_time(self, value: Any, _: Any) -> int:
        """Seconds or milliseconds, told apart by their size."""
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        return leaves.millis(value, 1000 if leaves.number(value) < SECONDS_BELOW else 1)

    def write_bytes(self, value: Any) -> str:
        if not isinstance(value, bytes):
            raise wrong_type(value, "bytes")
        return base64.b64encode(value, self.bytes_alphabet).decode()

    def writer(self, cls: type[Value]) -> WriteHook:
        """The hook that turns a ``cls`` into a tree."""

        def hook_of(field: Field) -> WriteHook:
            is_time = "millis" in field.metadata
            return self.write_time if is_time else self.converter.get_unstructure_hook(field.type)

        return class_writer(cls, self.converter, hook_of)

    def reader(self, cls: type[Value]) -> ReadHook:
        """The hook that turns a tree into a ``cls``."""

        def hook_of(field: Field) -> ReadHook:
            is_time = "millis" in field.metadata
            return self.read_time if is_time else self.converter.get_structure_hook(field.type)

        return class_reader(cls, self.converter, hook_of)

    def _register_hooks(self, converter: cattrs.Converter) -> None:
        """Replace cattrs's defaults, which coerce: they would read ``"false"`` as true."""
        for kind, check in _SCALARS.items():
            converter.register_unstructure_hook(kind, check)
            converter.register_structure_hook(kind, check)
        converter.register_unstructure_hook(bytes, self.write_bytes)
        converter.register_structure_hook(bytes, leaves.read_bytes)

        # Where two of these rules match a type, the later one wins.
        write_with = converter.register_unstructure_hook_factory
        read_with = converter.register_structure_hook_factory
        write_with(attrs.has, self.writer)
        read_with(attrs.has, self.reader)
        write_with(_is_any, lambda _: leaves.json_value)
        read_with(_is_any, lambda _: _unchanged)
        write_with(_is_a(Mapping), lambda _: leaves.json_object)
        read_with(_is_a(Mapping), lambda _: leaves.parsed_object)
        write_with(_is_a(tuple), lambda t: array_writer(converter.get_unstructure_hook(_inner(t))))
        read_with(_is_a(tuple), lambda t: array_reader(_inner(t), converter))
        write_with(_is_a(frozenset), lambda _: _write_string_set)
        read_with(_is_a(frozenset), lambda t: array_reader(_inner(t), converter))
        # `X | None` needs only the hook of X, because a field that is None is left out.
        write_with(_is_a(UnionType), lambda t: converter.get_unstructure_hook(_inner(t)))
        read_with(_is_a(UnionType), lambda t: converter.get_structure_hook(_inner(t)))
        write_with(_is_finish_reason, lambda _: leaves.string)
        read_with(_is_finish_reason, lambda _: _read_finish_reason)


def _is_any(kind: Any) -> bool:
    return kind is Any


def _is_a(origin: Any) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) is origin


def _is_finish_reason(kind: Any) -> bool:
    return FinishReason in get_args(kind)


def _inner(kind: Any) -> Any:
    """The ``X`` of ``X | None`` or ``tuple[X, ...]``."""
    return next(arg for arg in get_args(kind) if arg is not NoneType)


def _unchanged(value: Any, _: Any) -> Any:
    return value


_write_strings = array_writer(leaves.string)


def _write_string_set(items: frozenset[str]) -> list[str]:
    return sorted(_write_strings(tuple(items)))  # so that equal events are equal bytes


def _read_finish_reason(value: Any, _: Any) -> FinishReason | str:
    text: str = leaves.string(value)
    return _FINISH_REASONS.get(text, text)
