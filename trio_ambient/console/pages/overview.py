"""Each queue at a glance."""

from datetime import UTC, datetime
from typing import NamedTuple

from starlette.responses import Response

from ...queue.records import QueueStatistics, Spending, Throughput
from ...sources.cron import CronTrigger
from ...sources.files import FileWatchTrigger
from ...sources.source import EventSource
from ...sources.webhook import WebhookTrigger
from ..catalog import MAX_QUEUES, Queue
from ..context import PageContext

_SHOWN = 6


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
