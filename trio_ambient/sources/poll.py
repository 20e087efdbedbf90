"""``PollSource``: triggers from anything that must be asked what is new."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import Any

import trio

from ..events import TriggerEvent
from ..values import NotAValue, canonical, seconds
from .backoff import Backoff
from .cursor import CursorSource, Handover, MemoryCursor, NothingSeen, run_while_holding
from .delivery import Deliver, tenant_of
from .storage import Cursor, SeenItems, SourceStorage

Fetch = Callable[[Any], Awaitable[tuple[Iterable[Any], Any]]]

_LONGEST_BACKOFF = 300.0

# The ids of items that a fetch no longer gives are forgotten after this long, or past this number.
_FORGET_SECONDS = 7 * 86_400
_MAX_IDS_GONE = 50_000
_REFRESH_SECONDS = 3600  # so that a poll that finds nothing new seldom writes


class PollSource(CursorSource):
    """Calls ``fetch`` at an interval, and makes a trigger of each item that it returns.

    A ``TriggerEvent`` keeps its id, and is delivered once for as long as fetches go on giving it,
    and for a week after. A plain payload's id comes from the fetch, the payload, and the number of
    equal payloads before it. So a fetch that was interrupted can be repeated, even if the feed has
    grown or changed its order. If ``fetch`` gives back the same cursor, every plain payload is new.

    Polls never overlap, and the cursor is read before each. After a failure the wait doubles, up to
    five minutes or ``every``, whichever is longer.

    Args:
        name: The ``source`` of its triggers, and the name of its cursor in a store.
        fetch: ``async fetch(cursor) -> (items, new_cursor)``. The cursor is any JSON value, and
            ``None`` at first. Items are payloads or ``TriggerEvent`` objects. The cursor moves
            once all of them are accepted.
        every: The time from the start of one poll to the start of the next.
        cursor: Where the cursor is kept. By default that is the ambient agent's store, or memory
            if it has none. Of the replicas that share a store's cursor, one polls at a time.
        timeout: The time after which a fetch is cancelled, and counts as failed.
    """

    rerun_failed = False  # a feed goes on listing an item whose run has failed

    def __init__(
        self,
        name: str,
        fetch: Fetch,
        *,
        every: float | timedelta,
        cursor: Cursor | None = None,
        timeout: float | timedelta = 300.0,
    ) -> None:
        super().__init__(name, cursor)
        if not callable(fetch):
            raise TypeError(f"fetch must be an async function, not {type(fetch).__name__}")
        every, timeout = seconds(every, "every"), seconds(timeout, "timeout")
        if not 0 < every < math.inf:
            raise ValueError(f"every must be a positive number of seconds, not {every!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive, not {timeout!r}")
        self._fetch = fetch
        self._every = every
        self._timeout = timeout
        self._history: Cursor = MemoryCursor()
        self._seen: SeenItems = NothingSeen()
        self._handover = Handover()

    def use_store(self, storage: SourceStorage) -> None:
        """Keep the cursor in ``storage`` unless one was given, and what its ids depend on."""
        super().use_store(storage)
        # The history is kept separately, so that the cursor holds exactly what `fetch` returned.
        self._history = storage.cursor(f"{self.name}:history")
        self._seen = storage.seen(self.name)

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Poll at once, then at each interval. A failed poll is logged and backed off.

        Cancelling cancels ``fetch``. The cursor stays where it was, so the next run repeats an
        unfinished poll.
        """
        cursor = self._current_cursor()
        backoff = Backoff(self.name, self._every, max(self._every, _LONGEST_BACKOFF))

        async def poll_and_wait(reported: _ReportedIds) -> None:
            next_poll = trio.current_time() + self._every
            await self._poll(cursor, reported, deliver)
            backoff.reset()
            await trio.sleep_until(next_poll)

        async def keep_polling() -> None:
            # Each time the hold is taken, since another replica may have polled meanwhile.
            await backoff.keep_trying(partial(poll_and_wait, _ReportedIds(self._seen)))

        task_status.started()
        await run_while_holding(cursor, keep_polling)

    async def flush(self) -> None:
        """Wait for the cursor to move past a poll that was accepted. Cancelling ends the wait."""
        await self._handover.flush()

    async def _poll(self, cursor: Cursor, reported: "_ReportedIds", deliver: Deliver) -> None:
        position = await cursor.read()
        start = _digest(position)  # taken now, because `fetch` may change a list or dict in place
        items, new_position = await self._checked_fetch(position)
        moves = _digest_of_cursor(new_position) != start
        # With a cursor that stands still, a repeated fetch cannot be told from the next one.
        fetch_name = await _name_fetch(self._history, start) if moves else None

        keyed = [(item, _keys_of(item, deliver)) for item in items]
        keys = {key for _, its_keys in keyed for key in its_keys}
        known = await reported.among(keys)
        new = (item for item, its_keys in keyed if not _was_reported(its_keys, known))

        async def record() -> None:
            await reported.note(keys)
            if moves:
                await cursor.write(new_position)

        triggers = _as_triggers(self.name, new, fetch_name)
        await self._handover.deliver_then_record(deliver, triggers, record)

    async def _checked_fetch(self, position: Any) -> tuple[Iterable[Any], Any]:
        with trio.move_on_after(self._timeout):
            match await self._fetch(position):
                case (Iterable() as items, new_position) if not isinstance(
                    items, str | bytes | Mapping
                ):
                    return items, new_position
            raise TypeError("fetch must return (items, new_cursor), with the items in a list")
        raise TimeoutError(f"fetch took more than {self._timeout:g} s")


