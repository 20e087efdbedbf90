"""Meta's webhooks: Facebook, Instagram, Messenger and WhatsApp."""

from binascii import hexlify

from ..request import Reply, WebhookRejected, WebhookRequest
from .base import Secrets, SecretVerifier, any_match, required_header


class MetaVerifier(SecretVerifier):
    """Checks ``X-Hub-Signature-256``, and answers the GET with which Meta checks an address.

    Args:
        secret: The app secret. A list gives several, while one is being rotated.
        verify_token: The string that you entered as "Verify token" in the app's dashboard.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("x-hub-signature-256", "x-hub-signature")

    def __init__(self, secret: Secrets, *, verify_token: str, principal: str = "meta") -> None:
        super().__init__(secret, principal)
        self._verify_token = self._checked_key(verify_token)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        if request.method != "GET" or request.query_param("hub.mode") != "subscribe":
            return None
        offered = request.query_param("hub.verify_token") or ""
        if not any_match([offered.encode()], [self._verify_token]):
            raise WebhookRejected("hub.verify_token does not match")
        return Reply(200, request.query_param("hub.challenge") or "")

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-hub-signature-256")
        self._check_signature(request.body, [signature], lambda mac: b"sha256=" + hexlify(mac))
        return self.principal
