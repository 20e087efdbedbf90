"""Standard Webhooks, and Svix, which sends the same under its own header names."""

import hmac
from base64 import b64decode, b64encode

from ..request import Delivery, Reply, WebhookRequest
from .base import Secrets, TimedVerifier, required_header


class StandardWebhooksVerifier(TimedVerifier):
    """Checks ``v1`` signatures. A ``str`` secret is ``whsec_`` and base64; bytes are the key.

    The trigger's id is ``webhook-id``.

    Args:
        secret: The endpoint's secret. A list gives several, the newest first.
        tolerance: How many seconds the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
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
        if request.header("webhook-challenge"):
            return self._answer_challenge(required_header(request, "webhook-challenge"))
        return Delivery(request.json(), request.header(f"{_prefix(request)}-id"))

    def _answer_challenge(self, challenge: bytes) -> Reply:
        """The endpoint verification extension: prove that we hold the secret."""
        key = hmac.digest(self._keys[0], b"wev-v1", "sha256")
        proof = b64encode(hmac.digest(key, challenge, "sha256")).decode()
        return Reply(200, headers={"webhook-challenge-response": f"v1,{proof}"})


def _prefix(request: WebhookRequest) -> str:
    """Signature, time and id are all read with one prefix, so an unsigned id is never used."""
    svix_only = request.header("svix-signature") and not request.header("webhook-signature")
    return "svix" if svix_only else "webhook"
