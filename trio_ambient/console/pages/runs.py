"""The list of runs, and one run."""

from contextlib import suppress

from starlette.responses import Response

from ...queue.records import RunRecord, is_short_id
from ...queue.states import FINAL, STATES_BY_STATUS
from ..catalog import PageCursor
from ..page import PageContext, Problem

_PAGE_SIZE = 50
_FILTERS = ("queue", "status", "source", "key", "tenant", "trigger_id", "short_id")


def filters_of(ctx: PageContext) -> dict[str, str]:
    return {name: value for name in _FILTERS if (value := ctx.query(name))}


def cursor_of(ctx: PageContext) -> PageCursor | None:
    if (text := ctx.query("before")) is None:
        return None
    with suppress(ValueError):
        cursor = [None if part == "-" else int(part) for part in text.split(".")]
        if len(cursor) == len(ctx.catalog.locations):
            return cursor
    raise Problem(400, "That page is out of date", "Start again from the newest runs.")


def cursor_text(cursor: PageCursor | None) -> str | None:
    return None if cursor is None else ".".join("-" if end is None else str(end) for end in cursor)


async def search(ctx: PageContext) -> Response:
    filters, older = filters_of(ctx), None
    if wanted := (ctx.query("find") or "").strip():
        runs = await _runs_named(ctx, wanted)
        if not runs and is_short_id(wanted):
            runs, older = await ctx.catalog.find_runs({"short_id": wanted}, None, _PAGE_SIZE)
            if older and not runs:  # its time ran out, and a sender's id may have this shape too
                triggered, _ = await ctx.catalog.find_runs({"trigger_id": wanted}, None, 1)
                if not triggered:
                    return ctx.redirect("runs", short_id=wanted, before=cursor_text(older))
        if not runs:
            return ctx.redirect("runs", trigger_id=wanted)
        runs = [run for run in runs if run.queue == filters.get("queue")] or runs
        if len(runs) == 1:
            return ctx.redirect("runs", runs[0].id)
        filters, older = {}, None
    else:
        runs, older = await ctx.catalog.find_runs(filters, cursor_of(ctx), _PAGE_SIZE)
    names = {queue.name for queue in await ctx.catalog.queues()}
    return await ctx.page(
        "runs.html",
        runs=runs,
        filters=filters,
        older=cursor_text(older),
        queues=sorted(names | {filters["queue"]} if "queue" in filters else names),
        statuses=STATES_BY_STATUS,
    )


async def _runs_named(ctx: PageContext, wanted: str) -> list[RunRecord]:
    """A number needs its ``#``, since many senders' ids are numbers too."""
    if wanted.startswith("#") and wanted[1:].isdecimal():
        return await ctx.catalog.runs_numbered(int(wanted[1:]))
    found = [await location.get_run(wanted) for location in ctx.catalog.locations]
    return [run for run in found if run][:1]


async def show(ctx: PageContext) -> Response:
    run, location = await ctx.catalog.run(ctx.request.path_params["id"])
    return await ctx.page(
        "run.html",
        run=run,
        is_open=run.status not in FINAL,
        events=await location.runs.events_of(run),
        approvals=await location.owner.approvals(run_id=run.id, limit=1000),
    )
