"""A tool's arguments as a form that is made from its JSON Schema, and the form as arguments.

A field that was not touched keeps its exact value, so showing a call cannot change it.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from .formats import as_json, visible
from .page import parse_json
from .schemas import part, resolved, without_null

_MAX_FIELDS = 200
_MAX_DEPTH = 4
_MAX_CHOICES = 200
_ABSENT: Any = object()
_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:30:00Z",
    "time": "09:30:00",
    "duration": "PT1H30M",
    "uri": "https://example.com",
}


class Field(NamedTuple):
    """``path`` leads to it through nested objects. With none, it holds all the arguments."""

    path: tuple[str, ...]
    kind: Literal["text", "number", "choice", "json"]
    value: Any
    schema: Mapping[str, Any]
    is_required: bool = True
    is_nullable: bool = False

    @property
    def label(self) -> str:
        return ".".join(self.path) or "Arguments"

    @property
    def text(self) -> str:
        """What the field holds until someone edits it."""
        if self.value is _ABSENT or (self.value is None and self.kind in ("text", "number")):
            return ""
        return self.value if self.kind == "text" else _json_text(self.value)

    @property
    def choices(self) -> list[tuple[str, str]]:
        """Each one's text, and what the person reads."""
        values = _choices_in(self.schema)
        values += [None] * (self.is_nullable and None not in values)
        found = [(_json_text(v), v if isinstance(v, str) else _json_text(v)) for v in values]
        return found if self.is_required else [("", "(left out)"), *found]

    @property
    def hint(self) -> str:
        kind = str(self.schema.get("format") or self.schema.get("type") or "")
        words = ["JSON" if self.kind == "json" else "" if self.kind == "choice" else kind]
        words += [f"such as {_EXAMPLES[kind]}"] if kind in _EXAMPLES else []
        for keyword, bound in (("minimum", "at least"), ("maximum", "at most")):
            words += [f"{bound} {self.schema[keyword]}"] if keyword in self.schema else []
        if self.is_nullable and self.kind in ("text", "number"):
            words.append("empty for null")
        return ", ".join(filter(None, words))

    def is_named_in(self, error: str) -> bool:
        """A fault starts with its path, which for a missing field is that of the outer object."""
        starts = [rf"{re.escape(self.label)}(\.\S+)?: "]
        if self.path:
            *outer, name = self.path
            starts.append(re.escape(f"{'.'.join(outer) or 'args'}: {name!r} is a required"))
        return any(re.search(f"(^| ){start}", error) for start in starts)

    async def read(self, text: str) -> Any:
        if not text and self.is_nullable and self.kind in ("text", "number"):
            return None
        if self.kind == "text" and (text or self.is_required):
            return text
        return await parse_json(text, f"{self.label}: it") if text.strip() else _ABSENT


def fields_of(schema: Mapping[str, Any], args: Mapping[str, Any]) -> list[Field]:
    found = list(_fields_in(schema, resolved(schema, schema), args, ()))
    is_described = isinstance(resolved(schema, schema).get("properties"), dict)
    return found if is_described and len(found) <= _MAX_FIELDS else [Field((), "json", args, {})]


async def edited_args(
    fields: list[Field], args: Mapping[str, Any], form: Mapping[str, str]
) -> dict[str, Any] | None:
    """All the arguments, or ``None`` if no field was changed. ``arg0`` is the first field."""
    whole: dict[str, Any] = {"args": copy.deepcopy(args)}
    for index, field in enumerate(fields):
        if (text := form.get(f"arg{index}", field.text)) == field.text:
            continue
        *outer, name = ("args", *field.path)
        parent = whole
        for key in outer:
            parent = parent[key]
        if (value := await field.read(text)) is _ABSENT:
            parent.pop(name, None)
        else:
            parent[name] = value
    if not isinstance(edited := whole.get("args"), dict):
        raise ValueError("The arguments must be a JSON object")
    return None if as_json(edited) == as_json(args) else edited


def _fields_in(
    root: Mapping[str, Any],
    schema: Mapping[str, Any],
    args: Mapping[str, Any],
    path: tuple[str, ...],
) -> Iterator[Field]:
    properties, required = part(schema, "properties", dict), part(schema, "required", list)
    for name in dict.fromkeys([*properties, *args]):
        inner, is_nullable = without_null(root, properties.get(name))
        value = args.get(name, _ABSENT)
        if isinstance(value, dict) and inner.get("properties") and len(path) < _MAX_DEPTH:
            yield from _fields_in(root, inner, value, (*path, name))
        else:
            kind = _kind(inner, _ABSENT if value is None and is_nullable else value, is_nullable)
            yield Field((*path, name), kind, value, inner, name in required, is_nullable)


def _kind(
    schema: Mapping[str, Any], value: Any, is_nullable: bool
) -> Literal["text", "number", "choice", "json"]:
    """A value that a plain field would alter or blur, such as one with a CR, is shown as JSON."""
    is_absent, choices = value is _ABSENT, list(map(_json_text, _choices_in(schema)))
    if 0 < len(choices) <= _MAX_CHOICES and (is_absent or _json_text(value) in choices):
        return "choice"
    if schema.get("type") in ("integer", "number") and (is_absent or type(value) in (int, float)):
        return "number"
    is_plain = isinstance(value, str) and visible(value) == value and "\r" not in value
    is_like_null = value == "" and is_nullable
    if schema.get("type") == "string" and (is_absent or (is_plain and not is_like_null)):
        return "text"
    return "json"


def _choices_in(schema: Mapping[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return [True, False] if schema.get("type") == "boolean" else list(part(schema, "enum", list))


def _json_text(value: object) -> str:
    return visible(as_json(value))
