"""Each queue at a glance, and the page of its schedules."""

import itertools
from datetime import UTC, datetime
from typing import NamedTuple

import trio
from starlette.responses import Response

from ...queue.records import QueueStatistics, Spending, Throughput
from ...sources.cron import CronTrigger, Schedule
from ...sources.files import FileWatchTrigger
from ...sources.source import EventSource
from ...sources.webhook import WebhookTrigger
from ..catalog import MAX_QUEUES, Queue
from ..page import PageContext

_SHOWN = 6
_SCHEDULES_A_PAGE = 50
_TICKS = 3


class Source(NamedTuple):
    kind: str
    name: str
    detail: str = ""
    next_tick: datetime | None = None
    refusals: tuple[tuple[str, int], ...] = ()


class Card(NamedTuple):
    queue: Queue
    statistics: QueueStatistics
    throughput: Throughput
    spending: Spending
    sources: list[Source]
    has_more_sources: bool


async def show(ctx: PageContext) -> Response:
    cards = [await _card(queue) for queue in await ctx.catalog.queues()]
    waiting = await ctx.catalog.approvals(None, _SHOWN)
    is_cut = len(cards) == MAX_QUEUES
    return await ctx.page("overview.html", cards=cards, approvals=waiting, is_cut=is_cut)


async def _card(queue: Queue) -> Card:
    own = queue.ambient.sources if queue.ambient else ()
    schedules = await queue.owner.schedules.list(limit=_SHOWN + 1)
    sources = [_describe(source) for source in own[:_SHOWN]]
    sources += [
        Source("schedule", each.name, "paused" if each.paused else each.expression, each.next_tick)
        for each in schedules[:_SHOWN]
    ]
    inspector = queue.inspector
    numbers = (
        await inspector.statistics(),
        await inspector.throughput(),
        await inspector.spending(),
    )
    return Card(queue, *numbers, sources, max(len(own), len(schedules)) > _SHOWN)


def _describe(source: EventSource) -> Source:
    if isinstance(source, WebhookTrigger):
        refusals = tuple((reason, count) for reason, count in source.refusals().items() if count)
        return Source("webhook", source.name, source.url or "not listening", refusals=refusals)
    if isinstance(source, CronTrigger):
        tick = next(source.ticks_after(datetime.now(UTC)), None)
        return Source("cron", source.name, source.expression, tick)
    if isinstance(source, FileWatchTrigger):
        return Source("files", source.name, f"{source.path.name}/{source.pattern}")
    return Source("source", source.name, type(source).__name__)


class ScheduleRow(NamedTuple):
    """``state`` is ``active`` or ``paused``, or ``fixed`` for a source in the program's code."""

    name: str
    expression: str
    timezone: str
    state: str
    ticks: list[datetime]


class ScheduleGroup(NamedTuple):
    label: str
    rows: list[ScheduleRow]
    next_after: str | None
    unlisted: int


async def show_schedules(ctx: PageContext) -> Response:
    label = ctx.query("queue")
    queues = [await ctx.catalog.queue(label)] if label else await ctx.catalog.queues()
    groups = [await _schedules_of(queue, ctx.query("after")) for queue in queues]
    return await ctx.page("schedules.html", groups=[group for group in groups if group.rows])


async def _schedules_of(queue: Queue, after: str | None) -> ScheduleGroup:
    found = await queue.owner.schedules.list(after=after, limit=_SCHEDULES_A_PAGE + 1)
    sources = queue.ambient.sources if queue.ambient and after is None else ()
    fixed = [source for source in sources if isinstance(source, CronTrigger)]
    listed: list[Schedule | CronTrigger] = [*found[:_SCHEDULES_A_PAGE], *fixed[:_SCHEDULES_A_PAGE]]
    rows = []
    for each in listed:
        await trio.lowlevel.checkpoint()  # a rare expression's ticks take a while to find
        rows.append(_schedule_row(each))
    next_after = found[_SCHEDULES_A_PAGE - 1].name if len(found) > _SCHEDULES_A_PAGE else None
    return ScheduleGroup(queue.label, rows, next_after, len(fixed[_SCHEDULES_A_PAGE:]))


def _schedule_row(each: Schedule | CronTrigger) -> ScheduleRow:
    if isinstance(each, CronTrigger):
        state, cron = "fixed", each
    else:
        state = "paused" if each.paused else "active"
        cron = CronTrigger(each.expression, timezone=each.timezone)
    ticks = itertools.islice(
        cron.ticks_after(datetime.now(UTC)), 0 if state == "paused" else _TICKS
    )
    return ScheduleRow(each.name, each.expression, str(each.timezone), state, list(ticks))
