"""One request and its reply, as an engine presents them to ``replies.answer``."""

from collections.abc import Iterable
from typing import Protocol

from .request import Reply

MAX_HEADER_BYTES = 32 * 1024

_DEFAULT_HEADERS = {405: {"allow": "POST, HEAD"}, 503: {"retry-after": "1"}}


class Exchange(Protocol):
    method: str
    path: str
    query: str
    headers: dict[str, str] | None  # None if they are over the limit

    async def read_body(self, limit: int) -> bytes | None:
        """``None`` as soon as it passes ``limit``.

        Raises ``TooSlowError`` at its deadline, and ``Refusal`` if its chunks are malformed.
        """

    async def send(self, reply: Reply) -> None: ...


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str] | None:
    headers: dict[str, str] = {}
    size = 0
    for raw_name, raw_value in raw:
        size += len(raw_name) + len(raw_value)
        if size > MAX_HEADER_BYTES:
            return None
        name, value = raw_name.lower().decode("latin-1"), raw_value.strip().decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def declares_body(headers: dict[str, str] | None) -> bool:
    return headers is None or "transfer-encoding" in headers or declared_length(headers) > 0


def declared_length(headers: dict[str, str]) -> int:
    """0 if there is no usable length. The body's bytes are counted as they arrive in any case."""
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() and len(length) < 100 else 0


def render(reply: Reply, method: str, *, close: bool) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """The headers and the body to send."""
    body = b"" if reply.status in (204, 304) else reply.body
    named = {**_DEFAULT_HEADERS.get(reply.status, {}), **reply.headers}
    headers = [(b"content-length", b"%d" % len(body))]
    headers += [(name.encode(), value.encode()) for name, value in named.items()]
    if body:
        headers.append((b"content-type", reply.content_type.encode()))
        # A body may repeat the sender's text, which a browser must not take for HTML.
        headers.append((b"x-content-type-options", b"nosniff"))
    if close:
        headers.append((b"connection", b"close"))
    return headers, b"" if method == "HEAD" else body
