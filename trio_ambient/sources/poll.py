"""``PollSource``: triggers from anything that must be asked what is new."""

import hashlib
import json
import math
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import trio

from ..events import TriggerEvent
from .backoff import Backoff
from .cursor import CursorSource, Handover, MemoryCursor, run_while_holding
from .delivery import Deliver
from .storage import Cursor, SourceStorage

Fetch = Callable[[Any], Awaitable[tuple[Iterable[Any], Any]]]

_LONGEST_BACKOFF = 300.0

_CURSORS_REMEMBERED = 100


class PollSource(CursorSource):
    """Calls ``fetch`` at an interval, and makes a trigger of each item that it returns.

    Args:
        name: The ``source`` of its triggers, and the name of its cursor in a store.
        fetch: ``async fetch(cursor) -> (items, new_cursor)``. The cursor is any JSON value, and
            ``None`` at first. Items are payloads or ``TriggerEvent`` objects. The cursor moves
            once all of them are accepted.
        every: Seconds from the start of one poll to the start of the next.
        cursor: Where the cursor is kept. By default that is the ambient agent's store, or memory
            if it has none. Of the replicas that share a store's cursor, one polls at a time.
        timeout: Seconds after which a fetch is cancelled, and counts as failed.
    """

    def __init__(
        self,
        name: str,
        fetch: Fetch,
        *,
        every: float,
        cursor: Cursor | None = None,
        timeout: float = 300.0,
    ) -> None:
        super().__init__(name, cursor)
        if not callable(fetch):
            raise TypeError(f"fetch must be an async function, not {type(fetch).__name__}")
        if not 0 < every < math.inf:
            raise ValueError(f"every must be a positive number of seconds, not {every!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive, not {timeout!r}")
        self._fetch = fetch
        self._every = every
        self._timeout = timeout
        self._history: Cursor = MemoryCursor()
        self._handover = Handover()

    def use_store(self, storage: SourceStorage) -> None:
        """Keep the cursor in ``storage`` unless one was given, and what its ids depend on."""
        super().use_store(storage)
        # The history is kept separately, so that the cursor holds exactly what `fetch` returned.
        self._history = storage.cursor(f"{self.name}:history")

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Poll at once, then at each interval. A failed poll is logged and backed off.

        Cancelling cancels ``fetch``. The cursor stays where it was, so the next run repeats an
        unfinished poll.
        """
        cursor = self._current_cursor()
        backoff = Backoff(self.name, self._every, max(self._every, _LONGEST_BACKOFF))

        async def poll_and_wait() -> None:
            next_poll = trio.current_time() + self._every
            await self._poll(cursor, deliver)
            backoff.reset()
            await trio.sleep_until(next_poll)

        task_status.started()
        await run_while_holding(cursor, partial(backoff.keep_trying, poll_and_wait))

    async def flush(self) -> None:
        """Wait for the cursor to move past a poll that was accepted. Cancelling ends the wait."""
        await self._handover.flush()

    async def _poll(self, cursor: Cursor, deliver: Deliver) -> None:
        position = await cursor.read()
        start = digest(position)  # taken now, because `fetch` may change a list or dict in place
        items, new_position = await self._checked_fetch(position)
        moves = _digest_of_cursor(new_position) != start
        # With a cursor that stands still, a repeated fetch cannot be told from the next one.
        fetch_name = await name_fetch(self._history, start) if moves else None

        async def record() -> None:
            if moves:
                await cursor.write(new_position)

        triggers = as_triggers(self.name, items, fetch_name)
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


def _digest_of_cursor(position: Any) -> str:
    try:
        return digest(position)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the cursor that fetch returns must be a JSON value: {error}") from None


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
