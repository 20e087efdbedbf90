"""Formats that wrap the payload, chosen by ``WebhookTrigger(..., envelope=NAME)``.

Payloads stay plain JSON, so that a store can hold them: bytes that are not text stay base64.
"""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from .bodies import ContentType, data_fields, parse_content_type, parse_json
from .request import Delivery, Reply

MAX_BATCH = 5000  # the most that Azure Event Grid sends

_PUBSUB_EVENT = "google.cloud.pubsub.topic.v1.messagePublished"
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_UNWRAPPED = (
    "this is not a wrapped Pub/Sub push, which is a JSON object with a 'message' object. Turn off "
    "the subscription's payload unwrapping, or replace envelope='pubsub' with "
    "id_header='x-goog-pubsub-message-id' and have the subscription write metadata"
)


class Envelope(NamedTuple):
    unwrap: Callable[[Mapping[str, str], bytes], Sequence[Delivery]]
    """From lower-case headers and the inflated body to deliveries. ``ValueError`` gives 400."""

    handshake: Callable[[str, Mapping[str, str]], Reply | None] = lambda method, headers: None
    """From the method and headers of a request that is not a POST to its reply, if it has one."""

    sends_origin: bool = False
    """Whether its senders may put their host name in ``Origin``, a header that browsers send."""

    is_batch: Callable[[Mapping[str, str]], bool] = lambda headers: False
    """Whether the headers announce a list of events, which may have any length."""

    max_body_bytes: int = 3 * 2**19
    """The default limit. This much holds 1 MiB of data in base64, and its attributes."""


def _pubsub(headers: Mapping[str, str], body: bytes) -> list[Delivery]:
    try:
        push = parse_json(body, parse_content_type(headers.get("content-type")))
    except ValueError as error:
        raise ValueError(f"{error}; {_UNWRAPPED}") from None
    # A wrapped push repeats the header's id in its body. Without it, this is unwrapped data.
    if (header_id := headers.get("x-goog-pubsub-message-id")) and header_id.encode() not in body:
        raise ValueError(_UNWRAPPED)
    message = _pubsub_message(push)
    return [Delivery(message, _pubsub_id(message))]


def _pubsub_message(push: Any) -> dict[str, Any]:
    """A push request's fields and its message's, side by side, with the data decoded."""
    if not isinstance(push, dict) or not isinstance(push.get("message"), dict):
        raise ValueError(_UNWRAPPED)
    message: dict[str, Any] = {key: push[key] for key in push if key != "message"} | push["message"]
    encoded = message.pop("data", None)
    data = (
        data_fields(_from_base64(encoded, "message.data"), ContentType())
        if encoded
        else {"data": None}
    )
    return message | data | {"attributes": message.get("attributes") or {}}


def _pubsub_id(message: Mapping[str, Any]) -> str | None:
    return _id(message, "subscription", "messageId" if "messageId" in message else "message_id")


def _cloudevents(headers: Mapping[str, str], body: bytes) -> list[Delivery]:
    content_type = parse_content_type(headers.get("content-type"))
    media = content_type.media
    if _is_cloudevents_batch(headers):
        batch = parse_json(body, content_type)
        if not isinstance(batch, list) or len(batch) > MAX_BATCH:
            raise ValueError(f"a CloudEvents batch is an array of at most {MAX_BATCH} events")
        return [_delivery(_structured(event)) for event in batch]
    if media.startswith("application/cloudevents"):
        return [_delivery(_structured(parse_json(body, content_type)))]
    if attributes := _attributes_in(headers):
        if media:
            attributes["datacontenttype"] = headers["content-type"]
        return [_delivery(attributes | (data_fields(body, content_type) if body else {}))]
    # google-adk's route also takes an event, or only its data, as plain JSON.
    event = parse_json(body, content_type)
    if isinstance(event, dict) and event.keys().isdisjoint(("specversion", "data", "data_base64")):
        event = {key: event[key] for key in ("id", "source", "type") if _is_text(event, key)} | {
            "data": event
        }
    return [_delivery(_structured(event))]


def _is_cloudevents_batch(headers: Mapping[str, str]) -> bool:
    media = parse_content_type(headers.get("content-type")).media
    return media.startswith("application/cloudevents-batch")


def _cloudevents_handshake(method: str, headers: Mapping[str, str]) -> Reply | None:
    """Consent to deliveries, as the CloudEvents webhook spec asks. Each is still verified."""
    origin = headers.get("webhook-request-origin")
    if method != "OPTIONS" or not origin or not (origin.isascii() and origin.isprintable()):
        return None
    consent = {"webhook-allowed-origin": origin, "webhook-allowed-rate": "*"}
    return Reply(200, headers={"allow": "POST, HEAD, OPTIONS", **consent})


def _is_text(fields: Mapping[str, Any], key: str) -> bool:
    return isinstance(fields.get(key), str)


def _attributes_in(headers: Mapping[str, str]) -> dict[str, Any]:
    attributes = {}
    for name, value in headers.items():
        if name.startswith("ce-"):
            if quoted := _QUOTED.fullmatch(value):  # the spec undoes quotes first, then percents
                value = re.sub(r"\\(.)", r"\1", quoted[1])
            try:
                attributes[name[3:]] = unquote_to_bytes(value.encode("latin-1")).decode()
            except UnicodeError:
                raise ValueError(f"the header {name!r} is not percent-encoded UTF-8") from None
    return attributes


def _structured(event: Any) -> dict[str, Any]:
    if not isinstance(event, dict):
        raise ValueError("a CloudEvent is a JSON object")
    if event.get("data_base64") is None:
        return event
    data = _from_base64(event["data_base64"], "data_base64")
    content_type = str(event.get("datacontenttype") or "application/octet-stream")[:512]
    return data_fields(data, parse_content_type(content_type)) | event


def _delivery(event: dict[str, Any]) -> Delivery:
    id = _id(event, "source", "id")
    data = event.get("data")
    if isinstance(data, dict) and event.get("type") in (_PUBSUB_EVENT, None):
        with suppress(ValueError):  # then it was no Pub/Sub message, and stays as it came
            message = _pubsub_message(data)
            return Delivery(event | {"data": message}, id or _pubsub_id(message))
    return Delivery(event, id)


def _id(fields: Mapping[str, Any], scope_key: str, id_key: str) -> str | None:
    """Senders number their own events, so an id is unique only together with its scope."""
    for key in (scope_key, id_key):
        if fields.get(key) is not None and not _is_text(fields, key):
            raise ValueError(f"{key!r} must be a string")
    scope, id = fields.get(scope_key), fields.get(id_key)
    return f"{scope.replace(' ', '%20')} {id}" if scope and id else id or None


def _from_base64(text: Any, field: str) -> bytes:
    """Either alphabet, padded or not, and perhaps in lines."""
    if isinstance(text, str):
        bare = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
        with suppress(ValueError):
            return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)
    raise ValueError(f"{field!r} is not base64")


ENVELOPES = {
    "cloudevents": Envelope(
        _cloudevents, _cloudevents_handshake, sends_origin=True, is_batch=_is_cloudevents_batch
    ),
    "pubsub": Envelope(_pubsub, max_body_bytes=14 * 2**20),  # a 10 MB message in base64
}
