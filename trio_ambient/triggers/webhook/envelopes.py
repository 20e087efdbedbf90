"""Formats that wrap the payload, chosen by ``WebhookTrigger(..., envelope=NAME)``.

Payloads stay plain JSON, so that a store can hold them: bytes that are not text stay base64.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from .bodies import parse_json
from .request import Delivery

Unwrap = Callable[[Mapping[str, str], bytes], Sequence[Delivery]]
"""From lower-case headers and the inflated body to deliveries. ``ValueError`` gives 400."""

MAX_BATCH = 1000

_PUBSUB_EVENT = "google.cloud.pubsub.topic.v1.messagePublished"
_UNDECLARED = ("", "application/x-www-form-urlencoded")  # the second is merely curl's default


def _pubsub(headers: Mapping[str, str], body: bytes) -> list[Delivery]:
    message = _pubsub_message(parse_json(body))
    return [Delivery(message, _pubsub_id(message))]


def _pubsub_message(push: Any) -> dict[str, Any]:
    """A push request's fields and its message's, side by side, with the data decoded."""
    if not isinstance(push, dict) or not isinstance(push.get("message"), dict):
        raise ValueError("a Pub/Sub push is an object with a 'message' object")
    message: dict[str, Any] = {key: push[key] for key in push if key != "message"} | push["message"]
    encoded = message.pop("data", None)
    data = _data_fields(_from_base64(encoded, "message.data"), None) if encoded else {"data": None}
    return message | data | {"attributes": message.get("attributes") or {}}


def _pubsub_id(message: Mapping[str, Any]) -> str | None:
    return _id(message, "subscription", "messageId" if "messageId" in message else "message_id")


def _cloudevents(headers: Mapping[str, str], body: bytes) -> list[Delivery]:
    content_type = headers.get("content-type")
    media = _media_type(content_type)
    if media.startswith("application/cloudevents-batch"):
        batch = parse_json(body)
        if not isinstance(batch, list) or len(batch) > MAX_BATCH:
            raise ValueError(f"a CloudEvents batch is an array of at most {MAX_BATCH} events")
        return [_delivery(_structured(event)) for event in batch]
    if media.startswith("application/cloudevents"):
        return [_delivery(_structured(parse_json(body)))]
    if attributes := _attributes_in(headers):
        if content_type:
            attributes["datacontenttype"] = content_type
        return [_delivery(attributes | (_data_fields(body, content_type) if body else {}))]
    # google-adk's route also takes an event, or only its data, as plain JSON.
    event = parse_json(body)
    if isinstance(event, dict) and event.keys().isdisjoint(("specversion", "data", "data_base64")):
        event = {key: event[key] for key in ("id", "source", "type") if _is_text(event, key)} | {
            "data": event
        }
    return [_delivery(_structured(event))]


def _is_text(fields: Mapping[str, Any], key: str) -> bool:
    return isinstance(fields.get(key), str)


def _attributes_in(headers: Mapping[str, str]) -> dict[str, Any]:
    attributes = {}
    for name, value in headers.items():
        if name.startswith("ce-"):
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
    return _data_fields(data, event.get("datacontenttype") or "application/octet-stream") | event


def _delivery(event: dict[str, Any]) -> Delivery:
    id = _id(event, "source", "id")
    data = event.get("data")
    if isinstance(data, dict) and (
        event.get("type") in (_PUBSUB_EVENT, None) or "subscription" in data
    ):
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


def _data_fields(data: bytes, content_type: Any) -> dict[str, Any]:
    """``data`` if the bytes are JSON or text, and ``data_base64`` if not."""
    media = _media_type(content_type)
    maybe_json = media in _UNDECLARED or media.endswith(("/json", "+json"))
    if maybe_json and b"\0" not in data:  # with a NUL, binary data could pass for UTF-16
        with suppress(ValueError):
            return {"data": parse_json(data)}
    if maybe_json or media.startswith("text/") or media.endswith(("/xml", "+xml")):
        with suppress(UnicodeDecodeError):
            return {"data": data.decode()}
    return {"data_base64": base64.b64encode(data).decode()}


def _media_type(content_type: Any) -> str:
    return str(content_type or "").partition(";")[0].strip().lower()


def _from_base64(text: Any, field: str) -> bytes:
    """Either alphabet, padded or not, and perhaps in lines."""
    if isinstance(text, str):
        bare = "".join(text.split()).rstrip("=")
        with suppress(ValueError):
            return base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True)
    raise ValueError(f"{field!r} is not base64")


ENVELOPES: dict[str, Unwrap] = {"cloudevents": _cloudevents, "pubsub": _pubsub}
