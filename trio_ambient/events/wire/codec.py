"""The native form: events to JSON trees and back. The other dialects override its steps."""

import base64
from collections.abc import Callable
from itertools import compress
from operator import is_not, itemgetter
from typing import Any, ClassVar

import attrs

from ..event import Event
from ..value import Value, default_of
from . import leaves
from .hooks import Hook, hook_finders
from .leaves import LAST_MILLI, SECONDS_BELOW, FieldError, wrong_type

Tree = dict[str, Any]

_ALWAYS_WRITTEN = {"author"}  # beside the fields that have no fixed default
# Where ADK's spelling is not simply our name in camelCase. The first is the one written.
_SPELLINGS = {
    "avg_log_probs": ("avgLogprobs", "avg_logprobs", "avgLogProbs"),
    "citations": ("citations", "citationSources", "citation_sources"),
}
# For these hooks, a value of exactly this type needs no call.
_AS_IS: dict[Hook, type] = {leaves.string: str, leaves.boolean: bool, leaves.parsed_object: dict}
_new, _set = object.__new__, object.__setattr__


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


def spellings(name: str) -> tuple[str, ...]:
    """The keys that a field is read from. It is written under the first."""
    return (*_SPELLINGS.get(name, (camel(name),)), name)


def modelled_fields(cls: type[Value]) -> list["attrs.Attribute[Any]"]:
    return [field for field in attrs.fields(cls) if field.name != "extra"]


class Codec:
    """Both directions check every type, so that whatever was written can be read."""

    bytes_alphabet: ClassVar[bytes] = b"+/"

    def __init__(self) -> None:
        self._writer_of, self._reader_of = hook_finders(self.writer, self.reader, self.write_bytes)
        self._write_event: Callable[[Event], Tree] = self._writer_of(Event)
        self._read_event: Callable[[Any], Event] = self._reader_of(Event)

    def write(self, event: Event) -> Tree:
        return self._write_event(event)

    def read(self, tree: Any) -> Event:
        return self._read_event(tree)

    def write_time(self, value: Any) -> float:
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        millis = leaves.millis(leaves.integer(value))
        # The reader takes a small number for seconds, so give it seconds.
        return millis / 1000 if millis and millis < SECONDS_BELOW else millis

    def read_time(self, value: Any) -> int:
        """Seconds or milliseconds, told apart by their size."""
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        return leaves.millis(value, 1000 if leaves.number(value) < SECONDS_BELOW else 1)

    def write_bytes(self, value: Any) -> str:
        if not isinstance(value, bytes):
            raise wrong_type(value, "bytes")
        return base64.b64encode(value, self.bytes_alphabet).decode()

    def writer(self, cls: type[Value]) -> Hook:
        """The hook that turns a ``cls`` into a tree."""
        names, defaults, plan = [], [], {}
        for field in modelled_fields(cls):
            default = attrs.NOTHING if field.name in _ALWAYS_WRITTEN else default_of(field)
            hook = self.write_time if "millis" in field.metadata else self._writer_of(field.type)
            keep_empty = default is None or default is attrs.NOTHING
            plan[field.name] = (spellings(field.name)[0], _AS_IS.get(hook), hook, keep_empty)
            names.append(field.name)
            defaults.append(default)
        taken = {key for name in names for key in spellings(name)}
        values_of = itemgetter(*names, "extra")

        def write(value: Any) -> Tree:
            if not isinstance(value, cls):
                raise wrong_type(value, cls.__name__)
            tree = {}
            fields = value.__dict__
            try:
                # Most fields hold their default, and this skips them without running bytecode.
                for name in compress(names, map(is_not, values_of(fields), defaults)):
                    key, as_is, hook, keep_empty = plan[name]
                    item = fields[name]
                    if type(item) is not as_is:
                        item = hook(item)
                    if item or keep_empty:
                        tree[key] = item
                if extra := fields["extra"]:
                    name = "extra"
                    if clashes := taken.intersection(leaves.json_object(extra)):
                        raise FieldError("is a field of the class itself", min(clashes))
                    tree.update(extra)
            except FieldError as error:
                raise error.under(name) from None
            return tree

        return write

    def reader(self, cls: type[Value]) -> Hook:
        """The hook that turns a tree into a ``cls``, whose slow ``__init__`` it goes around."""
        plan: dict[str, tuple[str, type | None, Hook, bool]] = {}
        defaults, factories = {}, []
        for field in modelled_fields(cls):
            hook = self.read_time if "millis" in field.metadata else self._reader_of(field.type)
            if field.converter is not None:
                hook = _chain(hook, field.converter)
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
                    if key not in plan:
                        extra[key] = item
                        continue
                    name, as_is, hook, nullable = plan[key]
                    if type(item) is as_is:
                        fields[name] = item
                    elif item is not None or not nullable:
                        fields[name] = hook(item)
            except FieldError as error:
                raise error.under(key) from None
            for name, factory in factories:
                if name not in fields:
                    fields[name] = factory()
            value = _new(cls)
            _set(value, "__dict__", fields)
            return value

        return read


def _chain(first: Hook, second: Any) -> Hook:
    return lambda value: second(first(value))


def _factory_of(field: "attrs.Attribute[Any]") -> Callable[[], Any] | None:
    """What to call when a field is absent, unless it has a plain default."""

    def missing() -> None:
        raise FieldError("is missing", camel(field.name))

    return missing if field.default is attrs.NOTHING else getattr(field.default, "factory", None)
