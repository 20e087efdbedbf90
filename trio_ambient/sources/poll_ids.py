"""Ids for the plain payloads of a poll: the same when a fetch is repeated, and otherwise new."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..events import TriggerEvent
from .storage import Cursor

_CURSORS_REMEMBERED = 100


def digest(value: Any) -> str:
    """Equal for equal JSON values. Anything else raises ``TypeError`` or ``ValueError``."""
    return hashlib.blake2s(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


async def name_fetch(history: Cursor, start: str) -> str:
    """A name for the fetch that leaves the cursor whose digest is ``start``.

    The digest alone would do if cursors only moved forward. But one that holds a status goes
    "up", "down", "up", and the second departure from "up" is news. So ``history`` has the cursors
    that were left lately, and coming back to one of them begins a new series of names.
    """
    series, left = await history.read() or ("", [])
    if left[-1:] != [start]:  # otherwise this repeats a fetch that was interrupted
        if start in left:
            series, left = secrets.token_hex(8), []
        await history.write([series, [*left, start][-_CURSORS_REMEMBERED:]])
    return series + start


def as_triggers(source: str, items: Iterable[Any], fetch: str | None) -> Iterator[TriggerEvent]:
    """Each item as a trigger. Plain payloads get new ids if the fetch has no name.

    An id leaves out the item's place in the list, which changes when a feed grows at the front.
    """
    copies: Counter[str] = Counter()
    for item in items:
        if isinstance(item, TriggerEvent):
            yield item
        elif fetch is None or (content := _digest_if_json(item)) is None:
            yield TriggerEvent(source, item)
        else:
            copies[content] += 1
            yield TriggerEvent(source, item, id=digest([fetch, content, copies[content]]))


def _digest_if_json(payload: Any) -> str | None:
    try:
        return digest(payload)
    except (TypeError, ValueError, RecursionError):
        return None  # a payload for the in-memory queue need not be JSON
