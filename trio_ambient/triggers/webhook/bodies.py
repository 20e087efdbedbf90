"""Request bodies, decoded within limits."""

import gzip
import io
import json
import math
import zlib
from typing import Any

MAX_NESTING = 100

_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"


def gunzip(body: bytes, limit: int) -> bytes | None:
    """``None`` if the result would pass ``limit`` bytes; ``ValueError`` if it is not gzip."""
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError("the body is not valid gzip") from error
    return content if len(content) <= limit else None


def parse_json(data: bytes) -> Any:
    """Strict JSON, or a ``ValueError`` whose message can be shown to the sender."""
    try:
        value = _DECODER.decode(data.decode(json.detect_encoding(data), "surrogatepass"))
        if data.count(b"[") + data.count(b"{") > MAX_NESTING:
            _check_nesting(value)
    except RecursionError:
        raise ValueError(f"the body is not acceptable JSON: {_TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"the body is not acceptable JSON: {error}") from None
    return value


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
