"""What a verifier is given, and what it may give back."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Mapping
from typing import Any

import attrs

from .bodies import parse_json


class WebhookRequest:
    """``body`` is the bytes as received, which is what signatures cover.

    ``content`` is the body after any gzip is undone. That happens only once ``verify`` has passed.
    """

    def __init__(self, headers: Mapping[str, str], body: bytes, *, query: str = "") -> None:
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._headers_read: set[str] = set()
        self.body = body
        self.content = body
        self.query = query

    def header(self, name: str) -> str | None:
        """The header's value, by a name in any case. Repeated headers are joined with commas."""
        self._headers_read.add(name.lower())
        return self._headers.get(name.lower())

    def json(self) -> Any:
        """``content`` as JSON within the nesting limit, or ``ValueError``."""
        return parse_json(self.content)

    def __repr__(self) -> str:
        return f"<WebhookRequest of {len(self.body)} bytes>"


class WebhookRejected(Exception):
    """The request is not from whom it should be. The reason is logged, and never sent."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@attrs.frozen
class Delivery:
    """A request's payload, with the sender's own id for it if there is one."""

    payload: Any
    id: str | None = None


def _utf8(body: bytes | str) -> bytes:
    return body.encode() if isinstance(body, str) else body


@attrs.frozen
class Reply:
    """An answer that starts no run, such as a provider's handshake."""

    status: int = attrs.field(validator=attrs.validators.in_(range(200, 600)))
    body: bytes = attrs.field(
        default=b"", converter=_utf8, validator=attrs.validators.instance_of(bytes)
    )
    content_type: str = attrs.field(
        default="text/plain; charset=utf-8",
        kw_only=True,
        validator=attrs.validators.matches_re(r"[ -~]+"),
    )


class WebhookVerifier(ABC):
    """Decides who sent a request.

    A verifier may also define ``interpret(request) -> Delivery | Reply``, which is called after
    ``verify`` in place of JSON parsing. A ``ValueError`` from it gives 400.
    """

    secret_headers: Collection[str] = ()
    """Kept out of ``trigger.headers``. If none are named, those that the verifier read are."""

    @abstractmethod
    def verify(self, request: WebhookRequest) -> str | Awaitable[str]:
        """Return the principal, or raise ``WebhookRejected``. May be async."""
