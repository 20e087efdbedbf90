"""The rules of HTTP/1 that both engines apply, whatever their own parsers would allow."""

from http.client import responses

from .exchange import MAX_HEADER_BYTES, render
from .refusals import Refusal
from .request import Reply

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
MAX_UNFINISHED_HEAD = 2 * MAX_HEADER_BYTES  # room for the target and the headers

_METHODS = frozenset({"POST", "GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE", "TRACE"})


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
    options = (headers or {}).get("connection", "").lower().split(",")
    return version == "1.1" and "close" not in map(str.strip, options)


def encode(reply: Reply, method: str, *, close: bool) -> bytes:
    headers, body = render(reply, method, close=close)
    status = f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}".encode()
    return b"\r\n".join([status, *(b"%s: %s" % header for header in headers), b"", body])
