"""What providers' structured output needs to know of a JSON Schema."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any

Schema = dict[str, Any]


def subschemas(schema: Schema) -> Iterator[Schema]:
    """``schema`` and every schema inside it."""
    yield schema
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs"):
        inner += schema.get(key, {}).values()
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(key, ())
    for each in inner:
        if isinstance(each, dict):
            yield from subschemas(each)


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
