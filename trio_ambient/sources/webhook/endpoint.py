"""From a request to its triggers and its reply. Every engine, and the mount, calls ``answer``.

The steps are: find the path's endpoint, check the head, read the body, answer a handshake or
verify the sender, decode the body, and deliver. Any of them may raise a ``Refusal``.
"""

import math
import re
from collections.abc import Callable, Sequence

import attrs
import trio

from ...errors import AmbientError, IntakeClosed
from ...events import TriggerEvent
from ...queue.payloads import BadPayload
from ...run.handle import RunHandle
from ..delivery import Deliver, with_enqueue_timeout
from .bodies import (
    INLINE_BYTES,
    UnknownCharset,
    gunzip,
    is_form,
    parse_content_type,
    parse_form,
    parse_json,
)
from .credentials import without_credentials, without_echoed_secrets
from .envelopes import Envelope
from .http import REASONS, Exchange, Refusal, declared_length
from .receipts import Receipts, Runs, Waits, no_such_run, preferred_wait
from .request import (
    Delivery,
    Reply,
    WebhookRejected,
    WebhookRequest,
    WebhookVerifier,
    answer_handshake,
    verify,
)
from .streams import stream_run

# Senders' own names for a delivery. They are logged with a refusal, so that it can be resent.
_DELIVERY_HEADERS = ("x-github-delivery", "webhook-id", "svix-id", "ce-id")

QUEUE_WAIT_SECONDS = 2.0
BATCH_SECONDS = 25.0  # for all of a batch's triggers; Event Grid waits 30 s for its reply
MAX_ID_LENGTH = 255
_MISFITS_SHOWN = 10
_EVENTS = "/events"

# Bodies are read before their senders are verified, so anyone could fill every connection with one.
# Each may have this much, and what they have beyond it comes from one budget for the server.
SMALL_BODY_BYTES = 2**20
LARGE_BODIES_BYTES = 128 * 2**20

OK = Reply(200)

_HOST_NAME = re.compile(r"(?!null$)[\w.-]+")  # a browser's Origin is a URL, or "null"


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
    secret_headers: tuple[str, ...] = attrs.field(init=False)  # as the verifier names them
    interpret: Callable[[WebhookRequest], object] | None = attrs.field(init=False, repr=False)
    deliver: Deliver | None = None  # set while the trigger runs
    runs: Runs | None = None  # likewise, if an ambient agent runs it
    refusals: dict[str, int] = attrs.field(factory=lambda: dict.fromkeys(REASONS, 0))
    # One thread at a time decodes large bodies. More would only compete with Trio's for the GIL.
    decoding: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1))

    def __attrs_post_init__(self) -> None:
        names = getattr(self.verifier, "secret_headers", None) or ()
        self.secret_headers = tuple(map(str.lower, [names] if isinstance(names, str) else names))
        self.interpret = getattr(self.verifier, "interpret", None)

    def record(self, refusal: Refusal, headers: dict[str, str]) -> Reply:
        """Count a refusal, log it and give its reply."""
        self.refusals[refusal.reason] += 1
        names = (self.id_header, *_DELIVERY_HEADERS)
        ids = [headers[n] for n in names if n in headers and n not in self.secret_headers]
        refusal.log(self.source, ids[0] if ids else None)
        return refusal.reply

    def too_large(self, size: str) -> Refusal:
        limit = self.max_body_bytes
        return Refusal(
            "body_too_large",
            f"the body is over {limit} bytes",
            detail=f"{size}, and max_body_bytes is {limit}",
        )


class Routes:
    def __init__(self, health_path: str | None, max_connections: int) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.health_path = health_path
        self.waits = Waits(max_connections)
        self.unsent_replies = 0  # to requests that have arrived whole
        self.large_body_bytes = 0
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
        """The path's endpoint and, for ``<path>/runs/<id>``, all from the id on."""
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
        endpoint.deliver, endpoint.runs = with_enqueue_timeout(deliver, QUEUE_WAIT_SECONDS), runs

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


