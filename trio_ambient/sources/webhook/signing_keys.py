"""An issuer's public keys (a JWK set), fetched when needed and cached. Needs the ``oidc`` extra."""

import logging
import math
import re
from functools import partial
from urllib.parse import urlsplit

import cryptography  # noqa: F401 - without it PyJWT imports, but cannot read an RSA key
import httpx2
import jwt
import trio

from ...errors import AmbientError
from .bodies import parse_json

logger = logging.getLogger("trio_ambient.triggers.webhook")

FETCH_SECONDS = 5.0
REFETCH_SECONDS = 10.0  # the least time between fetches, since anyone can send an unknown key id
DEFAULT_MAX_AGE = 3600.0
LONGEST_USE = 86_400.0  # keys that cannot be refreshed are trusted no longer than this
MAX_BYTES = 256 * 1024


class SigningKeys:
    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self._is_loopback = address.hostname in ("127.0.0.1", "::1", "localhost")
        if address.scheme != "https" and not (address.scheme == "http" and self._is_loopback):
            raise ValueError(f"keys_url must be HTTPS, or HTTP on loopback, not {url!r}")
        self._url = url
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._max_age = 0.0
        self._fetched_at = self._tried_at = -math.inf
        self._failure: str | None = None  # of the latest fetch
        self._fetching = trio.StrictFIFOLock()

    async def find(self, key_id: str | None) -> jwt.PyJWK | None:
        """The key, or ``None`` if the issuer has no such key. Raises if that cannot be known."""
        if key_id not in self._keys or _seconds_since(self._fetched_at) >= self._max_age:
            async with self._fetching:
                if _seconds_since(self._tried_at) >= REFETCH_SECONDS:
                    await self._refresh()
        if key_id in self._keys and _seconds_since(self._fetched_at) < LONGEST_USE:
            return self._keys[key_id]
        if self._failure is not None:
            raise AmbientError("agent.ambient.webhook_keys_unavailable", self._failure)
        return None

    async def _refresh(self) -> None:
        try:
            with trio.fail_after(FETCH_SECONDS):
                self._keys, self._max_age = await self._fetch()
        except (httpx2.HTTPError, jwt.PyJWTError, ValueError, trio.TooSlowError) as error:
            self._failure = f"cannot fetch the signing keys from {self._url}: {error!r:.200}"
            logger.warning("%s", self._failure)
        else:
            self._failure, self._fetched_at = None, trio.current_time()
        self._tried_at = trio.current_time()

    async def _fetch(self) -> tuple[dict[str | None, jwt.PyJWK], float]:
        # Making a client reads the certificate authorities from disk. Loopback needs no proxy.
        make_client = partial(httpx2.AsyncClient, trust_env=not self._is_loopback, timeout=None)
        client = await trio.to_thread.run_sync(make_client)
        async with client, client.stream("GET", self._url) as response:
            response.raise_for_status()
            body = await _read_within_limit(response)
        if not isinstance(document := parse_json(body), dict):
            raise ValueError("the reply is not a JSON object")
        keys = {key.key_id: key for key in jwt.PyJWKSet.from_dict(document).keys}
        max_age = re.search(r"max-age=(\d{1,9})", response.headers.get("cache-control", ""))
        return keys, min(float(max_age[1]) if max_age else DEFAULT_MAX_AGE, LONGEST_USE)


async def _read_within_limit(response: httpx2.Response) -> bytes:
    body = b""
    with trio.CancelScope() as reading:
        async for piece in response.aiter_bytes():
            if len(body) <= MAX_BYTES:
                body += piece
            else:
                reading.cancel()  # `break` would leave httpx2's nested generators unclosed
    if len(body) > MAX_BYTES:
        raise ValueError(f"the reply is over {MAX_BYTES} bytes")
    return body


def _seconds_since(moment: float) -> float:
    # Each `trio.run` starts its clock at a random time, so an earlier run's can be in the future.
    elapsed = trio.current_time() - moment
    return elapsed if elapsed >= 0 else math.inf
