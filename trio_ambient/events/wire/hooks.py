"""The cattrs converter that finds the hook for a field's type."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import attrs
import cattrs

from ..metadata import FinishReason
from . import leaves
from .leaves import FieldError, wrong_type

Hook = Callable[[Any], Any]
HookFinder = Callable[[Any], Hook]

_FINISH_REASONS = {reason.value: reason for reason in FinishReason}
_SCALARS = {str: leaves.string, bool: leaves.boolean, int: leaves.integer, float: leaves.number}


def hook_finders(
    class_writer: HookFinder, class_reader: HookFinder, write_bytes: Hook
) -> tuple[HookFinder, HookFinder]:
    """The functions from a type to its hook for writing, and to its hook for reading.

    Hooks take the value alone. They are called directly, never through the converter.
    """
    converter: Any = cattrs.BaseConverter()
    writer_of, reader_of = converter.get_unstructure_hook, converter.get_structure_hook

    for kind, check in _SCALARS.items():
        converter.register_unstructure_hook(kind, check)
        converter.register_structure_hook(kind, check)
    converter.register_unstructure_hook(bytes, write_bytes)
    converter.register_structure_hook(bytes, leaves.read_bytes)

    def rule(applies: Callable[[Any], bool], writer: HookFinder, reader: HookFinder) -> None:
        converter.register_unstructure_hook_factory(applies, writer)
        converter.register_structure_hook_factory(applies, reader)

    # Later rules win.
    rule(attrs.has, class_writer, class_reader)
    rule(lambda t: t is Any, lambda _: leaves.json_value, lambda _: lambda value: value)
    rule(_is_a(Mapping), lambda _: leaves.json_object, lambda _: leaves.parsed_object)
    rule(_is_a(tuple), lambda t: _each(writer_of(_inner(t))), lambda t: _each(reader_of(_inner(t))))
    rule(_is_a(frozenset), lambda _: _write_string_set, lambda _: _strings)
    # A class's own hook has dealt with None before it calls that of an optional field.
    rule(_is_a(UnionType), lambda t: writer_of(_inner(t)), lambda t: reader_of(_inner(t)))
    rule(lambda t: FinishReason in get_args(t), lambda _: leaves.string, lambda _: _finish_reason)
    return writer_of, reader_of


def _is_a(origin: Any) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) is origin


def _inner(kind: Any) -> Any:
    return next(arg for arg in get_args(kind) if arg is not NoneType)


def _each(hook: Hook) -> Callable[[Any], list[Any]]:
    def convert(items: Any) -> list[Any]:
        if not isinstance(items, (list, tuple)):
            raise wrong_type(items, "an array")
        done: list[Any] = []
        try:
            for item in items:
                done.append(hook(item))
        except FieldError as error:
            raise error.under(len(done)) from None
        return done

    return convert


_strings = _each(leaves.string)


def _write_string_set(items: frozenset[str]) -> list[str]:
    return sorted(_strings(tuple(items)))  # so that equal events are equal bytes


def _finish_reason(value: Any) -> FinishReason | str:
    text: str = leaves.string(value)
    return _FINISH_REASONS.get(text, text)
