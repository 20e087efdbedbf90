"""Adapts JSON Schemas to what providers take. Values are still validated against the original."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any

Schema = dict[str, Any]

_COMBINATORS = ("anyOf", "oneOf", "allOf")
# OpenAI and Anthropic refuse a whole request if one tool has one of these at its root.
NOT_AT_ROOT = (*_COMBINATORS, "$ref", "not", "enum", "const")


def _children(schema: Schema) -> list[Schema]:
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs", "definitions"):
        inner += named.values() if isinstance(named := schema.get(key), dict) else ()
    for key in (*_COMBINATORS, "prefixItems"):
        inner += listed if isinstance(listed := schema.get(key), list) else ()
    return [each for each in inner if isinstance(each, dict)]


def subschemas(schema: Schema) -> Iterator[Schema]:
    """``schema`` and every schema inside it."""
    yield schema
    for each in _children(schema):
        yield from subschemas(each)


def _target(ref: str, root: Schema) -> Schema:
    found: Any = root
    for step in ref.split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def tool_schema(parameters: Mapping[str, Any]) -> Schema:
    """A plain object at the root. Rules that cannot stay there go into its description."""
    schema: Schema = json.loads(json.dumps(parameters, default=dict))
    properties, required = _all_fields(schema, schema, ())
    if rules := {key: schema.pop(key) for key in NOT_AT_ROOT if key in schema}:
        said = f"The arguments must also fit this JSON Schema: {json.dumps(rules)}"
        schema["description"] = f"{schema.get('description', '')}\n{said}".strip()
        schema["required"] = sorted(required)
    schema |= {"type": "object", "properties": properties}
    for each in subschemas(schema):
        kind = each.get("type")
        if kind == "array" or (isinstance(kind, list) and "array" in kind):
            each.setdefault("items", {})  # OpenAI refuses an array without
    return schema


def _all_fields(schema: Schema, root: Schema, refs: tuple[str, ...]) -> tuple[Schema, set[str]]:
    """The properties that any alternative has, and the names that all of them require."""
    properties = dict(schema.get("properties") or {})
    required = set(names if isinstance(names := schema.get("required"), list) else ())
    groups = [(key, schema.get(key) or [], refs) for key in _COMBINATORS]
    if isinstance(ref := schema.get("$ref"), str) and ref not in refs:
        groups.append(("allOf", [_target(ref, root)], (*refs, ref)))
    for key, members, seen in groups:
        found = [_all_fields(each, root, seen) for each in members if isinstance(each, dict)]
        for name, field in (pair for fields, _ in found for pair in fields.items()):
            if properties.setdefault(name, field) != field and key != "allOf":
                properties[name] = {"anyOf": [properties[name], field]}
        if found:
            combine = set.union if key == "allOf" else set.intersection
            required |= combine(*(names for _, names in found))
    return properties, required


def expanded(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Like ``subschemas``, with a definition once for each use. ``root`` must not be recursive."""
    yield schema
    inner = _children({key: value for key, value in schema.items() if key != "$defs"})
    for each in [*inner, *([_target(schema["$ref"], root)] if "$ref" in schema else [])]:
        yield from expanded(each, root)


def closed(schema: Mapping[str, Any]) -> Schema:
    """A copy in which a record has no fields but its own."""
    copy = deepcopy(dict(schema))
    for each in subschemas(copy):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return copy


def is_fixed(schema: Schema) -> bool:
    """Whether every value has a type and every object known keys, as a grammar needs."""
    return all(
        each.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"}
        and (each.get("type") != "object" or each.get("additionalProperties") is False)
        for each in subschemas(schema)
    )


def is_recursive(schema: Schema) -> bool:
    uses = {
        name: {each["$ref"].rpartition("/")[2] for each in subschemas(inner) if "$ref" in each}
        for name, inner in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
