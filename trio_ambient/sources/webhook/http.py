"""HTTP as every engine shares it: limits, refusals, framing, and one request with its reply."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from http.client import responses
from typing import Any, NamedTuple, Protocol

import attrs
import trio
from attrs.validators import gt

from .request import Reply

logger = logging.getLogger("trio_ambient.triggers.webhook")

_LATER = "cannot accept this now; send it again later"

MAX_HEADER_BYTES = 32 * 1024

_DEFAULT_HEADERS = {405: {"allow": "POST, HEAD"}, 503: {"retry-after": "1"}}

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
MAX_UNFINISHED_HEAD = 2 * MAX_HEADER_BYTES  # room for the target and the headers

_METHODS = frozenset({"POST", "GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE", "TRACE"})

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


@attrs.frozen(kw_only=True)
class Limits:
    # Half of the usual limit of 1,024 descriptors. At that limit every open() in the process fails.
    max_connections: int = attrs.field(default=512, validator=gt(0))
    header_timeout: float = attrs.field(default=10.0, validator=gt(0))  # idle time included
    body_timeout: float = attrs.field(default=30.0, validator=gt(0))
    reply_timeout: float = attrs.field(default=10.0, validator=gt(0))


class _Rule(NamedTuple):
    status: int
    log_level: int  # INFO for what scanners and an orderly stop cause, WARNING for the rest
    message: str = ""


REASONS = {
    "malformed_request": _Rule(400, logging.INFO, "this is not valid HTTP/1.1"),
    "headers_too_large": _Rule(431, logging.WARNING, "the headers are too large"),
    "not_found": _Rule(404, logging.INFO, "no webhook at this path"),
    "method_not_allowed": _Rule(405, logging.INFO, "use POST"),
    "from_browser": _Rule(403, logging.WARNING, "requests from web pages need a verifier"),
    "body_too_large": _Rule(413, logging.WARNING),
    "body_timeout": _Rule(408, logging.WARNING, "the body did not arrive in time"),
    "unauthorized": _Rule(401, logging.WARNING),  # no message, so that guesses teach nothing
    "unsupported_encoding": _Rule(415, logging.WARNING),
    "bad_content": _Rule(400, logging.WARNING),
    "bad_payload": _Rule(422, logging.WARNING),
    "shared_run": _Rule(409, logging.INFO),
    "tenant_full": _Rule(429, logging.INFO, "too many are waiting; send it again later"),
    "queue_full": _Rule(503, logging.WARNING, _LATER),
    "store_unavailable": _Rule(503, logging.WARNING, "cannot reach this run now; ask again later"),
    "not_running": _Rule(503, logging.INFO, _LATER),
    "internal_error": _Rule(500, logging.ERROR, "the receiver failed; its log says why"),
}


class Refusal(Exception):
    """Raised to refuse a request for one of the ``REASONS``.

    The sender is told ``message``, in place of the reason's own. Only the log gets ``detail``.
    """

    def __init__(
        self,
        reason: str,
        message: str = "",
        *,
        detail: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(reason)
        rule = REASONS[reason]
        message = message or rule.message
        self.reason = reason
        self.detail = detail or message
        body = f"{message}\n".encode(errors="replace") if message else b""
        self.reply = Reply(rule.status, body, headers=headers or {})

    def log(self, source: str, delivery_id: str | None) -> None:
        logger.log(
            REASONS[self.reason].log_level,
            "%r answered %d (%s)%s: %r",
            source,
            self.reply.status,
            self.reason,
            f" to the delivery {delivery_id[:100]!r}" if delivery_id else "",
            self.detail,
            exc_info=self.__cause__,
        )


class Exchange(Protocol):
    method: str
    path: str
    query: str
    headers: dict[str, str] | None  # None if they are over the limit
    is_streaming: bool

    def take_body(self, max_bytes: int) -> bytes | None:
        """The body, if it came whole with the head and is no larger. Otherwise read it."""

    async def read_body(self, check_size: Callable[[int], None]) -> bytes:
        """``check_size`` is given the size so far as the body arrives, and may refuse it.

        Raises ``TooSlowError`` at its deadline, and ``Refusal`` if its chunks are malformed.
        """

    async def send(self, reply: Reply) -> None: ...

    async def start_stream(self) -> None:
        """In place of ``send``: the head of a stream of server-sent events."""

    async def send_chunk(self, data: bytes) -> None:
        """An empty one ends the stream."""

    async def wait_for_disconnect(self) -> None:
        """Only for a stream, since it discards what the client sends."""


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


def check_head(method: str, target: bytes, version: str, headers: dict[str, str] | None) -> None:
    """Refuse a request that a proxy in front could parse differently (request smuggling)."""
    if headers is None or len(target) > MAX_HEADER_BYTES:
        raise Refusal("headers_too_large")
    if method not in _METHODS or version not in ("1.1", "1.0"):
        raise Refusal("malformed_request")
    if not target.startswith((b"/", b"http://", b"https://")) and target != b"*":
        raise Refusal("malformed_request")
    # Repeated headers have been joined with commas.
    if "," in headers.get("host", "" if version == "1.0" else ","):
        raise Refusal("malformed_request", detail="there must be one Host header")
    if "transfer-encoding" in headers:
        is_clear = (
            headers["transfer-encoding"].lower() == "chunked" and "content-length" not in headers
        )
    else:
        length = headers.get("content-length", "0")
        is_clear = length.isdecimal() and len(length) < 20
    if not is_clear:
        raise Refusal("malformed_request", detail="the body's length is ambiguous")


def expects_continue(version: str, headers: dict[str, str] | None) -> bool:
    """Whether the client waits for ``CONTINUE`` before it sends its body."""
    return version == "1.1" and (headers or {}).get("expect", "").lower() == "100-continue"


def keeps_alive(version: str, headers: dict[str, str] | None) -> bool:
    if headers is None or "connection" not in headers:
        return version == "1.1"
    options = headers["connection"].lower().split(",")
    return version == "1.1" and "close" not in map(str.strip, options)


def encode(reply: Reply, method: str, *, close: bool) -> bytes:
    headers, body = render(reply, method, close=close)
    status = f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}".encode()
    return b"\r\n".join([status, *(b"%s: %s" % header for header in headers), b"", body])


class ClientLeft(Exception):
    """The client went away before its request was whole."""


class AsgiExchange:
    is_streaming = False

    def __init__(self, scope: Message, receive: Receive, send: Send, limits: Limits) -> None:
        self.method: str = scope.get("method", "GET")  # a WebSocket handshake names none
        self.path: str = scope["path"]
        self.query: str = scope.get("query_string", b"").decode("latin-1")
        self.headers = decode_headers(scope["headers"])
        self._scope = scope
        self._receive = receive
        self._send = send
        self._limits = limits
        self._body_unread = declares_body(self.headers)

    def take_body(self, max_bytes: int) -> None:
        return None

    async def read_body(self, check_size: Callable[[int], None]) -> bytes:
        body = bytearray()
        with trio.fail_after(self._limits.body_timeout):
            while True:
                message = await self._receive()
                if message["type"] != "http.request":
                    raise ClientLeft
                body += message.get("body", b"")
                check_size(len(body))
                if not message.get("more_body"):
                    self._body_unread = False
                    return bytes(body)

    async def send(self, reply: Reply) -> None:
        close = self._body_unread and self._scope.get("http_version", "1.1").startswith("1")
        headers, body = render(reply, self.method, close=close)
        kind = "http.response" if self._scope["type"] == "http" else "websocket.http.response"
        with trio.fail_after(self._limits.reply_timeout):
            await self._send({"type": f"{kind}.start", "status": reply.status, "headers": headers})
            await self._send({"type": f"{kind}.body", "body": body})

    async def start_stream(self) -> None:
        self.is_streaming = True
        head = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS.copy()}
        with trio.fail_after(self._limits.reply_timeout):
            await self._send(head)

    async def send_chunk(self, data: bytes) -> None:
        with trio.fail_after(self._limits.reply_timeout):
            await self._send({"type": "http.response.body", "body": data, "more_body": bool(data)})

    async def wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] == "http.request":
            pass
