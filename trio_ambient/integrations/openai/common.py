"""What OpenAI's two APIs share."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

from ...events import Blob
from .._provider.model import Json
from .._provider.schemas import closed, is_fixed, subschemas

_LONGEST_CALL_ID = 40
# A schema with any other keyword may be refused in strict mode, so it is sent as a guide.
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def answer_schema(output_schema: Mapping[str, Any]) -> Json:
    schema = closed(output_schema)
    strict = is_fixed(schema) and all(
        each.keys() <= _STRICT_KEYWORDS
        and set(each.get("required", ())) == set(each.get("properties", ()))
        and ("$ref" not in each or len(each) == 1)
        for each in subschemas(schema)
    )
    return {"name": "answer", "schema": schema, "strict": strict}


def sendable_id(call_id: str | None) -> str | None:
    """One that we made up, or a long one, goes out as nine letters and digits, as Mistral needs."""
    if call_id and (call_id.startswith("adk-") or len(call_id) > _LONGEST_CALL_ID):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
    return call_id


def data_url(blob: Blob) -> str:
    return f"data:{blob.mime_type};base64,{base64.b64encode(blob.data).decode()}"


def filled_window(total_tokens: int | None) -> bool:
    """Whether a reply that ended for its length met the window's end, and not a limit of its own.

    Servers give both the same reason. But windows are round numbers, and other totals seldom are.
    """
    total = total_tokens or 0
    return total > 256 and ((total + 1) % 256 <= 2 or total % 1000 == 0)
