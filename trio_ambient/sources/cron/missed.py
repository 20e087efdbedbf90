"""What to do about ticks that came due while nobody was watching. Pure: no clock, no I/O."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from .zoned import ZonedPattern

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
