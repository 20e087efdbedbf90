"""Decide the reply to a request. Every engine, and the ASGI mount, calls ``answer``."""

import math
import re

import trio

from ...errors import AmbientError, IntakeClosed
from ...events import TriggerEvent
from ...run.handle import RunHandle
from ..delivery import with_patience
from .endpoint import CREDENTIAL_HEADERS, Endpoint
from .exchange import Exchange, declared_length
from .payloads import read_deliveries
from .receipts import Receipts, no_such_run
from .refusals import Refusal
from .request import Reply, WebhookRejected, WebhookRequest
from .routes import Routes
from .verification import answer_handshake, verify
from .waits import preferred_wait

QUEUE_WAIT_SECONDS = 2.0
MAX_ID_LENGTH = 255

OK = Reply(200)

_HOST_NAME = re.compile(r"(?!null$)[\w.-]+")  # a browser's Origin is a URL, or "null"


async def answer(routes: Routes, exchange: Exchange) -> None:
    """Reply to one request. A POST's 200 is sent only after its triggers have been accepted."""
    endpoint, run_id = routes.find(exchange.path)
    if endpoint is None:
        await exchange.send(_reply_to_other_path(routes, exchange))
        return
    headers = exchange.headers or {}
    try:
        (_check_head if run_id is None else _check_head_for_run)(endpoint, exchange)
        body = await _read_body(endpoint, exchange, headers)
    except Refusal as refusal:
        endpoint.record(refusal, headers)
        await exchange.send(refusal.reply)
        return
    routes.unsent_replies += 1  # from here on, an orderly stop waits for the reply
    try:
        try:
            if run_id is None:
                reply = await _handle(routes, endpoint, exchange, headers, body)
            else:
                reply = await _handle_run(routes, endpoint, exchange, body, run_id)
        except Exception as error:
            endpoint.record(refused := _as_refusal(error), headers)
            reply = refused.reply
        await exchange.send(reply)
    finally:
        routes.reply_sent()


def refuse_without_path(routes: Routes, refusal: Refusal) -> Reply:
    """Record the refusal of a request that is for no trigger, or too broken to say for which."""
    if (endpoint := routes.default_endpoint) is not None:
        endpoint.record(refusal, {})
    return refusal.reply


def _reply_to_other_path(routes: Routes, exchange: Exchange) -> Reply:
    if exchange.headers is None:
        return refuse_without_path(routes, Refusal("headers_too_large"))
    if exchange.path == routes.health_path and exchange.method in ("GET", "HEAD"):
        return Reply(200, "ok\n") if routes.healthy else Refusal("not_running").reply
    return refuse_without_path(routes, Refusal("not_found"))  # not logged: a path can be a secret


def _check_head(endpoint: Endpoint, exchange: Exchange) -> None:
    if exchange.headers is None:
        raise Refusal("headers_too_large")
    if exchange.method not in ("POST", "HEAD", "GET", "OPTIONS"):
        raise Refusal("method_not_allowed")
    # Any page that the user visits can POST to loopback.
    if endpoint.verifier is None and exchange.method == "POST" and "origin" in exchange.headers:
        names_sender = endpoint.envelope is not None and endpoint.envelope.sends_origin
        if not (names_sender and _HOST_NAME.fullmatch(exchange.headers["origin"])):
            raise Refusal("from_browser")


def _check_head_for_run(endpoint: Endpoint, exchange: Exchange) -> None:
    if exchange.headers is None:
        raise Refusal("headers_too_large")
    if exchange.method not in ("GET", "HEAD", "DELETE"):
        allow = {"allow": "GET, HEAD, DELETE"}
        raise Refusal("method_not_allowed", "use GET or DELETE", headers=allow)
    if endpoint.verifier is None and "origin" in exchange.headers:
        raise Refusal("from_browser")


async def _read_body(endpoint: Endpoint, exchange: Exchange, headers: dict[str, str]) -> bytes:
    if (length := declared_length(headers)) > endpoint.max_body_bytes:
        raise endpoint.too_large(f"the body has {length} bytes")
    try:
        body = await exchange.read_body(endpoint.max_body_bytes)
    except trio.TooSlowError:
        raise Refusal("body_timeout") from None
    if body is None:
        raise endpoint.too_large("the body passed the limit as it arrived")
    return body