class _BodyAllowance:
    """The memory that one request's body takes, counted as it arrives."""

    def __init__(self, routes: Routes, endpoint: Endpoint) -> None:
        self._routes = routes
        self._endpoint = endpoint
        self._taken = 0

    def check_size(self, size: int) -> None:
        if size > self._endpoint.max_body_bytes:
            raise self._endpoint.too_large("the body passed the limit as it arrived")
        if size > SMALL_BODY_BYTES:
            self.release()
            others, wanted = self._routes.large_body_bytes, size - SMALL_BODY_BYTES
            if others and others + wanted > LARGE_BODIES_BYTES:
                raise Refusal("queue_full", detail="too many large bodies are arriving at once")
            self._routes.large_body_bytes += wanted
            self._taken = wanted

    def release(self) -> None:
        self._routes.large_body_bytes -= self._taken
        self._taken = 0


async def answer(routes: Routes, exchange: Exchange) -> None:
    """Reply to one request. A POST's 200 is sent only after its triggers have been accepted."""
    endpoint, run_id = routes.find(exchange.path)
    if endpoint is None:
        await exchange.send(_reply_to_other_path(routes, exchange))
        return
    headers, allowance = exchange.headers or {}, None
    reply: Reply | None
    try:
        (_check_head if run_id is None else _check_head_for_run)(endpoint, exchange)
        if (body := exchange.take_body(min(endpoint.max_body_bytes, SMALL_BODY_BYTES))) is None:
            allowance = _BodyAllowance(routes, endpoint)
            body = await _read_body(endpoint, exchange, headers, allowance)
        routes.unsent_replies += 1  # from here on, an orderly stop waits for the reply
        try:
            try:
                if run_id is not None:
                    reply = await _handle_run(routes, endpoint, exchange, body, run_id)
                elif exchange.method == "POST":
                    reply = await _handle_post(routes, endpoint, exchange, headers, body)
                else:
                    reply = await _handle_other_method(endpoint, exchange, headers, body)
            except Exception as error:
                if exchange.is_streaming:
                    raise  # it is too late for a reply, so the connection is dropped
                reply = endpoint.record(_as_refusal(error), headers)
            if reply is not None:
                await exchange.send(reply)
        finally:
            routes.reply_sent()
    except Refusal as refusal:
        await exchange.send(endpoint.record(refusal, headers))
    finally:
        if allowance is not None:
            allowance.release()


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
    if exchange.path.endswith(_EVENTS) and exchange.method not in ("GET", "HEAD"):
        raise Refusal("method_not_allowed", "use GET", headers={"allow": "GET, HEAD"})
    if exchange.method not in ("GET", "HEAD", "DELETE"):
        allow = {"allow": "GET, HEAD, DELETE"}
        raise Refusal("method_not_allowed", "use GET or DELETE", headers=allow)
    if endpoint.verifier is None and "origin" in exchange.headers:
        raise Refusal("from_browser")


async def _read_body(
    endpoint: Endpoint, exchange: Exchange, headers: dict[str, str], allowance: _BodyAllowance
) -> bytes:
    if (length := declared_length(headers)) > endpoint.max_body_bytes:
        raise endpoint.too_large(f"the body has {length} bytes")
    try:
        return await exchange.read_body(allowance.check_size)
    except trio.TooSlowError:
        raise Refusal("body_timeout") from None


