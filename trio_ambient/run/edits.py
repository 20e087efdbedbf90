"""What a person's edit of a tool's arguments must fit, beyond the plain rules of JSON Schema."""

import json
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from ipaddress import IPv4Interface, IPv4Network, IPv6Interface, IPv6Network
from typing import Any
from uuid import UUID

import jsonschema
import pydantic

# pydantic reads these, because it is what will read them for the tool. jsonschema skips some, and
# is stricter with others, such as a time that has no zone.
_TYPE_OF_FORMAT: dict[str, Any] = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "decimal": Decimal,
    "uri": pydantic.AnyUrl,
    "uuid": UUID,
    "uuid4": pydantic.UUID4,
    "ipv4interface": IPv4Interface,
    "ipv4network": IPv4Network,
    "ipv6interface": IPv6Interface,
    "ipv6network": IPv6Network,
    "ipvanyaddress": pydantic.IPvAnyAddress,
    "ipvanyinterface": pydantic.IPvAnyInterface,
    "ipvanynetwork": pydantic.IPvAnyNetwork,
}


def _is_of_type(kind: Any, value: object) -> bool:
    if isinstance(value, str):
        pydantic.TypeAdapter(kind).validate_python(value)
    return True


FORMATS = jsonschema.FormatChecker()
for _name, _kind in _TYPE_OF_FORMAT.items():
    FORMATS.checks(_name, raises=ValueError)(partial(_is_of_type, _kind))


def closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """``schema``, with no unknown keys in the records that it defines, unless it allows them.

    A tool would drop a misspelt key, and run with that field's default.
    """
    text = json.dumps(schema)
    copy: dict[str, Any] = json.loads(text)
    if '"allOf"' not in text:  # with it, several definitions may each have some of a record's keys
        for record in copy.get("$defs", {}).values():
            if isinstance(record, dict) and "properties" in record:
                record.setdefault("additionalProperties", False)
    return copy
