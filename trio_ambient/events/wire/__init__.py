"""Events as JSON: in our own form, or as ADK Python, ADK Kotlin and gemini-rs spell them."""

import json
import json.encoder
import math
from functools import cache, partial
from typing import Any

import cattrs

from ...errors import AmbientError
from ..content import Value
from ..event import Event
from .adk import AdkKotlin, AdkPython
from .gemini_rs import GeminiRs
from .leaves import MAX_DEPTH, FieldError, json_value
from .native import Codec

__all__ = ["configure_converter", "dumps", "loads"]

_CODECS = {
    "native": Codec,
    "adk-python": AdkPython,
    "adk-kotlin": AdkKotlin,
    "gemini-rs": GeminiRs,
}
_OWN_DEPTH = 8  # room for the levels of an event that lie above a free-form value


def dumps(event: Event, dialect: str = "native") -> bytes:
    """``event`` as one line of ASCII JSON.

    A tuple comes back as a list, and an enum as its base type. A time before March 1973 is written
    in float seconds, because ``loads`` takes any number below 1e11 for seconds.

    What the dialect cannot express is an ``AmbientError``, ``wire.encode``, that names the field.
    """
    try:
        return _to_text(_codec(dialect).write(event))
    except FieldError as error:
        raise _encode_error(dialect, error) from None


def loads(data: bytes | str, dialect: str = "native") -> Event:
    """The event in ``data``. Bad input is an ``AmbientError`` that names the field.

    Keys may be in camelCase or snake_case, an unset field may be null, and bytes may be in either
    base64 alphabet. A missing ``id`` or ``timestamp`` is generated.
    """
    codec = _codec(dialect)
    try:
        return codec.read(_from_text(data))
    except (FieldError, ValueError, RecursionError) as error:
        raise _decode_error(dialect, error) from None


def configure_converter(converter: cattrs.BaseConverter) -> None:
    """Teach your own cattrs converter the native form of ``Event`` and of its parts.

    An event then unstructures to ``json.loads(dumps(event))``, with the errors of ``dumps`` and
    ``loads``. Other types are unaffected. Call this before the converter first meets your classes,
    since cattrs keeps the hooks that it has generated for them.
    """
    converter.register_unstructure_hook_factory(_is_value, lambda cls: partial(_unstructure, cls))
    converter.register_structure_hook_func(_is_value, _structure)


def _is_value(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Value)


# Both directions pass through JSON text. That gives plain dicts and lists, which the event does
# not share, whatever mappings and tuples went in.


def _unstructure(cls: type[Value], value: Value) -> Any:
    try:
        return _from_text(_to_text(_codec("native").converter.unstructure(value, cls)))
    except FieldError as error:
        raise _encode_error("native", error) from None


def _structure(tree: Any, cls: type[Value]) -> Value:
    try:
        data = _to_text(json_value(tree, MAX_DEPTH + _OWN_DEPTH))
        return _codec("native").converter.structure(_from_text(data), cls)
    except FieldError as error:
        raise _decode_error("native", error) from None


def _encode_error(dialect: str, cause: Exception) -> AmbientError:
    return AmbientError("wire.encode", f"cannot write the event as {dialect}: {cause}")


def _decode_error(dialect: str, cause: Exception) -> AmbientError:
    return AmbientError("wire.decode", f"cannot read the {dialect} event: {cause}")


@cache
def _codec(dialect: str) -> Codec:
    if dialect not in _CODECS:
        raise AmbientError(
            "wire.unknown_dialect", f"no dialect {dialect!r}: choose from {', '.join(_CODECS)}"
        )
    return _CODECS[dialect]()


class _NotFinite(Exception):
    pass


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise _NotFinite
    return number


# `json.dumps` builds this C encoder anew for each call. It needs no check for cycles, which the
# codec has refused. Its `default` is `dict`, since other mappings are the only objects it can meet.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, dict, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, False
)
_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).raw_decode


def _to_text(tree: Any) -> bytes:
    return "".join(_encode(tree, 0)).encode()


def _from_text(data: bytes | str) -> Any:
    text = (data if isinstance(data, str) else str(data, "utf-8")).strip("\ufeff \t\r\n")
    try:
        tree, end = _decode(text)
    except _NotFinite:
        # The parser cannot say where the number was. This check raises an error with its path.
        return json_value(json.loads(text))
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return tree
