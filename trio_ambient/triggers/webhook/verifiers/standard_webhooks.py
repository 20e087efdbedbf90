"""Standard Webhooks, and Svix, which sends the same under its own header names."""

from base64 import b64decode, b64encode

from ..request import Delivery, Reply, WebhookRequest
from .base import Secrets, TimedVerifier, required_header


class StandardWebhooksVerifier(TimedVerifier):
    """Checks ``v1`` signatures. A ``str`` secret is ``whsec_`` and base64; bytes are the key.

    The trigger's id is ``webhook-id``.
    """

    secret_headers = ("webhook-signature", "svix-signature")

    def __init__(
        self, secret: Secrets, *, tolerance: float = 300.0, principal: str = "standard-webhooks"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def _key(self, secret: str | bytes) -> bytes:
        if isinstance(secret, bytes):
            return secret
        text = secret.strip().removeprefix("whsec_").rstrip("=")
        try:
            return b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise ValueError("a Standard Webhooks secret is 'whsec_' and then base64") from None

    def verify(self, request: WebhookRequest) -> str:
        prefix = _prefix(request)
        signatures = required_header(request, f"{prefix}-signature").split()
        timestamp = required_header(request, f"{prefix}-timestamp")
        self._check_time(timestamp)
        message = b".".join((required_header(request, f"{prefix}-id"), timestamp, request.body))
        self._check_signature(message, signatures, lambda mac: b"v1," + b64encode(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        if request.header("webhook-challenge"):  # not a delivery, so it must start no run
            return Reply(501, "endpoint verification challenges are not supported\n")
        return Delivery(request.json(), request.header(f"{_prefix(request)}-id"))


def _prefix(request: WebhookRequest) -> str:
    """One family of headers serves for everything, so the id that is used is the signed one."""
    svix_only = request.header("svix-signature") and not request.header("webhook-signature")
    return "svix" if svix_only else "webhook"
