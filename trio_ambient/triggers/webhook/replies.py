"""The reply table. It knows no HTTP server: every engine, and the ASGI mount, calls ``answer``."""

import inspect
import logging
from collections.abc import Iterable, Sequence

import trio

from ...errors import IntakeClosed
from ...events import TriggerEvent
from .bodies import gunzip, parse_json
from .exchange import Exchange, declared_length
from .request import Delivery, Reply, WebhookRejected, WebhookRequest, WebhookVerifier
from .routes import Endpoint, Routes

logger = logging.getLogger("trio_ambient.triggers.webhook")

QUEUE_WAIT_SECONDS = 2.0
VERIFY_SECONDS = 10.0

ACCEPTED = Reply(200)
UNAUTHORIZED = Reply(401)  # bare, so that credentials cannot be probed
FROM_BROWSER = Reply(403, "requests from web pages need a verifier\n")
NOT_FOUND = Reply(404, "no webhook at this path\n")
NOT_POST = Reply(405, "use POST\n")
TOO_SLOW = Reply(408, "the body did not arrive in time\n")
UNKNOWN_ENCODING = Reply(415, "the only supported Content-Encoding is gzip\n")
HEADERS_TOO_LARGE = Reply(431, "the headers are too large\n")
BROKEN = Reply(500, "the receiver failed; its log says why\n")
UNAVAILABLE = Reply(503, "cannot accept this now; send it again later\n")

_CREDENTIALS = frozenset({"authorization", "proxy-authorization", "cookie"})


class _Answered(Exception):
    """Leaves the table early."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


async def answer(routes: Routes, exchange: Exchange) -> None:
    """Reply to one request. A 200 is sent only after its triggers have been accepted."""
    try:
        endpoint, headers = _check_head(routes, exchange)
        body = await _read_body(endpoint, exchange, headers)
    except _Answered as early:
        await exchange.send(early.reply)
        return
    routes.owed += 1
    try:
        try:
            triggers = await _triggers_in(endpoint, headers, body, exchange.query)
            reply = await _deliver(endpoint, triggers)
        except _Answered as early:
            reply = early.reply
        except Exception:
            logger.exception("%r could not handle a request", endpoint.source)
            reply = BROKEN
        await exchange.send(reply)
    finally:
        routes.reply_sent()


def _check_head(routes: Routes, exchange: Exchange) -> tuple[Endpoint, dict[str, str]]:
    if exchange.headers is None:
        raise _Answered(HEADERS_TOO_LARGE)
    endpoint = routes.endpoints.get(exchange.path)
    if endpoint is None:
        if exchange.path == routes.health_path and exchange.method in ("GET", "HEAD"):
            raise _Answered(Reply(200, "ok\n") if routes.healthy else UNAVAILABLE)
        raise _Answered(NOT_FOUND)
    if exchange.method != "POST":
        raise _Answered(NOT_POST)
    if endpoint.verifier is None and "origin" in exchange.headers:
        raise _Answered(FROM_BROWSER)  # any page that the user visits can POST to loopback
    return endpoint, exchange.headers


async def _read_body(endpoint: Endpoint, exchange: Exchange, headers: dict[str, str]) -> bytes:
    limit = endpoint.max_body_bytes
    try:
        body = None if declared_length(headers) > limit else await exchange.read_body(limit)
    except trio.TooSlowError:
        raise _Answered(TOO_SLOW) from None
    if body is None:
        raise _too_large(endpoint)
    return body


async def _triggers_in(
    endpoint: Endpoint, headers: dict[str, str], body: bytes, query: str
) -> list[TriggerEvent]:
    verifier, principal, request = endpoint.verifier, None, None
    secret = getattr(verifier, "secret_headers", ()) or ()
    try:
        if verifier is not None:
            request = WebhookRequest(headers, body, query=query)
            principal = await _verify(verifier, request)
            # Before an envelope can copy them into the payload.
            _remove(headers, [secret] if isinstance(secret, str) else secret)
        deliveries = _interpret(endpoint, request, headers, body)
    except WebhookRejected as rejection:
        logger.warning("%r rejected a request: %r", endpoint.source, rejection.reason)
        raise _Answered(UNAUTHORIZED) from None
    if request is not None and not secret:
        _remove(headers, request._headers_read)
    if not _CREDENTIALS.isdisjoint(headers):
        _remove(headers, _CREDENTIALS)
    return [
        TriggerEvent(endpoint.source, each.payload, principal, headers=headers, id=str(each.id))
        if each.id
        else TriggerEvent(endpoint.source, each.payload, principal, headers=headers)
        for each in deliveries
    ]


async def _verify(verifier: WebhookVerifier, request: WebhookRequest) -> str:
    principal = verifier.verify(request)
    if inspect.isawaitable(principal):
        with trio.fail_after(VERIFY_SECONDS):
            principal = await principal
    if not isinstance(principal, str) or not principal:
        raise WebhookRejected(f"the verifier gave no principal, but a {type(principal).__name__}")
    return principal


def _interpret(
    endpoint: Endpoint, request: WebhookRequest | None, headers: dict[str, str], body: bytes
) -> Sequence[Delivery]:
    interpret = getattr(endpoint.verifier, "interpret", None)
    try:
        content = _decoded(endpoint, headers, body) if "content-encoding" in headers else body
        if endpoint.unwrap is not None:
            return endpoint.unwrap(headers, content)
        if interpret is None or request is None:
            return (Delivery(_payload(endpoint, content)),)
        request.content = content
        meaning = interpret(request)
    except ValueError as error:
        logger.info("%r could not read a body: %r", endpoint.source, str(error))
        raise _Answered(Reply(400, f"{error}\n".encode(errors="replace"))) from None
    if isinstance(meaning, Reply):
        raise _Answered(meaning)
    if not isinstance(meaning, Delivery):
        raise TypeError(f"interpret must return a Delivery or Reply, not {type(meaning).__name__}")
    return (meaning,)


def _decoded(endpoint: Endpoint, headers: dict[str, str], body: bytes) -> bytes:
    encoding = headers["content-encoding"].lower()
    if encoding in ("", "identity", "utf-8"):  # the last is a common slip for the charset
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise _Answered(UNKNOWN_ENCODING)
    if (content := gunzip(body, endpoint.max_body_bytes)) is None:
        raise _too_large(endpoint)
    return content


def _payload(endpoint: Endpoint, content: bytes) -> object:
    try:
        return parse_json(content)
    except ValueError:
        if endpoint.accept_non_json:
            return content.decode("utf-8-sig", errors="replace")
        raise


async def _deliver(endpoint: Endpoint, triggers: list[TriggerEvent]) -> Reply:
    if (deliver := endpoint.deliver) is None:
        return UNAVAILABLE
    try:
        with trio.move_on_after(QUEUE_WAIT_SECONDS):
            for trigger in triggers:
                await deliver(trigger)
            return ACCEPTED
    except IntakeClosed:
        return UNAVAILABLE
    logger.warning("%r answered 503: the queue did not take a trigger in time", endpoint.source)
    return UNAVAILABLE


def _too_large(endpoint: Endpoint) -> _Answered:
    return _Answered(Reply(413, f"the body is over {endpoint.max_body_bytes} bytes\n"))


def _remove(headers: dict[str, str], names: Iterable[str]) -> None:
    for name in names:
        headers.pop(name.lower(), None)
