"""Request bodies, decoded within limits."""

import base64
import json
import math
import re
import zlib
from contextlib import suppress
from typing import Any

from .content_type import ContentType

MAX_NESTING = 100
MAX_GZIP_MEMBERS = 1000  # an empty one is 20 bytes, so a size limit alone allows a great many
INLINE_BYTES = 64 * 1024  # a larger body is decoded in a thread, so that other tasks can run

_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_GZIP_STEP = 16 * 1024  # zlib copies the input after a member's end, so it is given little
_NOT_PADDING = re.compile(rb"[^\0]")
_UNDECLARED = ("", "application/x-www-form-urlencoded")  # the second is curl's default label


def gunzip(body: bytes, limit: int) -> bytes | None:
    """``None`` if the result would pass ``limit`` bytes; ``ValueError`` if it is not gzip."""
    content, position, members = bytearray(), 0, 0
    while next_member := _NOT_PADDING.search(body, position):
        if (members := members + 1) > MAX_GZIP_MEMBERS:
            raise ValueError(f"the body has over {MAX_GZIP_MEMBERS} gzip members")
        position, member = next_member.start(), zlib.decompressobj(wbits=31)
        while not member.eof:
            if not (piece := body[position : position + _GZIP_STEP]):
                raise ValueError("the body is not valid gzip: it is cut short")
            try:
                content += member.decompress(piece, limit + 1 - len(content))
            except zlib.error:
                raise ValueError("the body is not valid gzip") from None
            if len(content) > limit:
                return None
            position += len(piece) - len(member.unused_data)
    return bytes(content)


def parse_json(data: bytes, content_type: ContentType | None = None) -> Any:
    """Strict JSON, or a ``ValueError`` whose message can be shown to the sender."""
    codec = content_type.codec if content_type and content_type.charset else None
    if codec is None or codec.startswith("utf"):  # JSON's first bytes show which UTF it is
        codec = json.detect_encoding(data)
    try:
        value = _DECODER.decode(data.decode(codec, "surrogatepass"))
        if data.count(b"[") + data.count(b"{") > MAX_NESTING:
            _check_nesting(value)
    except RecursionError:
        raise ValueError(f"the body is not acceptable JSON: {_TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"the body is not acceptable JSON: {error}") from None
    return value


def data_fields(data: bytes, content_type: ContentType) -> dict[str, Any]:
    """Bytes as plain JSON: ``data`` if they are JSON or text, and ``data_base64`` if not."""
    media = content_type.media
    maybe_json = media in _UNDECLARED or media.endswith(("/json", "+json"))
    # Binary data with a NUL could pass for JSON in UTF-16, so that has to be declared.
    if maybe_json and (content_type.charset or b"\0" not in data):
        with suppress(ValueError):
            return {"data": parse_json(data, content_type)}
    if maybe_json or media.startswith("text/") or media.endswith(("/xml", "+xml")):
        with suppress(ValueError):
            return {"data": content_type.decode(data)}
    return {"data_base64": base64.b64encode(data).decode()}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


# `json.loads` with options builds a decoder at each call, which doubles the cost of a small body.
_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (list, dict))]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise ValueError(_TOO_DEEP)
