"""Which headers of a request may hold a secret, and so must not reach a trigger or a store."""

import re
from functools import lru_cache
from urllib.parse import unquote

CREDENTIAL_HEADERS = ("authorization", "proxy-authorization", "cookie")
"""Never an ``id_header``. One that is only named like a credential may be."""

# Not every key is a secret: `idempotency-key` and `x-event-key` are for the handler.
_CREDENTIAL_NAME = re.compile(
    r"authoriz|auth(entication)?$|bearer|cookie|credential|assertion|jwt|oidc-data|passw|secret"
    r"|(?<!idempotency[-_])token"
    r"|(access|admin|api|app|application|auth|client|functions|hook|licen[cs]e|master|private"
    r"|security|service|shared|signing|subscription)[-_]?key"
)
_CREDENTIAL_PARAMETERS = {"code", "key", "sig", "signature"}  # only in a URL
_PARAMETER = re.compile(r"[?&]([\w.-]{1,100})=")
_URL_WITH_PASSWORD = re.compile(r"://[^/:@\s]*+:[^/@\s]++@")
_MAX_PAIRS = 20  # of a query, looked for one by one; the rest is looked for as a whole


def without_credentials(headers: dict[str, str], secret_names: tuple[str, ...]) -> dict[str, str]:
    kept = headers.copy()
    for name in _credentials_among(tuple(headers), secret_names):
        del kept[name]
    return kept


def without_echoed_secrets(headers: dict[str, str], verified_query: str) -> dict[str, str]:
    """``verified_query`` may hold the verifier's token under any name, and proxies copy URLs."""
    if not _may_echo_one("".join(headers.values())):
        return headers
    pairs = [_unescaped(pair) for pair in verified_query.split("&", _MAX_PAIRS) if "=" in pair]
    return {name: value for name, value in headers.items() if not _echoes_one(value, pairs)}


@lru_cache(maxsize=32)  # a sender's values change, but its names seldom do
def _credentials_among(names: tuple[str, ...], secret_names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in secret_names or _CREDENTIAL_NAME.search(name)]


def _may_echo_one(text: str) -> bool:
    return "=" in text or "%" in text or "@" in text


def _echoes_one(value: str, secret_pairs: list[str]) -> bool:
    if not _may_echo_one(value):
        return False
    text = _unescaped(value)
    parameters = _PARAMETER.findall(text.lower())
    return (
        any(pair in text for pair in secret_pairs)
        or not _CREDENTIAL_PARAMETERS.isdisjoint(parameters)
        or any(map(_CREDENTIAL_NAME.search, parameters))
        or _URL_WITH_PASSWORD.search(text) is not None
    )


def _unescaped(text: str) -> str:
    return unquote(unquote(text))  # a URL inside another's query is escaped twice