async def _handle_post(
    routes: Routes, endpoint: Endpoint, exchange: Exchange, headers: dict[str, str], body: bytes
) -> Reply:
    """This is one coroutine, and decodes a small body without another, since each has its cost."""
    request = principal = None
    if (verifier := endpoint.verifier) is not None:
        request = WebhookRequest(headers, body, query=exchange.query)
        if (reply := await answer_handshake(verifier, request)) is not None:
            return reply
        principal = await verify(verifier, request)
    header_id = headers.get(endpoint.id_header) if endpoint.id_header else None
    if header_id and len(header_id) > MAX_ID_LENGTH:
        raise Refusal("bad_content", f"{endpoint.id_header} is over {MAX_ID_LENGTH} characters")
    # Before decoding, since an envelope copies some headers to the payload.
    safe = without_credentials(headers, endpoint.secret_headers)
    if len(body) <= INLINE_BYTES and "content-encoding" not in safe:
        deliveries = _decode(endpoint, request, safe, body)
    else:
        deliveries = await _decode_large(endpoint, request, safe, body)
    if isinstance(deliveries, Reply):
        return deliveries
    safe = _headers_for_triggers(endpoint, request, safe)
    triggers = [
        TriggerEvent(endpoint.source, each.payload, principal, headers=safe, id=str(id))
        if (id := header_id or each.id)
        else TriggerEvent(endpoint.source, each.payload, principal, headers=safe)
        for each in deliveries
    ]
    # Read before the await, since both are cleared if the trigger stops meanwhile.
    deliver, runs = endpoint.deliver, endpoint.runs
    if deliver is None:
        raise Refusal("not_running")
    try:
        if len(triggers) == 1:
            handles = [await deliver(triggers[0])]
        else:
            handles = await _deliver_batch(deliver, triggers)
    except trio.TooSlowError:
        raise Refusal("queue_full", detail="the queue did not take a trigger in time") from None
    if not endpoint.receipts:
        return OK
    del deliveries, triggers  # a parsed body can be tens of megabytes, and the reply may be held
    receipts = Receipts(runs, endpoint.source, principal, routes.waits)
    if endpoint.envelope is not None and endpoint.envelope.is_batch(headers):
        return await receipts.for_deliveries(handles)
    return await receipts.for_delivery(handles[0], preferred_wait(headers))


async def _handle_other_method(
    endpoint: Endpoint, exchange: Exchange, headers: dict[str, str], body: bytes
) -> Reply:
    """HEAD, which asks whether the trigger is running, or a handshake."""
    if exchange.method == "HEAD":
        if endpoint.deliver is None:
            raise Refusal("not_running")
        return OK
    if endpoint.verifier is not None:
        request = WebhookRequest(headers, body, query=exchange.query, method=exchange.method)
        if (reply := await answer_handshake(endpoint.verifier, request)) is not None:
            return reply
    envelope = endpoint.envelope
    if envelope is None or (reply := envelope.handshake(exchange.method, headers)) is None:
        raise Refusal("method_not_allowed")
    return reply


async def _handle_run(
    routes: Routes, endpoint: Endpoint, exchange: Exchange, body: bytes, run_id: str
) -> Reply | None:
    """Gives ``None`` once it has answered with a stream."""
    headers, principal = exchange.headers or {}, None
    if endpoint.verifier is not None:
        request = WebhookRequest(headers, body, query=exchange.query, method=exchange.method)
        principal = await verify(endpoint.verifier, request)
    if endpoint.deliver is None:
        raise Refusal("not_running")
    receipts = Receipts(endpoint.runs, endpoint.source, principal, routes.waits)
    act = receipts.cancel if exchange.method == "DELETE" else receipts.get
    try:
        if run_id.endswith(_EVENTS):
            return await stream_run(receipts, routes.waits, run_id.removesuffix(_EVENTS), exchange)
        return await act(run_id, preferred_wait(headers))
    except AmbientError as error:
        if error.code == "run.not_found":
            raise no_such_run() from None
        if error.code == "store.unavailable":
            raise Refusal("store_unavailable") from None
        raise


def _headers_for_triggers(
    endpoint: Endpoint, request: WebhookRequest | None, headers: dict[str, str]
) -> dict[str, str]:
    if request is None:
        return without_echoed_secrets(headers, "")
    if not endpoint.secret_headers:  # then any header that the verifier read may be secret
        headers = {name: headers[name] for name in headers if name not in request._headers_read}
    return without_echoed_secrets(headers, request.query)


