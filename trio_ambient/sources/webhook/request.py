"""What a verifier is given, what it may give back, and how it is called."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import attrs
import trio

from .bodies import ContentType, parse_content_type, parse_json

_SET_BY_SERVER = ("connection", "content-length", "content-type", "transfer-encoding")

VERIFY_SECONDS = 10.0

T = TypeVar("T")


class WebhookRequest:
    """A request, as a verifier sees it.

    ``content`` is the body after any gzip is undone. That happens only once ``verify`` has passed.

    Args:
        headers: The headers, with names in any case.
        body: The bytes as received, which is what signatures cover.
        query: What follows the ``?`` in the URL, still percent-encoded.
        method: The HTTP method. ``verify`` sees ``POST``, and any request for a receipt.
    """

    def __init__(
        self, headers: Mapping[str, str], body: bytes, *, query: str = "", method: str = "POST"
    ) -> None:
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._headers_read: set[str] = set()
        self.body = body
        self.content = body
        self.query = query
        self.method = method

    def header(self, name: str) -> str | None:
        """The header's value, by a name in any case. Repeated headers are joined with commas."""
        self._headers_read.add(name.lower())
        return self._headers.get(name.lower())

    def query_param(self, name: str) -> str | None:
        """The first value of this parameter in the URL, decoded."""
        pairs = parse_qsl(self.query, keep_blank_values=True)
        return next((value for key, value in pairs if key == name), None)

    def json(self) -> Any:
        """``content`` as JSON, in its declared charset and within limits, or ``ValueError``."""
        return parse_json(self.content, self._content_type)

    @property
    def _content_type(self) -> ContentType:
        return parse_content_type(self._headers.get("content-type"))

    def __repr__(self) -> str:
        return f"<WebhookRequest of {len(self.body)} bytes>"


class WebhookRejected(Exception):
    """The request is not from whom it should be. The sender gets a 401.

    Args:
        reason: Why. It is logged and never sent, and must not hold a secret.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@attrs.frozen
class Delivery:
    """What a verifier's ``interpret`` makes of a request that should start a run.

    Args:
        payload: The trigger's payload.
        id: The sender's own id for it, if there is one. A repeated id does not run again.
    """

    payload: Any
    id: str | None = None


def _utf8(body: bytes | str) -> bytes:
    return body.encode() if isinstance(body, str) else body


def _checked_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or name.lower() in _SET_BY_SERVER:
            raise ValueError(f"a reply cannot have a header named {name!r}")
        if not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f"the value of the {name} header must be printable ASCII")
    return {name.lower(): value.strip() for name, value in headers.items()}


@attrs.frozen
class Reply:
    """An answer that starts no run, such as the one to a provider's handshake.

    Args:
        status: The HTTP status, from 200 to 599.
        body: Bytes, or text to send as UTF-8.
        content_type: The ``Content-Type`` of the body.
        headers: Further headers, in printable ASCII.
    """

    status: int = attrs.field(validator=attrs.validators.in_(range(200, 600)))
    body: bytes = attrs.field(
        default=b"", converter=_utf8, validator=attrs.validators.instance_of(bytes)
    )
    content_type: str = attrs.field(
        default="text/plain; charset=utf-8",
        kw_only=True,
        validator=attrs.validators.matches_re(r"[ -~]+"),
    )
    headers: Mapping[str, str] = attrs.field(
        factory=dict, kw_only=True, converter=_checked_headers, hash=False
    )


class WebhookVerifier(ABC):
    """Decides who sent a request.

    A verifier may also define either of these:

    - ``answer_handshake(request) -> Reply | None`` is called for each GET, OPTIONS and POST,
      before ``verify``, so anyone may have sent the request. A ``Reply`` answers it with no run,
      and ``None`` passes it on. It may be async, and may raise ``WebhookRejected``.
    - ``interpret(request) -> Delivery | Reply`` is called after ``verify``, in place of JSON
      parsing. A ``ValueError`` from it gives 400.
    """

    max_body_bytes: int = 0
    """The largest body that its provider sends, if that is over a webhook's default limit."""

    secret_headers: Collection[str] = ()
    """Kept out of ``trigger.headers``. If none are named, those that the verifier read are."""

    @abstractmethod
    def verify(self, request: WebhookRequest) -> str | Awaitable[str]:
        """Return the principal, or raise ``WebhookRejected``. May be async."""


async def answer_handshake(verifier: WebhookVerifier, request: WebhookRequest) -> Reply | None:
    if (hook := getattr(verifier, "answer_handshake", None)) is None:
        return None
    if inspect.isawaitable(reply := hook(request)):
        reply = await _in_time(reply)
    if reply is not None and not isinstance(reply, Reply):
        raise TypeError(f"answer_handshake must return a Reply or None, not {type(reply).__name__}")
    return reply


async def verify(verifier: WebhookVerifier, request: WebhookRequest) -> str:
    principal = verifier.verify(request)
    if not isinstance(principal, str) and inspect.isawaitable(principal):  # the second test is slow
        principal = await _in_time(principal)
    if not isinstance(principal, str) or not principal:
        raise WebhookRejected(f"the verifier gave no principal, but a {type(principal).__name__}")
    return principal


async def _in_time(result: Awaitable[T]) -> T:
    with trio.fail_after(VERIFY_SECONDS):
        return await result
