"""The inbox of approvals, and the page on which one is decided."""

from starlette.responses import Response

from ...errors import AmbientError
from ...run.approval import Approval
from ..fields import Field, edited_args, fields_of
from ..page import PageContext, parse_json

_PAGE_SIZE = 50
_MAX_SKIPPED = 10_000  # a page reads all that come before it


async def inbox(ctx: PageContext) -> Response:
    text = ctx.query("skip") or "0"
    if not text.isdecimal() or (skip := int(text)) > _MAX_SKIPPED:
        raise ValueError(f"the inbox lists the oldest {_MAX_SKIPPED:,}: choose a queue")
    found = await ctx.catalog.approvals(ctx.query("queue"), skip + _PAGE_SIZE + 1)
    return await ctx.page(
        "inbox.html",
        approvals=found[skip : skip + _PAGE_SIZE],
        queues=sorted({queue.name for queue in await ctx.catalog.queues()}),
        older=max(skip - _PAGE_SIZE, 0) if skip else None,
        newer=skip + _PAGE_SIZE if len(found) > skip + _PAGE_SIZE else None,
    )


async def show(ctx: PageContext) -> Response:
    return await _page(ctx, 200)


async def decide(ctx: PageContext) -> Response:
    """The same decision again is no failure. A different one comes too late."""
    approval = await ctx.catalog.approval(ctx.request.path_params["id"])
    try:
        await _record(ctx, approval)
    except (ValueError, ImportError) as error:
        return await _page(ctx, 400, str(error))
    except AmbientError as error:
        if not error.code.startswith("approval."):
            raise
        return await _page(ctx, 400, error.message)
    return ctx.redirect("approvals", approval.id)


async def _record(ctx: PageContext, approval: Approval) -> None:
    form = ctx.form
    by, reason = form.get("by", "").strip() or "console", form.get("reason", "").strip()
    answer = form.get("answer", "")
    if (decision := form.get("decision")) == "reject":
        await approval.reject(reason or answer.strip() or None, by=by)
    elif decision != "approve":
        raise ValueError("A decision is approve or reject.")
    elif reason:
        raise ValueError("You gave a reason to reject. Press Reject, or clear it to approve.")
    elif approval.tool:
        args = await edited_args(_fields(approval), approval.args or {}, form)
        await approval.approve(args=args, by=by)
    else:
        given = await parse_json(answer, "The answer") if form.get("is_json") else answer or None
        await approval.approve(answer=given, by=by)


def _fields(approval: Approval) -> list[Field]:
    return fields_of(approval.parameters or {}, approval.args or {}) if approval.tool else []


async def _page(ctx: PageContext, status: int, error: str = "") -> Response:
    approval = await ctx.catalog.approval(ctx.request.path_params["id"])
    run, location = await ctx.catalog.run(approval.run_id)
    is_late = bool(error) and approval.status != "open"
    return await ctx.page(
        "approval.html",
        409 if is_late else status,
        approval=approval,
        fields=_fields(approval),
        run=run,
        events=await location.runs.events_of(run),
        approvals=await location.owner.approvals(run_id=run.id, limit=1000),
        error=error,
        is_late=is_late,
    )
