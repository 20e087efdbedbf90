"""Request bodies as plain JSON values, decoded within limits: gzip, JSON, text and forms."""

import base64
import json
import math
import re
import zlib
from codecs import BOM_UTF8
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl

import webencodings  # type: ignore[import-untyped]

from ...errors import missing_extra

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MAX_NESTING = 100
MAX_FIELDS = 1000
MAX_GZIP_MEMBERS = 1000  # an empty one is 20 bytes, so a size limit alone allows a great many
INLINE_BYTES = 64 * 1024  # a larger body is decoded in a thread, so that other tasks can run

_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_TOO_MANY = f"the form has over {MAX_FIELDS} fields"
_GZIP_STEP = 16 * 1024  # zlib copies the input after a member's end, so it is given little
_NOT_PADDING = re.compile(rb"[^\0]")
_PARAMETER = re.compile(r';\s*(\w+)\s*=\s*("[^"]*"|[^;\s]*)')
_FIRST_FIELD_NAME = re.compile(rb'[^\r\n"{=]*=')  # in JSON, a quote comes before any "="
_URLENCODED = "application/x-www-form-urlencoded"  # also curl's label for any body
_MULTIPART = "multipart/form-data"


class UnknownCharset(ValueError):
    def __init__(self, charset: str) -> None:
        super().__init__(f"the charset {charset!r:.40} is not known; send UTF-8")


class ContentType(NamedTuple):
    media: str = ""  # in lower case, such as "text/plain"
    charset: str = ""
    boundary: str = ""

    def decode(self, data: bytes, errors: str = "strict") -> str:
        """``data`` as a browser reads this charset. Raises ``ValueError`` if it is not text."""
        try:
            return str(webencodings.decode(data, self.charset or "utf-8", errors)[0])
        except LookupError:
            raise UnknownCharset(self.charset) from None


@lru_cache(maxsize=64)
def parse_content_type(header: str | None) -> ContentType:
    header = header or ""
    parameters = {name.lower(): value.strip('"') for name, value in _PARAMETER.findall(header)}
    media = header.partition(";")[0].strip().lower()
    return ContentType(media, parameters.get("charset", ""), parameters.get("boundary", ""))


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
    try:
        if content_type and content_type.charset and webencodings.lookup(content_type.charset):
            text = content_type.decode(data)
        else:
            text = data.decode(json.detect_encoding(data), "surrogatepass")  # as `json.loads` does
        value = _DECODER.decode(text)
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
    maybe_json = media in ("", _URLENCODED) or media.endswith(("/json", "+json"))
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


class _Part(NamedTuple):
    """One field of a form, not yet decoded."""

    name: bytes
    value: bytes
    content_type: str | None = None
    filename: bytes | None = None


def require_forms_extra() -> None:
    try:
        import python_multipart  # noqa: F401
    except ModuleNotFoundError as error:
        raise missing_extra("forms", "accept_forms=True") from error


def is_form(content: bytes, content_type: ContentType) -> bool:
    return content_type.media == _MULTIPART or is_urlencoded(content, content_type)


def is_urlencoded(content: bytes, content_type: ContentType) -> bool:
    """JSON is not a form even if it is labelled as one, as curl does by default."""
    return content_type.media == _URLENCODED and _FIRST_FIELD_NAME.match(content) is not None


def parse_form(content: bytes, content_type: ContentType) -> dict[str, Any]:
    """The fields by name, with a list for a name that repeats. Raises ``ValueError``."""
    if content_type.media == _MULTIPART:
        parts = _multipart_parts(content, content_type.boundary)
    else:
        parts = _urlencoded_parts(content)
    for part in parts:
        if part.name == b"_charset_" and part.value:  # RFC 7578, section 4.6
            content_type = content_type._replace(charset=part.value.decode("latin-1"))
    grouped: dict[str, list[Any]] = {}
    for part in parts:
        name = content_type.decode(part.name, "replace")
        grouped.setdefault(name, []).append(_field_value(part, content_type))
    return {name: values if len(values) > 1 else values[0] for name, values in grouped.items()}


def _field_value(part: _Part, form_type: ContentType) -> str | dict[str, Any]:
    own_type = parse_content_type(part.content_type)
    described = {"content_type": part.content_type, "size": len(part.value)}
    if part.filename is not None:
        filename = form_type.decode(part.filename, "replace")
        return {"filename": filename, **described, **data_fields(part.value, own_type)}
    try:
        return (own_type if own_type.charset else form_type).decode(part.value)
    except ValueError:
        return {**described, "data_base64": base64.b64encode(part.value).decode()}


def _urlencoded_parts(content: bytes) -> list[_Part]:
    if content.count(b"&") >= MAX_FIELDS:
        raise ValueError(_TOO_MANY)
    # A form that was saved in a file ends with a newline, which is no part of its last value.
    text = content.removeprefix(BOM_UTF8).rstrip(b"\r\n").decode("latin-1")
    # Latin-1 keeps each byte as it is, so that the charset applies after the percent signs.
    return [
        _Part(name.encode("latin-1"), value.encode("latin-1"))
        for name, value in parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    ]


def _multipart_parts(content: bytes, boundary: str) -> list[_Part]:
    from python_multipart import FormParser
    from python_multipart.exceptions import FormParserError

    parts: list[_Part] = []
    ended: list[bool] = []

    def add(part: _Part) -> None:
        if len(parts) == MAX_FIELDS:
            raise ValueError(_TOO_MANY)
        parts.append(part)

    def on_field(field: "Field") -> None:
        add(_Part(field.field_name or b"", field.value or b"", field.content_type))

    def on_file(file: "File") -> None:
        file.file_object.seek(0)
        data = file.file_object.read()
        add(_Part(file.field_name or b"", data, file.content_type, file.file_name or b""))

    if not boundary:
        raise ValueError("the multipart Content-Type has no boundary")
    try:
        parser = FormParser(
            _MULTIPART,
            on_field=on_field,
            on_file=on_file,
            on_end=lambda: ended.append(True),
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(content)},  # so that nothing goes to disk
        )
        parser.write(content)
        parser.finalize()
    except FormParserError as error:
        raise ValueError(f"the body is not a valid multipart form: {error!s:.200}") from None
    if not ended:
        raise ValueError("the multipart form has no closing boundary")
    return parts
