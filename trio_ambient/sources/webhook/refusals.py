"""Every reason for which a request is refused, with its reply and how it is logged."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from .request import Reply

logger = logging.getLogger("trio_ambient.triggers.webhook")


class _Rule(NamedTuple):
    status: int
    log_level: int  # INFO for what scanners and an orderly stop cause, WARNING for the rest
    message: str = ""


_LATER = "cannot accept this now; send it again later"

REASONS = {
    "malformed_request": _Rule(400, logging.INFO, "this is not valid HTTP/1.1"),
    "headers_too_large": _Rule(431, logging.WARNING, "the headers are too large"),
    "not_found": _Rule(404, logging.INFO, "no webhook at this path"),
    "method_not_allowed": _Rule(405, logging.INFO, "use POST"),
    "from_browser": _Rule(403, logging.WARNING, "requests from web pages need a verifier"),
    "body_too_large": _Rule(413, logging.WARNING),
    "body_timeout": _Rule(408, logging.WARNING, "the body did not arrive in time"),
    "unauthorized": _Rule(401, logging.WARNING),  # no message, so that guesses teach nothing
    "unsupported_encoding": _Rule(415, logging.WARNING),
    "bad_content": _Rule(400, logging.WARNING),
    "shared_run": _Rule(409, logging.INFO),
    "tenant_full": _Rule(429, logging.INFO, "too many are waiting; send it again later"),
    "queue_full": _Rule(503, logging.WARNING, _LATER),
    "store_unavailable": _Rule(503, logging.WARNING, "cannot reach this run now; ask again later"),
    "not_running": _Rule(503, logging.INFO, _LATER),
    "internal_error": _Rule(500, logging.ERROR, "the receiver failed; its log says why"),
}


class Refusal(Exception):
    """Raised to refuse a request for one of the ``REASONS``.

    The sender is told ``message``, in place of the reason's own. Only the log gets ``detail``.
    """

    def __init__(
        self,
        reason: str,
        message: str = "",
        *,
        detail: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(reason)
        rule = REASONS[reason]
        message = message or rule.message
        self.reason = reason
        self.detail = detail or message
        body = f"{message}\n".encode(errors="replace") if message else b""
        self.reply = Reply(rule.status, body, headers=headers or {})

    def log(self, source: str, delivery_id: str | None) -> None:
        logger.log(
            REASONS[self.reason].log_level,
            "%r answered %d (%s)%s: %r",
            source,
            self.reply.status,
            self.reason,
            f" to the delivery {delivery_id[:100]!r}" if delivery_id else "",
            self.detail,
            exc_info=self.__cause__,
        )
