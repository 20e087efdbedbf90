"""The one task that delivers the ticks of all of a queue's schedules."""

import json
import logging
import math
from datetime import UTC, datetime

import attrs
import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from ..delivery import Deliver
from ..source import EventSource
from .schedules import ScheduleState, ScheduleTable
from .ticks import MissedTickPolicy, Tick, plan_catch_up, trigger_for

logger = logging.getLogger("trio_ambient.triggers.cron")

GRACE_SECONDS = 5.0
MAX_CATCH_UP = 64
_AT_ONCE = 256
_LONGEST_SLEEP = 10.0  # Trio's clock stops while the host is suspended, and the wall clock does not
_UNREADABLE_RETRY_SECONDS = 60


class Ticker(EventSource):
    """Every replica runs one. A tick's id makes the store queue it once, whoever delivers it."""

    name = "schedules"
    rerun_failed = False

    def __init__(self, table: ScheduleTable) -> None:
        self._table = table
        self._edited = trio.Event()

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        task_status.started()
        busy_since = math.inf
        async with self._table.watching(self._wake):
            while True:
                self._edited = trio.Event()
                asked_at = trio.current_time()  # a slow read must not make the next tick late
                due, now, first = await self._table.due(_AT_ONCE)
                busy_since = min(busy_since, now) if due else math.inf
                if due:
                    await self._tick(deliver, [_plan(each, busy_since, now) for each in due], now)
                else:
                    wait = math.inf if first == math.inf else min(first - now, _LONGEST_SLEEP)
                    with trio.move_on_at(asked_at + wait):
                        await self._edited.wait()

    def _wake(self) -> None:
        self._edited.set()

    async def _tick(
        self, deliver: Deliver, plans: list[tuple[ScheduleState, list[Tick]]], now: float
    ) -> None:
        moment = datetime.fromtimestamp(now, UTC)

        async def deliver_ticks(schedule: ScheduleState, ticks: list[Tick]) -> None:
            source, expression = f"schedule:{schedule.name}", schedule.expression
            for tick in ticks:
                data = json.loads(schedule.payload)
                await deliver(trigger_for(tick, source, expression, schedule.pattern, data, moment))

        async with open_plain_nursery() as nursery:  # at once, so that they share a commit
            for schedule, ticks in plans:
                nursery.start_soon(deliver_ticks, schedule, ticks)
        await self._table.advance([schedule for schedule, _ in plans])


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
