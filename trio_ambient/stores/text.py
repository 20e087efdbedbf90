"""Users' text and values, in forms that every database can hold and index."""

import hashlib
import json
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii
from typing import TypeVar

import trio

from ..errors import AmbientError
from ..sessions.users import tenant_and_user
from ..values import as_data

Raw = TypeVar("Raw")
Value = TypeVar("Value")

MAX_NAME = 256
MAX_JSON_BYTES = 64 * 2**20
"""Of one trigger or event. Even escaped once more, it fits in one of PostgreSQL's JSON values."""
_DECODED_PER_TURN = 50
_encode = json.JSONEncoder(separators=(",", ":")).encode


def name(text: str) -> str:
    """A short ASCII name for ``text``. PostgreSQL holds no NUL, and neither a lone surrogate."""
    escaped = encode_basestring_ascii(text)[1:-1]
    if len(escaped) <= MAX_NAME:
        return escaped
    # Longer than any name that is kept whole, so it cannot be taken for one.
    return escaped[:MAX_NAME] + hashlib.sha256(escaped.encode()).hexdigest()


def readable(name: str) -> str:
    """The text of a name. One that was too long to be kept whole is given as it is stored."""
    return name if len(name) > MAX_NAME else str(json.loads(f'"{name}"'))


def state_owner(owner: Sequence[str]) -> str:
    """If a tenant's is too long to be kept whole, it ends with digests that say whose it is."""
    stored = name(json.dumps(owner))
    if len(stored) <= MAX_NAME or len(owner) == 1:
        return stored
    tenant, user = tenant_and_user(owner[1])
    if tenant is None:
        return stored
    return " ".join([stored, *map(owner_digest, (name(owner[0]), tenant, user))])


def owner_digest(text: str) -> str:
    return hashlib.blake2s(name(text).encode(), digest_size=16).hexdigest()


def number(*parts: str) -> int:
    """Names a lock or a topic."""
    return int.from_bytes(hashlib.blake2s(json.dumps(parts).encode(), digest_size=7).digest())


def to_json(value: object, what: Callable[[], str]) -> str:
    try:
        try:
            text = _encode(value)  # unlike the converter, it takes NaN, which payloads may hold
        except TypeError:
            text = _encode(as_data(value))
    except (ValueError, RecursionError) as error:
        raise AmbientError("store.not_json", f"cannot store {what()} as JSON: {error}") from error
    if len(text) > MAX_JSON_BYTES:
        why = f"as JSON it has {len(text):,} bytes, and the limit is {MAX_JSON_BYTES:,}"
        raise AmbientError("store.not_json", f"cannot store {what()}: {why}")
    return text


async def decode_all(decode: Callable[[Raw], Value], rows: Sequence[Raw]) -> list[Value]:
    """Outside the transaction, which others wait for, and letting other tasks run meanwhile."""
    values: list[Value] = []
    for start in range(0, len(rows), _DECODED_PER_TURN):
        if start:
            await trio.lowlevel.checkpoint()
        values += map(decode, rows[start : start + _DECODED_PER_TURN])
    return values
