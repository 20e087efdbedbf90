"""Turn a verified request's body into payloads, as its trigger's options ask."""

from collections.abc import Sequence

import trio

from .bodies import INLINE_BYTES, gunzip, parse_json
from .content_type import UnknownCharset, parse_content_type
from .endpoint import Endpoint
from .forms import is_form, parse_form
from .refusals import Refusal
from .request import Delivery, Reply, WebhookRequest


async def read_deliveries(
    endpoint: Endpoint, request: WebhookRequest | None, headers: dict[str, str], body: bytes
) -> Sequence[Delivery] | Reply:
    """Raises ``Refusal`` for a bad body. Cancellation waits for a decoding step that has begun."""
    try:
        content = await _inflate(endpoint, headers, body) if "content-encoding" in headers else body
        if request is not None and (interpret := getattr(endpoint.verifier, "interpret", None)):
            request.content = content
            return _check_interpretation(interpret(request))  # users' code stays on Trio's thread
        if len(content) <= INLINE_BYTES:
            return _parse(endpoint, headers, content)
        return await trio.to_thread.run_sync(
            _parse, endpoint, headers, content, limiter=endpoint.decoding
        )
    except UnknownCharset as error:
        raise Refusal("unsupported_encoding", str(error)) from None
    except ValueError as error:
        raise Refusal("bad_content", str(error)) from None


async def _inflate(endpoint: Endpoint, headers: dict[str, str], body: bytes) -> bytes:
    encoding = headers["content-encoding"].lower()
    if encoding in ("", "identity", "utf-8"):  # some senders put the charset here by mistake
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise Refusal("unsupported_encoding", "the only supported Content-Encoding is gzip")
    if (limit := endpoint.max_body_bytes) <= INLINE_BYTES:
        content = gunzip(body, limit)
    else:
        content = await trio.to_thread.run_sync(gunzip, body, limit, limiter=endpoint.decoding)
    if content is None:
        raise endpoint.too_large("the body passed the limit as it was inflated")
    return content


def _check_interpretation(result: object) -> Sequence[Delivery] | Reply:
    if isinstance(result, Delivery):
        return (result,)
    if isinstance(result, Reply):
        return result
    raise TypeError(f"interpret must return a Delivery or Reply, not {type(result).__name__}")


def _parse(endpoint: Endpoint, headers: dict[str, str], content: bytes) -> Sequence[Delivery]:
    if endpoint.envelope is not None:
        return endpoint.envelope.unwrap(headers, content)
    content_type = parse_content_type(headers.get("content-type"))
    if endpoint.accept_forms and is_form(content, content_type):
        return (Delivery(parse_form(content, content_type)),)
    try:
        return (Delivery(parse_json(content, content_type)),)
    except ValueError:
        if endpoint.accept_non_json:
            return (Delivery(content_type.decode(content, errors="replace")),)
        if is_form(content, content_type):
            raise ValueError("the body is a form; that needs accept_forms=True") from None
        raise
