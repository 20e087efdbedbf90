"""Retrying or discarding many dead letters. Only those that the person was shown are touched."""

from starlette.responses import Response

from ...errors import AmbientError
from ...queue.records import RunRecord
from ..context import PageContext, Problem
from .runs import filters_of

_AT_ONCE = 200


async def confirm(ctx: PageContext) -> Response:
    """Those that were ticked, or with ``all``, those that pass the filters."""
    action, filters = _action(ctx), filters_of(ctx) | {"status": "dead"}
    runs: list[RunRecord] = []
    older = None
    if ctx.query("all"):
        runs, older = await ctx.catalog.find_runs(filters, None, _AT_ONCE)
    else:
        for run_id in ctx.request.query_params.getlist("run")[:_AT_ONCE]:
            run, _ = await ctx.catalog.run(run_id)
            runs += [run] if run.status == "dead" else []
    return await ctx.page(
        "confirm.html", action=action, runs=runs, has_more=older is not None, filters=filters
    )


async def act(ctx: PageContext) -> Response:
    action, done, refused = _action(ctx), 0, []
    # Oldest first, so that a key's runs enter its line in the order in which they came.
    for run_id in reversed((await ctx.form()).getlist("run")[:_AT_ONCE]):
        try:
            _, location = await ctx.catalog.run(run_id)
            await (location.runs.retry if action == "retry" else location.runs.discard)(run_id)
            done += 1
        except AmbientError as error:
            if error.code == "store.unavailable":
                raise
            refused.append((run_id, error.message))
    filters = filters_of(ctx)
    return await ctx.page("done.html", action=action, done=done, refused=refused, filters=filters)


def _action(ctx: PageContext) -> str:
    if (action := ctx.request.path_params["action"]) not in ("retry", "discard"):
        raise Problem(404, "Not found", "Dead letters can be retried or discarded.")
    return str(action)
