"""Slack's events, slash commands and interactions."""

from binascii import hexlify
from typing import Any

from ..bodies import parse_json
from ..request import Delivery, Reply, WebhookRequest
from .base import Secrets, TimedVerifier, form_fields, required_header, text_at


class SlackVerifier(TimedVerifier):
    """Checks ``X-Slack-Signature`` with the app's signing secret, and answers the challenge.

    The trigger's id is the ``event_id``, or the ``trigger_id`` of a command or an interaction.
    """

    secret_headers = ("x-slack-signature",)

    def __init__(
        self, secret: Secrets, *, tolerance: float = 300.0, principal: str = "slack"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-slack-signature")
        timestamp = required_header(request, "x-slack-request-timestamp")
        self._check_time(timestamp)
        message = b":".join((b"v0", timestamp, request.body))
        self._check_signature(message, [signature], lambda mac: b"v0=" + hexlify(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        payload = _payload(request)
        if text_at(payload, "type") == "url_verification":
            if (challenge := text_at(payload, "challenge")) is None:
                raise ValueError("the url_verification has no 'challenge'")
            return Reply(200, challenge)
        if text_at(payload, "ssl_check") == "1":
            return Reply(200)
        return Delivery(payload, text_at(payload, "event_id") or text_at(payload, "trigger_id"))


def _payload(request: WebhookRequest) -> Any:
    """An event is JSON, a command is a form, and an interaction is JSON inside a form."""
    form = form_fields(request)
    if form is None:
        return request.json()
    return parse_json(form["payload"].encode()) if "payload" in form else form
