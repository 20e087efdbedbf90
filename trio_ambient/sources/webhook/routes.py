"""Which trigger answers which path, and how many replies are still to be sent."""

import trio

from ...errors import AmbientError
from ..delivery import Deliver
from .endpoint import Endpoint
from .receipts import Runs
from .waits import Waits


class Routes:
    def __init__(self, health_path: str | None, max_connections: int) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.health_path = health_path
        self.waits = Waits(max_connections)
        self.unsent_replies = 0  # to requests that have arrived whole
        self._waiting_for_flush = trio.lowlevel.ParkingLot()

    @property
    def healthy(self) -> bool:
        return any(endpoint.deliver for endpoint in self.endpoints.values())

    @property
    def default_endpoint(self) -> Endpoint | None:
        """Records the refusals that belong to no path, so that each is counted once."""
        declared = self.endpoints.values()
        return min(declared, key=lambda endpoint: endpoint.deliver is None, default=None)

    def find(self, path: str) -> tuple[Endpoint | None, str | None]:
        """The path's endpoint and, for ``<path>/runs/<id>``, the id."""
        if (endpoint := self.endpoints.get(path)) is not None:
            return endpoint, None
        base, runs, run_id = path.rpartition("/runs/")
        endpoint = self.endpoints.get(base) or self.endpoints.get(base + "/")
        return (endpoint, run_id) if runs and endpoint and endpoint.receipts else (None, None)

    def declare(self, endpoint: Endpoint) -> None:
        """A declared path answers 503, not 404, while its trigger is not running."""
        if endpoint.path == self.health_path:
            raise ValueError(f"{endpoint.path!r} is already the health path")
        self.endpoints.setdefault(endpoint.path, endpoint)

    def open(self, endpoint: Endpoint, deliver: Deliver, runs: Runs | None) -> None:
        if self.endpoints[endpoint.path].deliver is not None:
            raise AmbientError(
                "agent.ambient.webhook_bind_failed",
                f"a running trigger already answers {endpoint.path!r}",
            )
        self.endpoints[endpoint.path] = endpoint
        endpoint.deliver, endpoint.runs = deliver, runs

    def close(self, endpoint: Endpoint) -> None:
        endpoint.deliver = endpoint.runs = None
        self.waits.release_all()  # a mount's requests are the host's tasks, so no cancel ends them

    def reply_sent(self) -> None:
        self.unsent_replies -= 1
        if self._waiting_for_flush and not self.unsent_replies:
            self._waiting_for_flush.unpark_all()

    async def flush(self) -> None:
        if self.unsent_replies:
            # Release `Prefer: wait` replies on every path: this stop may close their connections.
            with self.waits.released():
                await self._waiting_for_flush.park()
