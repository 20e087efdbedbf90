"""URL-encoded and multipart forms, as plain JSON values."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from ...errors import missing_extra
from .bodies import data_fields
from .content_type import ContentType, parse_content_type

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MAX_FIELDS = 1000

_TOO_MANY = f"the form has over {MAX_FIELDS} fields"
_FIRST_NAME = re.compile(rb'[^\r\n"{=]*=')  # in JSON, a quote comes before any "="


def require_extra() -> None:
    try:
        import python_multipart  # noqa: F401
    except ModuleNotFoundError as error:
        raise missing_extra("forms", "accept_forms=True") from error


def is_form(content: bytes, content_type: ContentType) -> bool:
    return content_type.media == "multipart/form-data" or is_urlencoded(content, content_type)


def is_urlencoded(content: bytes, content_type: ContentType) -> bool:
    """JSON is not a form even if it is labelled as one, which is curl's default label."""
    return (
        content_type.media == "application/x-www-form-urlencoded"
        and _FIRST_NAME.match(content) is not None
    )


def parse_form(content: bytes, content_type: ContentType) -> dict[str, Any]:
    """The fields by name, with a list for a name that repeats. Raises ``ValueError``."""
    parse = _multipart_fields if content_type.media == "multipart/form-data" else urlencoded_fields
    grouped: dict[str, list[Any]] = {}
    for name, value in parse(content, content_type):
        grouped.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in grouped.items()}


def urlencoded_fields(content: bytes, content_type: ContentType) -> list[tuple[str, str]]:
    if content.count(b"&") >= MAX_FIELDS:
        raise ValueError(_TOO_MANY)
    # A form that was saved in a file ends with a newline, which is no part of its last value.
    text = content.removeprefix(BOM_UTF8).rstrip(b"\r\n").decode("latin-1")
    # Latin-1 keeps each byte as it is, so that the charset applies after the percent signs.
    return [
        _decode_field(name.encode("latin-1"), value.encode("latin-1"), content_type, content_type)
        for name, value in parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    ]


def _multipart_fields(content: bytes, content_type: ContentType) -> Iterable[tuple[str, Any]]:
    from python_multipart import FormParser
    from python_multipart.exceptions import FormParserError

    fields: list[tuple[str, Any]] = []
    ended: list[bool] = []

    def add(field: tuple[str, Any]) -> None:
        if len(fields) == MAX_FIELDS:
            raise ValueError(_TOO_MANY)
        fields.append(field)

    if not content_type.boundary:
        raise ValueError("the multipart Content-Type has no boundary")
    try:
        parser = FormParser(
            content_type.media,
            on_field=lambda field: add(_text_part(field, content_type)),
            on_file=lambda file: add(_file_part(file, content_type)),
            on_end=lambda: ended.append(True),
            boundary=content_type.boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(content)},  # so that nothing goes to disk
        )
        parser.write(content)
        parser.finalize()
    except FormParserError as error:
        raise ValueError(f"the body is not a valid multipart form: {error!s:.200}") from None
    if not ended:
        raise ValueError("the multipart form has no closing boundary")
    return fields


def _text_part(field: "Field", form_type: ContentType) -> tuple[str, str]:
    own_type = parse_content_type(field.content_type)
    value_type = own_type if own_type.charset else form_type
    return _decode_field(field.field_name or b"", field.value or b"", form_type, value_type)


def _file_part(file: "File", form_type: ContentType) -> tuple[str, dict[str, Any]]:
    file.file_object.seek(0)
    data = file.file_object.read()
    return form_type.decode(file.field_name or b"", "replace"), {
        "filename": form_type.decode(file.file_name or b"", "replace"),
        "content_type": file.content_type,
        "size": len(data),
        **data_fields(data, parse_content_type(file.content_type)),
    }


def _decode_field(
    name: bytes, value: bytes, name_type: ContentType, value_type: ContentType
) -> tuple[str, str]:
    try:
        return name_type.decode(name), value_type.decode(value)
    except UnicodeError:
        raise ValueError(
            f"the form field {name.decode(errors='replace')!r:.60} is not "
            f"{value_type.charset or 'UTF-8'} text; declare its charset in Content-Type"
        ) from None
