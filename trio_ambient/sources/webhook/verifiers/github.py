"""GitHub's webhooks."""

from binascii import hexlify

from ..bodies import parse_json
from ..request import Delivery, Reply, WebhookRequest
from .base import Secrets, SecretVerifier, form_fields, required_header


class GitHubVerifier(SecretVerifier):
    """Checks ``X-Hub-Signature-256``, takes either content type, and answers ``ping``.

    The trigger's id is ``X-GitHub-Delivery``, which a redelivery repeats.

    Args:
        secret: The webhook's secret. A list gives several, while one is being rotated.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("x-hub-signature-256", "x-hub-signature")

    def __init__(self, secret: Secrets, *, principal: str = "github") -> None:
        super().__init__(secret, principal)

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-hub-signature-256")
        self._check_signature(request.body, [signature], lambda mac: b"sha256=" + hexlify(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        if request.header("x-github-event") == "ping":
            return Reply(200, "pong\n")
        form = form_fields(request)
        if form is not None and "payload" not in form:
            raise ValueError("the form has no 'payload' field")
        payload = request.json() if form is None else parse_json(form["payload"].encode())
        return Delivery(payload, request.header("x-github-delivery"))
