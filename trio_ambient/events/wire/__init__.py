"""Events as JSON: in our own form, or as ADK Python, ADK Kotlin and gemini-rs spell them."""

from functools import cache

from ...errors import AmbientError
from ..event import Event
from . import text
from .adk_kotlin import AdkKotlin
from .adk_python import AdkPython
from .codec import Codec
from .gemini_rs import GeminiRs
from .leaves import FieldError

__all__ = ["dumps", "loads"]

_CODECS = {
    "native": Codec,
    "adk-python": AdkPython,
    "adk-kotlin": AdkKotlin,
    "gemini-rs": GeminiRs,
}


def dumps(event: Event, dialect: str = "native") -> bytes:
    """``event`` as one line of ASCII JSON.

    What the dialect cannot express is an ``AmbientError``, ``wire.encode``, that names the field.
    """
    try:
        return text.write(_codec(dialect).write(event))
    except FieldError as error:
        raise AmbientError("wire.encode", f"cannot write the event as {dialect}: {error}") from None


def loads(data: bytes | str, dialect: str = "native") -> Event:
    """The event in ``data``. Bad input is an ``AmbientError`` that names the field."""
    codec = _codec(dialect)
    try:
        return codec.read(text.read(data))
    except (FieldError, ValueError, RecursionError) as error:
        raise AmbientError("wire.decode", f"cannot read the {dialect} event: {error}") from None


@cache
def _codec(dialect: str) -> Codec:
    if dialect not in _CODECS:
        raise AmbientError(
            "wire.unknown_dialect", f"no dialect {dialect!r}: choose from {', '.join(_CODECS)}"
        )
    return _CODECS[dialect]()
