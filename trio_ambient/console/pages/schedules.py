"""Schedules and cron sources, with their next ticks."""

import itertools
from datetime import UTC, datetime
from typing import NamedTuple

import trio
from starlette.responses import Response

from ...sources.cron import CronTrigger, Schedule
from ..catalog import Queue
from ..context import PageContext, Problem

_PAGE_SIZE = 50
_TICKS = 3


class ScheduleRow(NamedTuple):
    """``state`` is ``active`` or ``paused``, or ``fixed`` for a source in the program's code."""

    name: str
    expression: str
    timezone: str
    state: str
    ticks: list[datetime]


class Group(NamedTuple):
    label: str
    rows: list[ScheduleRow]
    next_after: str | None
    unlisted: int


async def show(ctx: PageContext) -> Response:
    label = ctx.query("queue")
    queues = [await ctx.catalog.queue(label)] if label else await ctx.catalog.queues()
    groups = [await _group(queue, ctx.query("after")) for queue in queues]
    return await ctx.page("schedules.html", groups=[group for group in groups if group.rows])


async def act(ctx: PageContext) -> Response:
    label, after = ctx.query("queue") or "", ctx.query("after")
    schedules = (await ctx.catalog.queue(label)).owner.schedules
    actions = {"pause": schedules.pause, "resume": schedules.resume}
    if (action := actions.get(ctx.request.path_params["action"])) is None:
        raise Problem(404, "Not found", "A schedule can be paused or resumed.")
    await action(ctx.query("name") or "")
    return ctx.redirect("schedules", queue=after and label, after=after)


async def _group(queue: Queue, after: str | None) -> Group:
    found = await queue.owner.schedules.list(after=after, limit=_PAGE_SIZE + 1)
    sources = queue.ambient.sources if queue.ambient and after is None else ()
    fixed = [source for source in sources if isinstance(source, CronTrigger)]
    listed: list[Schedule | CronTrigger] = [*found[:_PAGE_SIZE], *fixed[:_PAGE_SIZE]]
    rows = []
    for each in listed:
        await trio.lowlevel.checkpoint()  # a rare expression's ticks take a while to find
        rows.append(_row(each))
    next_after = found[_PAGE_SIZE - 1].name if len(found) > _PAGE_SIZE else None
    return Group(queue.label, rows, next_after, len(fixed[_PAGE_SIZE:]))


def _row(each: Schedule | CronTrigger) -> ScheduleRow:
    if isinstance(each, CronTrigger):
        state, cron = "fixed", each
    else:
        state = "paused" if each.paused else "active"
        cron = CronTrigger(each.expression, timezone=each.timezone)
    ticks = itertools.islice(
        cron.ticks_after(datetime.now(UTC)), 0 if state == "paused" else _TICKS
    )
    return ScheduleRow(each.name, each.expression, str(each.timezone), state, list(ticks))
