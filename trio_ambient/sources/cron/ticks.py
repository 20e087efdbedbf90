"""Ticks as triggers, and what to do about those that were missed. Pure: no clock, no I/O."""

import enum
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from ...events import TriggerEvent
from ...values import NotAValue, to_json
from .zoned import ZonedPattern

MAX_PAYLOAD_BYTES = 2**20
COUNT_LIMIT = 10_000


class MissedTickPolicy(enum.Enum):
    """What a ``CronTrigger`` does about ticks that it was stopped, suspended or too late for."""

    SKIP = "skip"
    """Emit nothing for them."""
    COALESCE_ONE = "coalesce_one"
    """Emit one trigger, scheduled for the latest of them."""
    ALL = "all"
    """Emit one trigger each, oldest first, up to ``max_catch_up``."""


class Tick(NamedTuple):
    due: int
    cursor: int  # emitting this tick accounts for everything up to here
    catch_up: bool = False
    missed_count: int | None = None  # how many ticks were coalesced into it


def plan_catch_up(
    pattern: ZonedPattern, policy: MissedTickPolicy, max_catch_up: int, after: int, latest: int
) -> Iterator[Tick]:
    """What to emit for the missed ticks after ``after``, the last of which is ``latest``.

    Lazy, so that a long replay is worked out between deliveries and not all at once.
    """
    if policy is MissedTickPolicy.COALESCE_ONE:
        missed = pattern.count_ticks(after, latest, COUNT_LIMIT)
        yield Tick(latest, latest, catch_up=True, missed_count=missed)
    elif policy is MissedTickPolicy.ALL:
        due = pattern.next_tick(after)
        for _ in range(max_catch_up - 1):
            if due == latest:
                break
            yield Tick(due, due, catch_up=True)
            due = pattern.next_tick(due)
        # The last tick moves the cursor past those over `max_catch_up` too. With a separate
        # write, a restart in between would replay the ticks that were dropped.
        yield Tick(due, latest, catch_up=True)


def payload_as_json(payload: object, name: str) -> str:
    """Raises ``ValueError`` now for a payload that could not be stored at the first tick."""
    try:
        text = to_json(payload)
    except NotAValue as error:
        raise ValueError(f"the payload of {name!r} cannot be stored: {error}") from None
    if len(text.encode()) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"the payload of {name!r} is over {MAX_PAYLOAD_BYTES:,} bytes")
    return text


def trigger_for(
    tick: Tick, source: str, expression: str, pattern: ZonedPattern, data: Any, now: datetime
) -> TriggerEvent:
    """Its id is the same in every replica, so that a store queues the tick once."""
    scheduled_for, in_utc = _format_due(pattern, tick.due)
    payload = {
        "expression": expression,
        "tick": now.isoformat(),
        "scheduled_for": scheduled_for,
        "catch_up": tick.catch_up,
    }
    if tick.missed_count is not None:
        payload["missed_count"] = min(tick.missed_count, COUNT_LIMIT)
        payload["missed_count_truncated"] = tick.missed_count > COUNT_LIMIT
    if data is not None:
        payload["data"] = data
    return TriggerEvent(source, payload, id=f"{source}@{in_utc}", received_at=now)


def is_tick(trigger: TriggerEvent) -> bool:
    """By its id, so that a worker that has no such source can tell too."""
    return str(trigger.id).startswith(f"{trigger.source}@")


@lru_cache(maxsize=256)
def _format_due(pattern: ZonedPattern, due: int) -> tuple[str, str]:
    local = pattern.local(due)
    return local.isoformat(), f"{local.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
