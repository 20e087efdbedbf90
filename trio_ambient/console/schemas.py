"""Reading a tool's JSON Schema, as far as pages need to."""

from collections.abc import Mapping
from typing import Any


def with_defaults(root: Mapping[str, Any], schema: object, value: Any) -> Any:
    """``value``, with the default of each field that it leaves out."""
    inner, _ = without_null(root, schema)
    if isinstance(value, list):
        return [with_defaults(root, inner.get("items"), each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {name: resolved(root, it) for name, it in part(inner, "properties", dict).items()}
    filled = {name: with_defaults(root, fields.get(name), each) for name, each in value.items()}
    for name, field in fields.items():
        if "default" in field:
            filled.setdefault(name, field["default"])
    return filled


def without_null(root: Mapping[str, Any], schema: object) -> tuple[Mapping[str, Any], bool]:
    """``X | None`` as ``X``, and whether it was that."""
    outer = resolved(root, schema)
    options = part(outer, "anyOf", list) or [{"type": t} for t in part(outer, "type", list)]
    others = [each for each in options if each != {"type": "null"}]
    if len(others) == 1 and len(options) == 2:
        return {**outer, **resolved(root, others[0])}, True
    return outer, False


def resolved(root: Mapping[str, Any], schema: object) -> Mapping[str, Any]:
    """Follows a ``$ref`` to the schema's own ``$defs``. Any other ends as a JSON field."""
    if not isinstance(schema, dict):
        return {}
    target = part(root, "$defs", dict).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
    return {**target, **schema} if isinstance(target, dict) else schema


def part(schema: Mapping[str, Any], keyword: str, kind: type) -> Any:
    """A schema may come from another program, so a part of the wrong type counts as empty."""
    return found if isinstance(found := schema.get(keyword), kind) else kind()
