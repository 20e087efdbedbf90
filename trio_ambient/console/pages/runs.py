"""The list of runs, and one run."""

from contextlib import suppress

from starlette.responses import Response

from ...errors import AmbientError
from ...queue.records import WaitingFor
from ...queue.states import FINAL, STATES_BY_STATUS
from ..catalog import PageCursor
from ..context import PageContext, Problem

PAGE_SIZE = 50
_FILTERS = ("queue", "status", "source", "key", "tenant", "trigger_id")


def filters_of(ctx: PageContext) -> dict[str, str]:
    return {name: value for name in _FILTERS if (value := ctx.query(name))}


async def search(ctx: PageContext) -> Response:
    filters = filters_of(ctx)
    if wanted := (ctx.query("find") or "").strip():
        if run_id := await _run_id(ctx, wanted):
            return ctx.redirect("runs", run_id)
        return ctx.redirect("runs", trigger_id=wanted)
    runs, older = await ctx.catalog.find_runs(filters, _cursor(ctx), PAGE_SIZE)
    names = {queue.name for queue in await ctx.catalog.queues()}
    return await ctx.page(
        "runs.html",
        runs=runs,
        filters=filters,
        older=older and ".".join("-" if end is None else str(end) for end in older),
        queues=sorted(names | {filters["queue"]} if "queue" in filters else names),
        statuses=STATES_BY_STATUS,
        in_words=in_words,
    )


async def show(ctx: PageContext) -> Response:
    run, location = await ctx.catalog.run(ctx.request.path_params["id"])
    return await ctx.page(
        "run.html",
        run=run,
        is_open=run.status not in FINAL,
        events=await location.runs.events_of(run),
        approvals=await location.owner.approvals(run_id=run.id, limit=1000),
        in_words=in_words,
    )


async def act(ctx: PageContext) -> Response:
    run, location = await ctx.catalog.run(ctx.request.path_params["id"])
    action = ctx.request.path_params["action"]
    if action == "retry":
        await location.runs.retry(run.id)
    elif action == "discard":
        await location.runs.discard(run.id)
    elif action != "cancel":
        raise Problem(404, "Not found", "A run can be cancelled, retried or discarded.")
    elif not await location.owner.handle(run.id).cancel():
        raise Problem(409, "Nothing was changed", "The run had already ended.")
    return ctx.redirect("runs", run.id)


def in_words(waiting: WaitingFor) -> str:
    """Without its time and its run, which a page shows in its own way."""
    return str(WaitingFor(waiting.reason))


async def _run_id(ctx: PageContext, wanted: str) -> str | None:
    """A number needs its ``#``, since many senders' ids are numbers too."""
    is_number = wanted.startswith("#") and wanted[1:].isdecimal()
    try:
        run, _ = await ctx.catalog.run(int(wanted[1:]) if is_number else wanted)
    except AmbientError as error:
        if error.code != "run.not_found":
            raise
        return None
    return run.id


def _cursor(ctx: PageContext) -> PageCursor | None:
    if (text := ctx.query("before")) is None:
        return None
    with suppress(ValueError):
        cursor = [None if part == "-" else int(part) for part in text.split(".")]
        if len(cursor) == len(ctx.catalog.locations):
            return cursor
    raise Problem(400, "That page is out of date", "Start again from the newest runs.")
