"""Reads and writes the fields of an event's classes.

cattrs generates each class's hooks. This module adds the spellings, ``extra`` and the checks.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import cattrs
from cattrs.errors import ClassValidationError
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn_from_attrs, override

from ..content import Value, default_of
from . import leaves
from .leaves import FieldError, wrong_type

Tree = dict[str, Any]
Field = Any  # an attrs.Attribute

# Where ADK's spelling is not simply our name in camelCase. The first is the one written.
_SPELLINGS = {
    "avg_log_probs": ("avgLogprobs", "avg_logprobs", "avgLogProbs"),
    "citations": ("citations", "citationSources", "citation_sources"),
}


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


def spellings(name: str) -> tuple[str, ...]:
    """The keys that a field is read from. It is written under the first."""
    return (*_SPELLINGS.get(name, (camel(name),)), name)


def modelled_fields(cls: type[Value]) -> list[Field]:
    """Every field but ``extra``, whose entries are written beside the others."""
    return [field for field in attrs.fields(cls) if field.name != "extra"]


ReadHook = Callable[[Any, Any], Any]  # as in cattrs: the tree, and the type to make of it


def class_reader(
    cls: type[Value], converter: cattrs.BaseConverter, hook_of: Callable[[Field], ReadHook]
) -> ReadHook:
    """The hook that reads a ``cls``, from any spelling of its fields."""
    fields = modelled_fields(cls)
    hooks = {field.name: hook_of(field) for field in fields}
    overrides: dict[str, Any] = {
        name: override(rename=spellings(name)[0], struct_hook=hook) for name, hook in hooks.items()
    }
    structure = make_dict_structure_fn(cls, converter, **overrides)
    field_of = {key: field for field in fields for key in spellings(field.name)}
    usual_key = {key: spellings(field.name)[0] for key, field in field_of.items()}
    usual_keys = set(usual_key.values())
    nullable = {key for key, field in field_of.items() if default_of(field) is not attrs.NOTHING}

    def normalized(tree: Tree) -> Tree:
        """``tree`` in the usual spelling, without nulls, and with unknown keys under ``extra``."""
        known: Tree = {"extra": {}}
        for key, item in tree.items():
            if key not in usual_key:
                known["extra"][key] = item
            elif item is not None or key not in nullable:
                if usual_key[key] in known:  # spelled twice: the later wins, but both must be valid
                    check_each(tree, field_of[key])
                known[usual_key[key]] = item
        return known

    def check_each(tree: Tree, field: Field) -> None:
        for key in spellings(field.name):
            try:
                if key in tree and (tree[key] is not None or key not in nullable):
                    hooks[field.name](tree[key], field.type)
            except FieldError as error:
                raise error.under(key) from None

    def read(tree: Any, _: Any) -> Value:
        if type(tree) is not dict:
            raise wrong_type(tree, "an object")
        # What we wrote ourselves is already normal, and that is most of what is read.
        is_normal = usual_keys.issuperset(tree) and None not in tree.values()
        try:
            return structure(tree if is_normal else normalized(tree), cls)
        except ClassValidationError as errors:
            raise _first_bad_field(errors, tree) from None

    return read


def array_reader(item_type: Any, converter: cattrs.BaseConverter) -> ReadHook:
    """The hook that reads a list. The field's attrs converter makes a tuple or a set of that.

    It stops at the first bad item. cattrs's own would build an error for each, however many.
    """
    read_item = converter.get_structure_hook(item_type)

    def read(items: Any, _: Any) -> list[Any]:
        if not isinstance(items, list):
            raise wrong_type(items, "an array")
        values: list[Any] = []
        try:
            for item in items:
                values.append(read_item(item, item_type))
        except FieldError as error:
            raise error.under(len(values)) from None
        return values

    return read


def _first_bad_field(errors: ClassValidationError, tree: Tree) -> Exception:
    """Of all that cattrs found, the error that comes first in ``tree``, under the key it used."""
    of_fields, others = errors.group_exceptions()
    by_key = {key: error for error, note in of_fields for key in spellings(note.name)}
    # Nulls go last: if a field is spelled twice, the spelling that is null was ignored.
    for key in sorted(tree, key=lambda key: tree[key] is None):
        if isinstance(error := by_key.get(key), FieldError):
            return error.under(key)
    for key, error in by_key.items():
        return FieldError("is missing", key) if isinstance(error, KeyError) else error
    return others[0]


WriteHook = Callable[[Any], Any]

_ALWAYS_WRITTEN = {"author"}  # beside the fields that have no fixed default
_UNEQUAL_TO_ALL = object()


class _OnlyFalse:
    """Equal to ``False`` but not to 0, which must reach the field's hook and be refused."""

    __ne__ = staticmethod(partial(operator.is_not, False))


def class_writer(
    cls: type[Value], converter: cattrs.BaseConverter, hook_of: Callable[[Field], WriteHook]
) -> WriteHook:
    """The hook that writes a ``cls``, leaving out the fields that have their defaults."""
    fields = modelled_fields(cls)
    hooks = {field.name: hook_of(field) for field in fields}
    overrides: dict[str, Any] = {
        name: override(rename=spellings(name)[0], unstruct_hook=hook, omit_if_default=True)
        for name, hook in hooks.items()
    }
    compared = [field.evolve(default=_omitted_value(field), converter=None) for field in fields]
    unstructure = make_dict_unstructure_fn_from_attrs(compared, cls, converter, **overrides)
    omitted_if_empty = [spellings(f.name)[0] for f in fields if isinstance(default_of(f), Value)]
    reserved = {key for name in hooks for key in spellings(name)}

    def write(value: Any) -> Tree:
        if not isinstance(value, cls):
            raise wrong_type(value, cls.__name__)
        try:
            tree = unstructure(value)
        except Exception:
            # cattrs gives errors a path only when it reads. To find ours, try each field alone.
            for field in fields:
                if (item := getattr(value, field.name)) is not field.default:
                    _write_under(field.name, hooks[field.name], item)
            raise
        for key in omitted_if_empty:
            if not tree[key]:
                del tree[key]
        if value.extra:
            tree.update(_write_under("extra", leaves.json_object, value.extra))
            if clashes := reserved.intersection(value.extra):
                raise FieldError("is a field of the class itself", "extra", min(clashes))
        return tree

    return write


def array_writer(write_item: WriteHook) -> WriteHook:
    """The hook that writes a list or a tuple. cattrs's own would take a string for one."""

    def write(items: Any) -> list[Any]:
        if not isinstance(items, (list, tuple)):
            raise wrong_type(items, "an array")
        written: list[Any] = []
        try:
            for item in items:
                written.append(write_item(item))
        except FieldError as error:
            raise error.under(len(written)) from None
        return written

    return write


def _omitted_value(field: Field) -> object:
    """What cattrs compares a field with, to decide whether to leave it out.

    Every field gets one, because cattrs writes fields that have none first, out of their order.
    """
    default = default_of(field)
    if default is attrs.NOTHING or field.name in _ALWAYS_WRITTEN or isinstance(default, Value):
        return _UNEQUAL_TO_ALL
    return _OnlyFalse() if default is False else default


def _write_under(name: str, hook: WriteHook, item: Any) -> Any:
    try:
        return hook(item)
    except FieldError as error:
        raise error.under(name) from None