async def _deliver_batch(deliver: Deliver, triggers: list[TriggerEvent]) -> list[RunHandle | None]:
    """A sender does not repeat a request after a 422, so the events that fit are accepted first."""
    handles, misfits = [], []
    with trio.fail_after(BATCH_SECONDS):
        for index, trigger in enumerate(triggers):
            try:
                handles.append(await deliver(trigger))
            except BadPayload as error:
                misfits.append(f"event {index}: {error}")
    if misfits:
        summary = f"{len(misfits)} of {len(triggers)} events were refused, and any others accepted"
        raise Refusal("bad_payload", "\n".join([summary, *misfits[:_MISFITS_SHOWN]]))
    return handles


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, WebhookRejected):
        return Refusal("unauthorized", detail=error.reason)
    if isinstance(error, BadPayload):
        return Refusal("bad_payload", str(error))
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


def _decode(
    endpoint: Endpoint, request: WebhookRequest | None, headers: dict[str, str], content: bytes
) -> Sequence[Delivery] | Reply:
    """Raises ``Refusal`` for bad content."""
    try:
        if request is not None and endpoint.interpret is not None:
            request.content = content
            return _check_interpretation(endpoint.interpret(request))
        if endpoint.envelope is not None:
            return endpoint.envelope.unwrap(headers, content)
        return (Delivery(_parse(endpoint, headers, content)),)
    except UnknownCharset as error:
        raise Refusal("unsupported_encoding", str(error)) from None
    except ValueError as error:
        raise Refusal("bad_content", str(error)) from None


async def _decode_large(
    endpoint: Endpoint, request: WebhookRequest | None, headers: dict[str, str], body: bytes
) -> Sequence[Delivery] | Reply:
    """For a body that is large or compressed. Cancellation waits for a step that has begun."""
    content = await _inflate(endpoint, headers, body) if "content-encoding" in headers else body
    if len(content) <= INLINE_BYTES or endpoint.interpret:  # users' code stays on Trio's thread
        return _decode(endpoint, request, headers, content)
    return await trio.to_thread.run_sync(
        _decode, endpoint, request, headers, content, limiter=endpoint.decoding
    )


async def _inflate(endpoint: Endpoint, headers: dict[str, str], body: bytes) -> bytes:
    encoding = headers["content-encoding"].lower()
    if encoding in ("", "identity", "utf-8"):  # some senders put the charset here by mistake
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise Refusal("unsupported_encoding", "the only supported Content-Encoding is gzip")
    try:
        if (limit := endpoint.max_body_bytes) <= INLINE_BYTES:
            content = gunzip(body, limit)
        else:
            content = await trio.to_thread.run_sync(gunzip, body, limit, limiter=endpoint.decoding)
    except ValueError as error:
        raise Refusal("bad_content", str(error)) from None
    if content is None:
        raise endpoint.too_large("the body passed the limit as it was inflated")
    return content


def _check_interpretation(result: object) -> Sequence[Delivery] | Reply:
    if isinstance(result, Delivery):
        return (result,)
    if isinstance(result, Reply):
        return result
    raise TypeError(f"interpret must return a Delivery or Reply, not {type(result).__name__}")


def _parse(endpoint: Endpoint, headers: dict[str, str], content: bytes) -> object:
    content_type = parse_content_type(headers.get("content-type"))
    if endpoint.accept_forms and is_form(content, content_type):
        return parse_form(content, content_type)
    try:
        return parse_json(content, content_type)
    except ValueError:
        if endpoint.accept_non_json:
            return content_type.decode(content, errors="replace")
        if is_form(content, content_type):
            raise ValueError("the body is a form; that needs accept_forms=True") from None
        raise
