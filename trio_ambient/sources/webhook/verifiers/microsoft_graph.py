"""Microsoft Graph's change and lifecycle notifications."""

import trio

from ..bodies import INLINE_BYTES
from ..request import Delivery, Reply, WebhookRejected, WebhookRequest
from .base import Secrets, SecretVerifier, any_match, text_at


class MicrosoftGraphVerifier(SecretVerifier):
    """Checks each notification's ``clientState``, and answers Graph's ``validationToken``.

    The payload is the whole body, ``{"value": [...]}``, with ``clientState`` left out.

    Args:
        secret: The subscription's ``clientState``. A list gives several.
        principal: What ``trigger.principal`` is set to.
    """

    def __init__(self, secret: Secrets, *, principal: str = "microsoft-graph") -> None:
        super().__init__(secret, principal)
        self._parsing = trio.CapacityLimiter(1)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        token = request.query_param("validationToken") if request.method == "POST" else None
        return None if token is None else Reply(200, token)

    async def verify(self, request: WebhookRequest) -> str:
        """Return the principal. Cancellation waits for a large body that is being parsed."""
        # The secret is in the body, so anyone can have us parse one. That must stall no task.
        if len(request.body) <= INLINE_BYTES:
            self._check_client_states(request)
        else:
            await trio.to_thread.run_sync(self._check_client_states, request, limiter=self._parsing)
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery:
        payload = request.json()
        for notification in payload["value"]:
            del notification["clientState"]
        return Delivery(payload)

    def _check_client_states(self, request: WebhookRequest) -> None:
        try:
            payload = request.json()
        except ValueError:
            raise WebhookRejected("the body is not JSON") from None
        notifications = payload.get("value") if isinstance(payload, dict) else None
        if not isinstance(notifications, list) or not notifications:
            raise WebhookRejected("the body has no notifications")
        for notification in notifications:
            state = text_at(notification, "clientState") or ""
            if not any_match([state.encode(errors="surrogatepass")], self._keys):
                raise WebhookRejected("a clientState does not match")
