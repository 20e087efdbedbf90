"""The one task that delivers the ticks of all of a queue's schedules."""

import json
import logging
import math
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import attrs
import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from ..delivery import Deliver
from ..source import EventSource
from .alarm import CLOCK_SLIP_SECONDS
from .schedules import SOURCE_PREFIX, ScheduleState, ScheduleTable
from .ticks import MissedTickPolicy, Tick, plan_catch_up, trigger_for

logger = logging.getLogger("trio_ambient.triggers.cron")

GRACE_SECONDS = 5.0
MAX_CATCH_UP = 64
_AT_ONCE = 256
_LONGEST_SLEEP = 10.0  # Trio's clock stops while the host is suspended, and the wall clock does not
_UNREADABLE_RETRY_SECONDS = 60
_NO_ROOM = ("agent.ambient.tenant_full", "agent.ambient.queue_full")
_NO_ROOM_RETRY_SECONDS = 2  # nothing tells a sender that was refused when there is room again


class Ticker(EventSource):
    """Every replica runs one. A tick's id makes the store queue it once, whoever delivers it."""

    name = "schedules"
    rerun_failed = False
    can_refuse = True  # so that one tenant's full queue holds up no other's ticks

    def __init__(self, table: ScheduleTable) -> None:
        self._table = table
        self._edited = trio.Event()

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        task_status.started()
        busy_since = latest = math.inf
        async with self._table.watching(self._wake):
            while True:
                self._edited = trio.Event()
                asked_at = trio.current_time()  # a slow read must not make the next tick late
                due, now, first = await self._table.due(_AT_ONCE)
                if now < latest - CLOCK_SLIP_SECONDS:  # at the start, or the clock was put back
                    latest = now
                    await self._rewind()
                    continue
                latest = max(latest, now)
                busy_since = min(busy_since, now) if due else math.inf
                if due:
                    await self._tick(deliver, due, busy_since, now)
                else:
                    wait = math.inf if first == math.inf else min(first - now, _LONGEST_SLEEP)
                    with trio.move_on_at(asked_at + wait):
                        await self._edited.wait()

    def _wake(self) -> None:
        self._edited.set()

    async def _rewind(self) -> None:
        """Bring back the schedules that ticked while the clock was far ahead."""

        def from_now(old: ScheduleState | None, now: float) -> ScheduleState | None:
            if old is None or old.next_tick is None or old.cursor <= now:
                return old
            # It is due at once, and `_plan` then finds its real next tick.
            revision = secrets.randbits(62)
            return attrs.evolve(old, cursor=int(now), next_tick=int(now), revision=revision)

        for name in await self._table.names_ahead(CLOCK_SLIP_SECONDS):
            logger.warning(
                "schedule %r had ticked far ahead of the clock, and starts from now", name
            )
            await self._table.edit(name, from_now)

    async def _tick(
        self, deliver: Deliver, due: Sequence[ScheduleState], busy_since: float, now: float
    ) -> None:
        moment = datetime.fromtimestamp(now, UTC)
        advanced = []

        async def deliver_ticks(schedule: ScheduleState) -> None:
            source, expression = SOURCE_PREFIX + schedule.name, schedule.expression
            after, ticks = _plan(schedule, busy_since, now)
            try:
                for tick in ticks:
                    data = json.loads(schedule.payload)
                    trigger = trigger_for(tick, source, expression, schedule.pattern, data, moment)
                    if len(ticks) == 1:
                        await deliver(trigger)
                        continue
                    # A catch-up may wait for room for longer than the queue remembers its ids.
                    moved = attrs.evolve(schedule, cursor=tick.cursor)
                    await deliver(trigger, commit=partial(self._table.advance, [moved]))
                    schedule = moved
            except AmbientError as error:
                if error.code not in _NO_ROOM:
                    raise
                # The tick stays due, and its policy applies if it becomes late.
                after = attrs.evolve(schedule, next_tick=int(now) + _NO_ROOM_RETRY_SECONDS)
            advanced.append(after)

        async with open_plain_nursery() as nursery:  # at once, so that they share a commit
            for schedule in due:
                nursery.start_soon(deliver_ticks, schedule)
        await self._table.advance(advanced)


def _plan(
    schedule: ScheduleState, busy_since: float, now: float
) -> tuple[ScheduleState, list[Tick]]:
    """The ticks to deliver, and the schedule as it will be after them.

    A tick that is late only because thousands were due with it is not missed, unless the schedule's
    next tick is late too.
    """
    try:
        pattern = schedule.pattern
    except (AmbientError, ValueError) as error:  # such as a time zone that only another host knows
        logger.error("schedule %r cannot tick here: %s", schedule.name, error)
        return attrs.evolve(schedule, next_tick=int(now) + _UNREADABLE_RETRY_SECONDS), []
    due, late_before = pattern.next_tick(schedule.cursor), now - GRACE_SECONDS
    if due > now:
        return schedule.ticking_after(schedule.cursor), []
    if due >= busy_since - GRACE_SECONDS and pattern.next_tick(due) >= late_before:
        return schedule.ticking_after(due), [Tick(due, due)]
    latest = pattern.last_tick(schedule.cursor, max(due, math.ceil(late_before) - 1))
    policy = MissedTickPolicy(schedule.policy)
    ticks = list(plan_catch_up(pattern, policy, MAX_CATCH_UP, schedule.cursor, latest))
    if not ticks or ticks[-1].due < latest:
        until = pattern.local(latest).isoformat()
        logger.warning("schedule %r passed over missed ticks, up to %s", schedule.name, until)
    return schedule.ticking_after(latest), ticks
