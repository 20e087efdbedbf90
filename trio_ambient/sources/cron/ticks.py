"""A tick as a trigger."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ...events import TriggerEvent
from .missed import COUNT_LIMIT, Tick
from .zoned import ZonedPattern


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


@lru_cache(maxsize=256)
def _format_due(pattern: ZonedPattern, due: int) -> tuple[str, str]:
    local = pattern.local(due)
    return local.isoformat(), f"{local.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
