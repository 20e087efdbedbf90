"""The hooks for one attrs class: to a JSON object, and back. This is the hot path."""

from collections.abc import Callable
from typing import Any

import attrs

from ..value import Value, default_of
from . import leaves
from .hooks import Hook
from .leaves import FieldError, wrong_type

Tree = dict[str, Any]
Field = Any  # an attrs.Attribute

_ALWAYS_WRITTEN = {"author"}  # beside the fields that have no fixed default
# Where ADK's spelling is not simply our name in camelCase. The first is the one written.
_SPELLINGS = {
    "avg_log_probs": ("avgLogprobs", "avg_logprobs", "avgLogProbs"),
    "citations": ("citations", "citationSources", "citation_sources"),
}
# For these hooks, a value of exactly this type needs no call.
_AS_IS: dict[Hook, type] = {leaves.string: str, leaves.boolean: bool, leaves.parsed_object: dict}
_new, _set = object.__new__, object.__setattr__

# Writing looks at every field, and most hold their default. Like cattrs, we generate a straight
# run of tests, which takes a fraction of the time of a loop.
_WRITER = """
def write(value):
    if not isinstance(value, cls):
        raise wrong_type(value, cls.__name__)
    tree = {{}}
    try:{steps}
        if value.extra:
            name = "extra"
            tree.update(checked_extra(value.extra))
    except FieldError as error:
        raise error.under(name) from None
    return tree
"""
_STEP = """
        if (item := value.{name}) is not {name}_default:
            if type(item) is not {name}_as_is:
                name = {name!r}
                item = {name}_hook(item)
            if {keep_empty} or item:
                tree[{key!r}] = item"""


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


def spellings(name: str) -> tuple[str, ...]:
    """The keys that a field is read from. It is written under the first."""
    return (*_SPELLINGS.get(name, (camel(name),)), name)


def modelled_fields(cls: type[Value]) -> list[Field]:
    return [field for field in attrs.fields(cls) if field.name != "extra"]


def class_writer(cls: type[Value], hook_of: Callable[[Field], Hook]) -> Hook:
    taken = {key for field in modelled_fields(cls) for key in spellings(field.name)}

    def checked_extra(extra: Any) -> Any:
        if clashes := taken.intersection(leaves.json_object(extra)):
            raise FieldError("is a field of the class itself", min(clashes))
        return extra

    scope: dict[str, Any] = {
        "cls": cls,
        "checked_extra": checked_extra,
        "wrong_type": wrong_type,
        "FieldError": FieldError,
    }
    steps = ""
    for field in modelled_fields(cls):
        name, hook = field.name, hook_of(field)
        default = attrs.NOTHING if name in _ALWAYS_WRITTEN else default_of(field)
        scope[f"{name}_default"] = default
        scope[f"{name}_as_is"] = _AS_IS.get(hook)
        scope[f"{name}_hook"] = hook
        keep_empty = default is None or default is attrs.NOTHING
        steps += _STEP.format(name=name, key=spellings(name)[0], keep_empty=keep_empty)
    exec(compile(_WRITER.format(steps=steps), f"<write {cls.__name__}>", "exec"), scope)
    write: Hook = scope["write"]
    return write


def class_reader(cls: type[Value], hook_of: Callable[[Field], Hook]) -> Hook:
    plan: dict[str, tuple[str, type | None, Hook, bool]] = {}
    defaults, factories = {}, []
    for field in modelled_fields(cls):
        hook = _chain(hook_of(field), field.converter) if field.converter else hook_of(field)
        nullable = default_of(field) is not attrs.NOTHING
        for key in spellings(field.name):
            plan[key] = (field.name, _AS_IS.get(hook), hook, nullable)
        if factory := _factory_of(field):
            factories.append((field.name, factory))
        else:
            defaults[field.name] = field.default

    def read(tree: Any) -> Value:
        if type(tree) is not dict:
            raise wrong_type(tree, "an object")
        fields = defaults.copy()
        fields["extra"] = extra = {}
        try:
            for key, item in tree.items():
                if (step := plan.get(key)) is None:
                    extra[key] = item
                    continue
                name, as_is, hook, nullable = step
                if type(item) is as_is:
                    fields[name] = item
                elif item is not None or not nullable:
                    fields[name] = hook(item)
        except FieldError as error:
            raise error.under(key) from None
        for name, factory in factories:
            if name not in fields:
                fields[name] = factory()
        value = _new(cls)  # __init__ would only copy the fields once more
        _set(value, "__dict__", fields)
        return value

    return read


def _chain(first: Hook, second: Hook) -> Hook:
    return lambda value: second(first(value))


def _factory_of(field: Field) -> Callable[[], Any] | None:
    """What to call when a field is absent, unless it has a plain default."""

    def missing() -> None:
        raise FieldError("is missing", camel(field.name))

    return missing if field.default is attrs.NOTHING else getattr(field.default, "factory", None)
