"""What to do about ticks that came due while nobody was watching. Pure: no clock, no I/O."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from .schedule import Schedule

COUNT_LIMIT = 10_000


class MissedTickPolicy(enum.Enum):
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
    stands_for: int | None = None  # how many ticks were coalesced into it


def plan_catch_up(
    schedule: Schedule, policy: MissedTickPolicy, max_catch_up: int, after: int, latest: int
) -> Iterator[Tick]:
    """What to emit for the missed ticks after ``after``, the last of which is ``latest``.

    Lazy, so that a long replay is worked out between deliveries and not all at once.
    """
    if policy is MissedTickPolicy.COALESCE_ONE:
        missed = schedule.count_ticks(after, latest, COUNT_LIMIT)
        yield Tick(latest, latest, catch_up=True, stands_for=missed)
    elif policy is MissedTickPolicy.ALL:
        due = schedule.next_tick(after)
        for _ in range(max_catch_up - 1):
            if due == latest:
                break
            yield Tick(due, due, catch_up=True)
            due = schedule.next_tick(due)
        # One write covers the last replay and the dropped rest, so no restart can revive them.
        yield Tick(due, latest, catch_up=True)
