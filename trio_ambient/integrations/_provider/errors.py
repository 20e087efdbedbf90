"""Turns an SDK's exception into our error, with advice on whether and when to try again."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from ...agents.llm.model import ContentRefused
from ...errors import AmbientError, advise_retry
from .._secrets import without_secrets

# An error inside a stream has no status of its own, only one of these names.
_STATUS_OF = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}
# These come with a 429, but only a payment or a new limit ends them.
_NO_FUNDS = {
    "insufficient_quota",
    "billing_not_active",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
}
_ABOUT_CONTENT = (400, 413, 415, 422)


def model_error(model: str, error: Exception, secrets: Iterable[str]) -> AmbientError:
    """Its cause is ``error``, unless that quotes a secret: a server may repeat a key it refuses."""
    body = _body_of(error)
    names = [name for key in ("code", "type") if isinstance(name := body.get(key), str)]
    status, wait = _status_of(error, body, names), next(_waits(error, body), 0.0)
    quoted = f"model {model!r} failed: {error!r}"
    message = without_secrets(quoted, secrets)
    if status == 429:
        failure = AmbientError("model.rate_limited", message)
        permanent = not _NO_FUNDS.isdisjoint(names)
    elif permanent := 400 <= status < 500 and status not in (408, 409):
        kind = ContentRefused if status in _ABOUT_CONTENT else AmbientError
        failure = kind("model.request_refused", message)
    else:
        failure = AmbientError("model.unavailable", message)
    failure.__cause__ = error if message == quoted else None
    return advise_retry(failure, permanent=permanent, after=wait)


def _body_of(error: Exception) -> Mapping[str, Any]:
    body = getattr(error, "body", None) or getattr(error, "details", None)
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {}


def _status_of(error: Exception, body: Mapping[str, Any], names: list[str]) -> int:
    given = (getattr(error, "status_code", None), getattr(error, "code", None), body.get("code"))
    found = (*given, *map(_STATUS_OF.get, names))
    return next((status for status in found if isinstance(status, int) and status >= 400), 0)


def _waits(error: Exception, body: Mapping[str, Any]) -> Iterator[float]:
    """The seconds that the server asks for, in each of the ways that it may."""
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    hints = [(headers.get("retry-after-ms"), 0.001), (headers.get("retry-after"), 1.0)]
    if isinstance(details := body.get("details"), list):  # Google's RetryInfo
        hints += [(each.get("retryDelay"), 1.0) for each in details if isinstance(each, dict)]
    for text, unit in hints:
        with suppress(ValueError):
            if 0 <= (seconds := float(str(text).removesuffix("s")) * unit) < math.inf:
                yield seconds
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        yield max(0.0, date.timestamp() - time.time())
