"""A fixed token, for senders that sign nothing."""

from urllib.parse import parse_qsl

from ..request import WebhookRejected, WebhookRequest
from .base import Secrets, SecretVerifier, any_match, required_header


class TokenVerifier(SecretVerifier):
    """Expects the secret in ``header``, bare or after ``Bearer``.

    Args:
        secret: The token. A list gives several, while one is being rotated.
        header: The header that carries it.
        query: A parameter of the URL to read instead, for a sender that cannot set headers.
        principal: What ``trigger.principal`` is set to.
    """

    def __init__(
        self,
        secret: Secrets,
        header: str = "authorization",
        *,
        query: str | None = None,
        principal: str = "token",
    ) -> None:
        super().__init__(secret, principal)
        if not header or query == "":
            raise ValueError("the name of the header or query parameter is empty")
        if query is not None and header != "authorization":
            raise ValueError("pass `header` or `query`, not both")
        self._header = header.lower()
        self._query = query
        self.secret_headers = (self._header,)

    def _key(self, secret: str | bytes) -> bytes:
        return super()._key(secret).strip()  # HTTP strips a header's value, so spaces never arrive

    def verify(self, request: WebhookRequest) -> str:
        if not any_match(self._offered(request), self._keys):
            raise WebhookRejected("the token does not match")
        return self.principal

    def _offered(self, request: WebhookRequest) -> list[bytes]:
        if self._query is not None:
            # A "+" is far more often base64 pasted into a URL than a space.
            pairs = parse_qsl(request.query.replace("+", "%2B"))
            return [value.encode() for name, value in pairs if name == self._query][:1]
        value = required_header(request, self._header)
        scheme, _, token = value.partition(b" ")
        return [value, token.strip()] if scheme.lower() == b"bearer" else [value]
