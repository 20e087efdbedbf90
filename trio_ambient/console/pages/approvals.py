"""The inbox of approvals, and the page on which one is decided."""

from collections.abc import Mapping

from starlette.responses import Response

from ...errors import AmbientError
from ...run.approval import Approval
from ..context import PageContext, Problem
from .submit import parse_json

_SHOWN = 100


async def inbox(ctx: PageContext) -> Response:
    found = await ctx.catalog.approvals(ctx.query("queue"), _SHOWN + 1)
    return await ctx.page("inbox.html", approvals=found[:_SHOWN], has_more=len(found) > _SHOWN)


async def show(ctx: PageContext) -> Response:
    return await _page(ctx, 200, {})


async def decide(ctx: PageContext) -> Response:
    form = await ctx.form()
    approval = await ctx.catalog.approval(ctx.request.path_params["id"])
    if approval.status != "open":
        return await _page(ctx, 409, form)
    try:
        await _record(approval, form)
    except (ValueError, ImportError) as error:
        return await _page(ctx, 400, form, str(error))
    except AmbientError as error:
        if not error.code.startswith("approval."):
            raise
        is_late = error.code == "approval.decided"
        return await _page(ctx, 409 if is_late else 400, form, error.message)
    return ctx.redirect("approvals", approval.id)


async def _record(approval: Approval, form: Mapping[str, str]) -> None:
    decision, by = form.get("decision"), form.get("by", "").strip() or "console"
    if decision == "reject":
        await approval.reject(form.get("reason", "").strip() or None, by=by)
    elif decision == "edit":
        args = await parse_json(form.get("args", ""), "The arguments")
        if not isinstance(args, dict):  # `None` would approve the call as it was
            raise ValueError("The arguments must be a JSON object")
        await approval.approve(args=args, by=by)
    elif decision == "approve":
        text = form.get("answer", "").replace("\r\n", "\n")
        answer = await parse_json(text, "The answer") if form.get("is_json") else text or None
        await approval.approve(answer=answer, by=by)
    else:
        raise Problem(400, "Nothing was changed", "A decision is approve, edit or reject.")


async def _page(
    ctx: PageContext, status: int, form: Mapping[str, str], error: str = ""
) -> Response:
    approval = await ctx.catalog.approval(ctx.request.path_params["id"])
    run, location = await ctx.catalog.run(approval.run_id)
    return await ctx.page(
        "approval.html",
        status,
        approval=approval,
        run=run,
        events=await location.runs.events_of(run),
        form=form,
        error=error,
        is_late=status == 409,
    )