async def _handle(
    routes: Routes, endpoint: Endpoint, exchange: Exchange, headers: dict[str, str], body: bytes
) -> Reply:
    if exchange.method == "HEAD":
        if endpoint.deliver is None:
            raise Refusal("not_running")
        return OK
    request = principal = None
    if endpoint.verifier is not None:
        request = WebhookRequest(headers, body, query=exchange.query, method=exchange.method)
        if (reply := await answer_handshake(endpoint.verifier, request)) is not None:
            return reply
    if exchange.method != "POST":
        envelope = endpoint.envelope
        if envelope is None or (reply := envelope.handshake(exchange.method, headers)) is None:
            raise Refusal("method_not_allowed")
        return reply
    if endpoint.verifier is not None and request is not None:
        principal = await verify(endpoint.verifier, request)
    triggers = await _make_triggers(endpoint, request, principal, headers, body)
    if isinstance(triggers, Reply):
        return triggers
    runs = endpoint.runs  # read before the await: it is cleared if the trigger stops meanwhile
    handles = await _deliver(endpoint, triggers)
    if not endpoint.receipts:
        return OK
    del triggers  # a parsed body can be tens of megabytes, and the reply may be held
    receipts = Receipts(runs, endpoint.source, principal, routes.waits)
    if endpoint.envelope is not None and endpoint.envelope.is_batch(headers):
        return await receipts.for_deliveries(handles)
    return await receipts.for_delivery(handles[0], preferred_wait(headers))


async def _handle_run(
    routes: Routes, endpoint: Endpoint, exchange: Exchange, body: bytes, run_id: str
) -> Reply:
    headers, principal = exchange.headers or {}, None
    if endpoint.verifier is not None:
        request = WebhookRequest(headers, body, query=exchange.query, method=exchange.method)
        principal = await verify(endpoint.verifier, request)
    if endpoint.deliver is None:
        raise Refusal("not_running")
    receipts = Receipts(endpoint.runs, endpoint.source, principal, routes.waits)
    act = receipts.cancel if exchange.method == "DELETE" else receipts.get
    try:
        return await act(run_id, preferred_wait(headers))
    except AmbientError as error:
        if error.code == "run.not_found":
            raise no_such_run() from None
        if error.code == "store.unavailable":
            raise Refusal("store_unavailable") from None
        raise


async def _make_triggers(
    endpoint: Endpoint,
    request: WebhookRequest | None,
    principal: str | None,
    headers: dict[str, str],
    body: bytes,
) -> list[TriggerEvent] | Reply:
    header_id = headers.get(endpoint.id_header) if endpoint.id_header else None
    if header_id and len(header_id) > MAX_ID_LENGTH:
        raise Refusal("bad_content", f"{endpoint.id_header} is over {MAX_ID_LENGTH} characters")
    secret = [] if request is None else endpoint.secret_headers
    for name in secret:  # first, since an envelope copies some headers into the payload
        headers.pop(name, None)
    deliveries = await read_deliveries(endpoint, request, headers, body)
    if isinstance(deliveries, Reply):
        return deliveries
    hidden = CREDENTIAL_HEADERS
    if request is not None and not secret:  # then any header that the verifier read may be secret
        hidden |= request._headers_read
    if not hidden.isdisjoint(headers):
        headers = {name: value for name, value in headers.items() if name not in hidden}
    return [
        TriggerEvent(endpoint.source, each.payload, principal, headers=headers, id=str(id))
        if (id := header_id or each.id)
        else TriggerEvent(endpoint.source, each.payload, principal, headers=headers)
        for each in deliveries
    ]


async def _deliver(endpoint: Endpoint, triggers: list[TriggerEvent]) -> list[RunHandle | None]:
    if (deliver := endpoint.deliver) is None:
        raise Refusal("not_running")
    try:
        if len(triggers) == 1:
            return [await with_patience(deliver, QUEUE_WAIT_SECONDS)(triggers[0])]
        with trio.fail_after(QUEUE_WAIT_SECONDS):
            return [await deliver(trigger) for trigger in triggers]
    except trio.TooSlowError:
        raise Refusal("queue_full", detail="the queue did not take a trigger in time") from None


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, WebhookRejected):
        return Refusal("unauthorized", detail=error.reason)
    code = error.code if isinstance(error, AmbientError) else None
    if code == "agent.ambient.queue_full":
        return Refusal("queue_full", detail="the queue is past max_pending_bytes")
    if isinstance(error, IntakeClosed):
        return Refusal("not_running")
    if code == "agent.ambient.tenant_full":
        seconds = math.ceil(min(max(1, getattr(error, "retry_after", 1)), 86_400))
        return Refusal("tenant_full", headers={"retry-after": str(seconds)})
    refusal = Refusal("internal_error", detail=type(error).__name__)
    refusal.__cause__ = error  # logged with its traceback
    return refusal
