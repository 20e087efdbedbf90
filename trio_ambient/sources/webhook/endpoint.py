"""One trigger's settings and counts, as the code that answers its requests sees them."""

import attrs
import trio

from ..delivery import Deliver
from .envelopes import Envelope
from .receipts import Runs
from .refusals import REASONS, Refusal
from .request import WebhookVerifier

CREDENTIAL_HEADERS = frozenset({"authorization", "proxy-authorization", "cookie"})

# Senders' own names for a delivery. They are logged with a refusal, so that it can be resent.
_DELIVERY_HEADERS = ("x-github-delivery", "webhook-id", "svix-id", "ce-id")


@attrs.define(eq=False, kw_only=True)
class Endpoint:
    source: str
    path: str
    verifier: WebhookVerifier | None = attrs.field(repr=False)
    max_body_bytes: int
    accept_non_json: bool
    accept_forms: bool
    id_header: str | None
    envelope: Envelope | None
    receipts: bool
    deliver: Deliver | None = None  # set while the trigger runs
    runs: Runs | None = None  # likewise, if an ambient agent runs it
    refusals: dict[str, int] = attrs.field(factory=lambda: dict.fromkeys(REASONS, 0))
    # One thread at a time decodes large bodies. More would only compete with Trio's for the GIL.
    decoding: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1))

    @property
    def secret_headers(self) -> list[str]:
        """The headers that the verifier names as secret, in lower case."""
        names = getattr(self.verifier, "secret_headers", None) or ()
        return [name.lower() for name in ([names] if isinstance(names, str) else names)]

    def record(self, refusal: Refusal, headers: dict[str, str]) -> None:
        """Count a refusal and log it."""
        self.refusals[refusal.reason] += 1
        names = (self.id_header, *_DELIVERY_HEADERS)
        ids = [headers[n] for n in names if n in headers and n not in self.secret_headers]
        refusal.log(self.source, ids[0] if ids else None)

    def too_large(self, size: str) -> Refusal:
        limit = self.max_body_bytes
        return Refusal(
            "body_too_large",
            f"the body is over {limit} bytes",
            detail=f"{size}, and max_body_bytes is {limit}",
        )
