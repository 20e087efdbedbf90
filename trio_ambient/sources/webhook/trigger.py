"""``WebhookTrigger``: one trigger for each POST."""

import re
from collections.abc import Callable

import trio

from ...errors import AmbientError
from ...run.handle import RunHandle
from ..delivery import Deliver
from ..source import EventSource
from .bodies import require_forms_extra
from .credentials import CREDENTIAL_HEADERS
from .endpoint import Endpoint
from .envelopes import ENVELOPES
from .receipts import Runs
from .request import WebhookVerifier
from .server import WebhookMount, WebhookServer

MAX_BODY_BYTES = 1024 * 1024


class WebhookTrigger(EventSource):
    """Emits a trigger for each POST to ``path``, and answers 200 once it is accepted.

    A body is read as JSON whatever its media type, since many senders mislabel it. Numbers must be
    finite, nesting may be 100 levels deep, and a form may have 1,000 fields. Headers may take
    32 KiB. The bodies that one server is receiving may take 128 MiB beyond 1 MiB each, and past
    that a large one gets 503.

    A refused request makes no trigger, with two exceptions: a store may hold a trigger whose commit
    outlasted the wait for the queue, and a batch may be accepted in part. Ids absorb the resend.

    Args:
        port: A number (0 picks a free one), a ``WebhookServer`` or a ``WebhookMount``.
        path: The path to answer, such as ``/github``.
        host: The address to listen on. Any but loopback needs a verifier.
        verifier: Decides who sent each request, and answers that sender's handshakes.
        max_body_bytes: The largest body, before and after any gzip is undone. The default is
            1 MiB, or as much as the verifier's or the envelope's provider may send.
        accept_non_json: Take a body that is not JSON as text, and do not refuse it.
        accept_forms: Take URL-encoded and multipart forms, as dicts. Needs the ``forms`` extra.
        id_header: A header whose value is the trigger's id, so that a resend does not run again.
            It comes before any id that the verifier gives, and may have 255 characters.
        receipts: Name the run in each 200, and let its sender read or cancel it at
            ``<path>/runs/<id>``.
        envelope: ``"pubsub"`` or ``"cloudevents"``, to unwrap the payload and its id.
        engine: ``"hypercorn"``, or ``"httptools"``, which needs the ``fast`` extra.
        name: The triggers' source. By default ``webhook:<path>``.
    """

    can_refuse = True  # a full tenant's sender gets a 429 at once
    _has_new_payloads = True

    def __init__(
        self,
        port: int | WebhookServer | WebhookMount,
        path: str,
        *,
        host: str = "127.0.0.1",
        verifier: WebhookVerifier | None = None,
        max_body_bytes: int | None = None,
        accept_non_json: bool = False,
        accept_forms: bool = False,
        id_header: str | None = None,
        receipts: bool = False,
        envelope: str | None = None,
        engine: str = "hypercorn",
        name: str | None = None,
    ) -> None:
        if not path.startswith("/") or "?" in path:
            raise ValueError(f"path must start with '/' and have no query, not {path!r}")
        if verifier is not None and not callable(getattr(verifier, "verify", None)):
            raise TypeError(f"verifier must be a WebhookVerifier, not a {type(verifier).__name__}")
        if envelope is not None and envelope not in ENVELOPES:
            raise ValueError(f"envelope must be one of {sorted(ENVELOPES)}, not {envelope!r}")
        if max_body_bytes is None:
            defaults = (verifier, ENVELOPES.get(envelope or ""))
            sizes = (getattr(each, "max_body_bytes", 0) for each in defaults)
            max_body_bytes = max(MAX_BODY_BYTES, *sizes)
        if max_body_bytes < 0:
            raise ValueError(f"max_body_bytes cannot be negative, not {max_body_bytes!r}")
        if envelope is not None and hasattr(verifier, "interpret"):
            raise ValueError("this verifier reads the body itself, so it cannot have an envelope")
        if accept_forms and (envelope is not None or hasattr(verifier, "interpret")):
            raise ValueError("accept_forms has no effect: the envelope or verifier reads the body")
        if accept_forms:
            require_forms_extra()
        if id_header is not None and envelope is not None:
            raise ValueError("id_header has no effect: the envelope gives each trigger its id")
        if not isinstance(port, WebhookServer | WebhookMount):
            port = WebhookServer(port, host=host, engine=engine)
        elif (host, engine) != ("127.0.0.1", "hypercorn"):
            raise ValueError("`host` and `engine` belong to the server that was passed")
        self.name = name or f"webhook:{path}"
        self._server = port
        self._next_runs: Runs | None = None
        self._endpoint = Endpoint(
            source=self.name,
            path=path,
            verifier=verifier,
            max_body_bytes=max_body_bytes,
            accept_non_json=accept_non_json,
            accept_forms=accept_forms,
            id_header=None if id_header is None else _header_name(id_header),
            envelope=None if envelope is None else ENVELOPES[envelope],
            receipts=receipts,
        )
        if self._endpoint.id_header in (*CREDENTIAL_HEADERS, *self._endpoint.secret_headers):
            raise ValueError("id_header names a secret header, and ids are logged and stored")
        self._server._routes.declare(self._endpoint)

    @property
    def port(self) -> int | None:
        """The bound port, or ``None`` while not listening."""
        return self._server.port

    @property
    def url(self) -> str | None:
        """Where to POST, or ``None`` while not listening."""
        return self._server.url and self._server.url + self._endpoint.path

    def refusals(self) -> dict[str, int]:
        """How many requests were refused since this object was made, by reason.

        Every reason is there, zeros included. On a shared server, requests for no trigger's path
        are counted by one of the running triggers.
        """
        return dict(self._endpoint.refusals)

    def use_runs(self, queue: str, handle: Callable[[str], RunHandle]) -> None:
        """Called by the ambient agent that is about to run this, so that receipts find its runs."""
        self._next_runs = Runs(queue, handle)

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Serve until cancelled, which frees the port at once and then closes the connections."""
        runs, self._next_runs = self._next_runs, None
        if self._endpoint.verifier is None and (reason := self._server._why_verifier_is_needed()):
            raise AmbientError(
                "agent.ambient.webhook_unauthenticated",
                f"{self.name} has no verifier, and {reason}",
            )
        self._server._routes.open(self._endpoint, deliver, runs)
        try:
            await self._server._serve(task_status)
        finally:
            self._server._routes.close(self._endpoint)

    async def flush(self) -> None:
        """End every ``Prefer: wait``, and wait for the replies. Cancelling stops only the wait."""
        await self._server._routes.flush()

    def __repr__(self) -> str:
        return f"<WebhookTrigger {self.name!r}>"


def _header_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError(f"id_header must be a header's name such as 'x-request-id', not {name!r}")
    return name.lower()
