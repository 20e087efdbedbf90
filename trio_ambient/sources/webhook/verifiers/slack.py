"""Slack's events, slash commands and interactions."""

import logging
from binascii import hexlify
from typing import Any

from ..bodies import parse_json
from ..forms import is_urlencoded
from ..request import Delivery, Reply, WebhookRequest
from .base import Secrets, TimedVerifier, form_fields, required_header, text_at

logger = logging.getLogger("trio_ambient.triggers.webhook")

_MAX_SSL_CHECK_BYTES = 1024


class SlackVerifier(TimedVerifier):
    """Checks ``X-Slack-Signature`` with the app's signing secret, and answers Slack's checks.

    The trigger's id is the ``event_id``, or the ``trigger_id`` of a command or an interaction.

    Args:
        secret: The app's signing secret. A list gives several, while one is being rotated.
        tolerance: How many seconds the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("x-slack-signature",)

    def __init__(
        self, secret: Secrets, *, tolerance: float = 300.0, principal: str = "slack"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        """Slack tests a command's certificate with a small form, which it does not sign."""
        body = request.body
        if len(body) > _MAX_SSL_CHECK_BYTES or not is_urlencoded(body, request._content_type):
            return None
        return Reply(200) if b"ssl_check=1" in body.strip().split(b"&") else None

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
        if text_at(payload, "type") == "app_rate_limited":  # a notice, and not an event
            logger.warning(
                "Slack is dropping events of the team %r: the app is over its rate limit",
                text_at(payload, "team_id"),
            )
            return Reply(200)
        return Delivery(payload, text_at(payload, "event_id") or text_at(payload, "trigger_id"))


def _payload(request: WebhookRequest) -> Any:
    """An event is JSON, a command is a form, and an interaction is JSON inside a form."""
    form = form_fields(request)
    if form is None:
        return request.json()
    return parse_json(form["payload"].encode()) if "payload" in form else form
