"""``WebhookTrigger``: one trigger for each POST."""

import trio

from ...errors import AmbientError
from ..delivery import Deliver
from ..source import EventSource
from .envelopes import ENVELOPES
from .mount import WebhookMount
from .request import WebhookVerifier
from .routes import Endpoint
from .server import WebhookServer


class WebhookTrigger(EventSource):
    """Answers POSTs to ``path``. ``port`` is a number, ``WebhookServer`` or ``WebhookMount``."""

    def __init__(
        self,
        port: int | WebhookServer | WebhookMount,
        path: str,
        *,
        host: str = "127.0.0.1",
        verifier: WebhookVerifier | None = None,
        max_body_bytes: int = 1024 * 1024,
        accept_non_json: bool = False,
        envelope: str | None = None,
        engine: str = "hypercorn",
        name: str | None = None,
    ) -> None:
        if not path.startswith("/") or "?" in path:
            raise ValueError(f"path must start with '/' and have no query, not {path!r}")
        if max_body_bytes < 0:
            raise ValueError(f"max_body_bytes cannot be negative, not {max_body_bytes!r}")
        if verifier is not None and not callable(getattr(verifier, "verify", None)):
            raise TypeError(f"verifier must be a WebhookVerifier, not a {type(verifier).__name__}")
        if envelope is not None and envelope not in ENVELOPES:
            raise ValueError(f"envelope must be one of {sorted(ENVELOPES)}, not {envelope!r}")
        if envelope is not None and hasattr(verifier, "interpret"):
            raise ValueError("this verifier reads the body itself, so it cannot have an envelope")
        if not isinstance(port, WebhookServer | WebhookMount):
            port = WebhookServer(port, host=host, engine=engine)
        elif (host, engine) != ("127.0.0.1", "hypercorn"):
            raise ValueError("`host` and `engine` belong to the server that was passed")
        self.name = name or f"webhook:{path}"
        self._server = port
        self._endpoint = Endpoint(
            source=self.name,
            path=path,
            verifier=verifier,
            max_body_bytes=max_body_bytes,
            accept_non_json=accept_non_json,
            unwrap=None if envelope is None else ENVELOPES[envelope],
        )
        self._server._routes.declare(self._endpoint)

    @property
    def port(self) -> int | None:
        """The bound port, or ``None`` while not listening."""
        return self._server.port

    @property
    def url(self) -> str | None:
        """Where to POST, or ``None`` while not listening."""
        return self._server.url and self._server.url + self._endpoint.path

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Serve until cancelled, which closes the port and every connection at once."""
        if self._endpoint.verifier is None and (reason := self._server._why_verify()):
            raise AmbientError(
                "agent.ambient.webhook_unauthenticated",
                f"{self.name} has no verifier, and {reason}",
            )
        self._server._routes.open(self._endpoint, deliver)
        try:
            await self._server._serve(task_status)
        finally:
            self._endpoint.deliver = None

    async def flush(self) -> None:
        await self._server._routes.flush()

    def __repr__(self) -> str:
        return f"<WebhookTrigger {self.name!r}>"
