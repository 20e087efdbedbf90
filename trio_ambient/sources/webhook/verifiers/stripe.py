"""Stripe's webhooks."""

from binascii import hexlify

from ..request import Delivery, WebhookRequest
from .base import Secrets, TimedVerifier, required_header, text_at


class StripeVerifier(TimedVerifier):
    """Checks ``Stripe-Signature`` with the endpoint's ``whsec_`` secret, prefix and all.

    The trigger's id is the event's.

    Args:
        secret: The endpoint's secret. A list gives several, while one is being rotated.
        tolerance: How many seconds the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("stripe-signature",)

    def __init__(
        self, secret: Secrets, *, tolerance: float = 300.0, principal: str = "stripe"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def verify(self, request: WebhookRequest) -> str:
        header = required_header(request, "stripe-signature")
        items = [item.strip().partition(b"=") for item in header.split(b",")]
        timestamp = next((value for name, _, value in items if name == b"t"), b"")
        self._check_time(timestamp)
        # Stripe sends a `v1` for each active secret. Other schemes are weaker, and are ignored.
        signatures = [value for name, _, value in items if name == b"v1"]
        self._check_signature(timestamp + b"." + request.body, signatures, hexlify)
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery:
        payload = request.json()
        return Delivery(payload, text_at(payload, "id"))
