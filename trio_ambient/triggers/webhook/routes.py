"""Which trigger answers which path, and how many replies are owed."""

import attrs
import trio

from ...errors import AmbientError
from ..delivery import Deliver
from .envelopes import Unwrap
from .request import WebhookVerifier


@attrs.define(eq=False, kw_only=True)
class Endpoint:
    """What the reply table needs to know of one trigger."""

    source: str
    path: str
    verifier: WebhookVerifier | None = attrs.field(repr=False)
    max_body_bytes: int
    accept_non_json: bool
    unwrap: Unwrap | None
    deliver: Deliver | None = None  # set while the trigger runs


class Routes:
    def __init__(self, health_path: str | None) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.health_path = health_path
        self.owed = 0
        self._flushers = trio.lowlevel.ParkingLot()

    @property
    def healthy(self) -> bool:
        return any(endpoint.deliver for endpoint in self.endpoints.values())

    def declare(self, endpoint: Endpoint) -> None:
        """A declared path answers 503, not 404, while its trigger is not running."""
        if endpoint.path == self.health_path:
            raise ValueError(f"{endpoint.path!r} is already the health path")
        self.endpoints.setdefault(endpoint.path, endpoint)

    def open(self, endpoint: Endpoint, deliver: Deliver) -> None:
        if self.endpoints[endpoint.path].deliver is not None:
            raise AmbientError(
                "agent.ambient.webhook_bind_failed",
                f"a running trigger already answers {endpoint.path!r}",
            )
        self.endpoints[endpoint.path] = endpoint
        endpoint.deliver = deliver

    def reply_sent(self) -> None:
        self.owed -= 1
        if self._flushers and not self.owed:
            self._flushers.unpark_all()

    async def flush(self) -> None:
        if self.owed:
            await self._flushers.park()
