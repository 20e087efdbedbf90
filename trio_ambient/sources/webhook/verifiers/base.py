"""What the verifiers share: secrets, comparison in constant time, timestamps and forms."""

import hmac
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..forms import is_urlencoded, urlencoded_fields
from ..request import WebhookRejected, WebhookRequest, WebhookVerifier

Secrets = str | bytes | Iterable[str | bytes]


class SecretVerifier(WebhookVerifier):
    """Holds one secret, or several while they are being rotated."""

    def __init__(self, secret: Secrets, principal: str) -> None:
        one = isinstance(secret, str | bytes) or not isinstance(secret, Iterable)
        secrets: list[Any] = [secret] if one else list(secret)
        self._keys = [self._checked_key(each) for each in secrets or [None]]
        if not isinstance(principal, str) or not principal:
            raise ValueError("principal must be a non-empty string")
        self.principal = principal

    def _checked_key(self, secret: Any) -> bytes:
        if secret is not None and not isinstance(secret, str | bytes):
            raise TypeError(f"a secret is a str or bytes, not a {type(secret).__name__}")
        if secret is None or not secret.strip() or not (key := self._key(secret)):
            raise ValueError(f"{type(self).__name__} got an empty secret; is its variable unset?")
        return key

    def _key(self, secret: str | bytes) -> bytes:
        return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret

    def _check_signature(
        self, message: bytes, offered: Iterable[bytes], encode: Callable[[bytes], bytes]
    ) -> None:
        """Reject unless the HMAC-SHA256 of ``message``, as ``encode`` writes it, was offered."""
        expected = [encode(hmac.digest(key, message, "sha256")) for key in self._keys]
        if not any_match(offered, expected):
            raise WebhookRejected("the signature does not match")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.principal!r}>"


class TimedVerifier(SecretVerifier):
    """For schemes that sign the time as well, so that an old request cannot be replayed."""

    def __init__(self, secret: Secrets, principal: str, tolerance: float) -> None:
        super().__init__(secret, principal)
        if not tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance!r}")
        self._tolerance = tolerance

    def _check_time(self, timestamp: bytes) -> None:
        if not timestamp.isdigit() or len(timestamp) > 15:
            raise WebhookRejected("the timestamp is not a number of seconds")
        age = time.time() - int(timestamp)
        if abs(age) > self._tolerance:
            raise WebhookRejected(f"the timestamp is {abs(age):.0f} s away from this host's clock")


def any_match(offered: Iterable[bytes], expected: list[bytes]) -> bool:
    return any(hmac.compare_digest(theirs, ours) for theirs in offered for ours in expected)


def required_header(request: WebhookRequest, name: str) -> bytes:
    """The header's bytes as they were sent, which need not be ASCII."""
    if not (value := request.header(name)):
        raise WebhookRejected(f"the {name} header is missing")
    try:
        return value.encode("latin-1")
    except UnicodeEncodeError:
        raise WebhookRejected(f"the {name} header is not bytes") from None


def form_fields(request: WebhookRequest) -> dict[str, str] | None:
    """The fields, if the body is a URL-encoded form."""
    if not is_urlencoded(request.content, request._content_type):
        return None
    return dict(urlencoded_fields(request.content, request._content_type))


def text_at(payload: Any, key: str) -> str | None:
    value = payload.get(key) if isinstance(payload, dict) else None
    return value if isinstance(value, str) else None
