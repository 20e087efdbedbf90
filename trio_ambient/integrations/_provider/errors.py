"""Turns an SDK's exception into our error, with advice on whether and when to try again."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from ...agents.llm.model import (
    CONTEXT_OVERFLOW,
    ContentRefused,
    ContextOverflow,
    QuotaSpent,
    UnexplainedRefusal,
)
from ...errors import AmbientError, advise_retry
from .._secrets import without_secrets

# An error inside a stream has no status of its own, only one of these names.
_STATUS_OF = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "data_residency_mismatch": 403,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}
_BAD_REQUEST = (400, 413, 415, 422)


def _any_of(*patterns: str) -> Callable[[str], re.Match[str] | None]:
    return re.compile("|".join(patterns), re.IGNORECASE).search


# A status says little: a 400 may be about the content, the options, the account or the length. So
# these read the error's codes and message. The first that matches, in this order, decides.
_is_out_of_funds = _any_of(
    "insufficient_quota|billing_not_active|billing_error|billing.hard.limit",
    "credit.balance|spend.limit|api usage limits|insufficient (?:credits|balance|funds)",
)
_is_too_long = _any_of(
    "context.length.exceeded|exceeds the context window|input tokens exceed",  # OpenAI
    "prompt is too long|exceed context limit|input is too long",  # Anthropic, Bedrock
    "input token count.*exceeds",  # Gemini
    "maximum context length|maximum model length",  # vLLM, OpenRouter, Mistral, DeepSeek
    "exceed_context_size|exceeds the available context|context size has been exceeded",  # llama.cpp
    "prompt too long|(?:exceeds|than) the context length",  # Ollama
    "maximum prompt length|reduce the length of the messages",  # xAI, Groq
    "request too large for.*tokens per min",  # more than a whole minute's allowance
    "request_too_large|string_above_max_length|payload size exceeds",  # a limit in bytes
)
_is_about_schema = _any_of("schema|grammar|response_format|output_config")
_is_about_settings = _any_of(
    "api.key|billing|organization|workspace|(?:location|region|country).* not supported",
    "(?:unsupported|unknown|unrecognized).(?:parameter|value|request argument)|model_not_found",
    r"\b(?:max_tokens|temperature|top_p|tool_choice|reasoning_effort)\b",
)
_is_about_content = _any_of(
    r"content|image|\bpdf\b|document|media|safety|policy|flagged|refused|invalid_prompt"
)
_window_in = _any_of(
    r"(?:maximum (?:context|prompt|model) length|configured limit) (?:is|of) (\d+)",
    r"> (\d+) maximum|context size \((\d+)|tokens allowed \(?(\d+)",
)
_length_in = _any_of(
    r"(?:too long:|resulted in|requested(?: about)?|(?:has|contains)(?: at least)?) (\d+)",
    r"(?:request|token count|prompt) \((?:length )?(\d+)",
)


class SchemaRefused(AmbientError):
    """The provider does not take a JSON Schema in the request."""


class StreamError(Exception):
    """An error that came as an event of the stream, and that the SDK did not raise."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        super().__init__(body)
        self.body = body


def model_error(model: str, error: Exception, secrets: Iterable[str]) -> AmbientError:
    """Its cause is ``error``, unless that quotes a secret: a server may repeat a key it refuses."""
    body = _body_of(error)
    quoted = f"model {model!r} failed: {error!r}"
    message = without_secrets(quoted, secrets)
    # Gateways put the provider's own error deep in theirs, so all of the body is read.
    said = " ".join(_texts(body))[:4000] if body else str(error)[:4000]
    status = _status_of(error, body)
    failure = _classified(status, said, message)
    failure.__cause__ = error if message == quoted else None
    is_passing = type(failure) is AmbientError and failure.code != "model.request_refused"
    return advise_retry(failure, permanent=not is_passing, after=next(_waits(error, body), 0.0))


def _classified(status: int, said: str, message: str) -> AmbientError:
    is_refusal = 400 <= status < 500 and status not in (408, 409)
    code = "model.rate_limited" if status == 429 else "model.request_refused"
    if status == 402 or (is_refusal and _is_out_of_funds(said)):
        return QuotaSpent(code, message)
    if status == 413 or _is_too_long(said):
        overflow = ContextOverflow(CONTEXT_OVERFLOW, message)
        overflow.window, overflow.tokens = _number(_window_in(said)), _number(_length_in(said))
        return overflow
    if not is_refusal:
        return AmbientError("model.unavailable", message)
    if status not in _BAD_REQUEST:
        return AmbientError(code, message)
    if _is_about_schema(said):
        return SchemaRefused(code, message)
    if _is_about_settings(said):
        return AmbientError(code, message)
    if status == 415 or _is_about_content(said):
        return ContentRefused(code, message)
    return UnexplainedRefusal(code, message)


def _texts(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from _texts(each)


def _number(match: re.Match[str] | None) -> int | None:
    return int(match[match.lastindex or 0]) if match else None


def _body_of(error: Exception) -> Mapping[str, Any]:
    body = getattr(error, "body", None) or getattr(error, "details", None)
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {}


def _status_of(error: Exception, body: Mapping[str, Any]) -> int:
    given = (getattr(error, "status_code", None), getattr(error, "code", None), body.get("code"))
    names = [name for key in ("code", "type") if isinstance(name := body.get(key), str)]
    about_content = (400 for name in names if "image" in name or "policy" in name)
    found = (*given, *map(_STATUS_OF.get, names), *about_content)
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
