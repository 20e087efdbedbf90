"""The list of runs, and one run."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio
from starlette.responses import Response

from ...queue.records import RunRecord, Step, is_short_id
from ...queue.states import FINAL, STATES_BY_STATUS
from ..catalog import PageCursor
from ..family import tree_of
from ..page import PageContext, Problem
from ..timeline import id_of, timeline_of

_PAGE_SIZE = 50
_WAITS_SHOWN = 10
_FILTERS = ("queue", "status", "source", "key", "tenant", "trigger_id", "short_id", "parent_id")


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


async def show(ctx: PageContext, status: int = 200, error: str = "") -> Response:
    run, location = await ctx.catalog.run(ctx.request.path_params["id"])
    uncut = ctx.query("full") is not None
    steps = await location.owner.handle(run.id).steps(brief=not uncut)
    events = await location.runs.events_of(run)
    approvals = await location.owner.approvals(run_id=run.id, limit=1000)
    has_children = any(step.kind in ("call", "map") for step in steps) or run.failures
    parent = run.parent_id and await ctx.catalog.find_run(run.parent_id)
    draw = partial(timeline_of, run, steps, events, approvals, uncut=uncut)
    return await ctx.page(
        "run.html",
        status,
        run=run,
        is_open=run.status not in FINAL,
        events=events,
        approvals=approvals,
        timeline=await trio.to_thread.run_sync(draw, abandon_on_cancel=True),
        waits={id_of(step): step for step in waits_of(run, steps)[:_WAITS_SHOWN]},
        signals_tenant=location.signals_tenant(run),
        tree=await tree_of(ctx.catalog, run, location, steps) if has_children else None,
        child_counts=Counter(itertools.chain.from_iterable(s.child_statuses for s in steps)),
        parent=parent and parent[0],
        error=error,
    )


def waits_of(run: RunRecord, steps: Sequence[Step]) -> list[Step]:
    """Its sleeps and its waits for a signal. A run that is on its way out has none."""
    if run.stop_reason or run.ending:
        return []
    return [step for step in steps if step.status == "waiting" and step.kind in ("sleep", "signal")]