class _ReportedIds:
    """When each item's id was last seen. A queue forgets an id in time, even one that recurs."""

    def __init__(self, stored: SeenItems) -> None:
        self._stored = stored
        self._last_seen: dict[str, int] | None = None  # oldest first

    async def among(self, keys: set[str]) -> set[str]:
        if self._last_seen is None:
            entries = await self._stored.read_all()
            self._last_seen = dict(sorted(entries.items(), key=itemgetter(1)))
        return self._last_seen.keys() & keys

    async def note(self, keys: set[str]) -> None:
        last_seen = self._last_seen
        assert last_seen is not None
        now = int(time.time())
        fresh = {key: now for key in keys if now - last_seen.get(key, 0) > _REFRESH_SECONDS}
        excess = len(last_seen) - len(keys) - _MAX_IDS_GONE
        forgotten: dict[str, None] = {}
        for key, at in last_seen.items():
            if len(forgotten) >= excess and now - at < _FORGET_SECONDS:
                break
            if key not in keys:
                forgotten[key] = None
        if changes := fresh | forgotten:
            await self._stored.update(changes)
            for key in changes:
                last_seen.pop(key, None)
            last_seen.update(fresh)


def _keys_of(item: object, deliver: Deliver) -> list[str]:
    """For its id; and with a tenant, for that id under this tenant function and in this tenant."""
    if not isinstance(item, TriggerEvent):
        return []
    tenant = tenant_of(deliver, item)
    endings = [()] if tenant is None else [(), tenant[:1], tenant]
    return [_digest([item.source, item.id, *ending]) for ending in endings]


def _was_reported(keys: list[str], known: set[str]) -> bool:
    """An id that was reported before a deploy added, changed or removed ``tenants`` stays so."""
    match [key in known for key in keys]:
        case [at_all, to_any_tenant, to_this_tenant]:
            return to_this_tenant if to_any_tenant else at_all
        case found:
            return any(found)


def _digest_of_cursor(position: Any) -> str:
    try:
        return _digest(position)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the cursor that fetch returns must be a JSON value: {error}") from None


def _digest(value: Any) -> str:
    """Equal for equal JSON values. Anything else raises ``TypeError`` or ``ValueError``."""
    return hashlib.blake2s(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


async def _name_fetch(history: Cursor, start: str) -> str:
    """A name for the fetch that leaves the cursor whose digest is ``start``.

    The digest alone would do if cursors only moved forward. But one that holds a status goes
    "up", "down", "up", and the second departure from "up" is news. So each name is derived from the
    one before it, which ``history`` keeps.
    """
    series, left = await history.read() or ("", [])
    if left[-1:] != [start]:  # otherwise this repeats a fetch that was interrupted
        series = _digest([series, left])
        await history.write([series, [start]])
    return series + start


def _as_triggers(source: str, items: Iterable[Any], fetch: str | None) -> Iterator[TriggerEvent]:
    """Each item as a trigger. Plain payloads get new ids if the fetch has no name.

    An id leaves out the item's place in the list, which changes when a feed grows at the front.
    """
    copies: Counter[str] = Counter()
    for item in items:
        if isinstance(item, TriggerEvent):
            yield item
        elif fetch is None or (content := _digest_of_payload(item)) is None:
            yield TriggerEvent(source, item)
        else:
            copies[content] += 1
            yield TriggerEvent(source, item, id=_digest([fetch, content, copies[content]]))


def _digest_of_payload(payload: Any) -> str | None:
    try:
        return _digest(payload)
    except (TypeError, ValueError, RecursionError):
        with suppress(NotAValue):
            return _digest([None, canonical(payload)])  # such as a row with a `datetime`
    return None  # a payload for the in-memory queue can be any object
