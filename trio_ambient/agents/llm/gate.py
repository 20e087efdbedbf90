"""Holds back the calls that need a person's approval."""

import inspect
import logging
from copy import deepcopy
from typing import Any

from ...errors import AmbientError, advise_retry, describe_error
from ...events import FunctionCall
from ...events.ids import random_uuid
from ...queue.approvals import APPROVED, OPEN, WITHDRAWN
from ...run.approval import Approval, as_json
from ...run.asking import approval_wait, refusal_of, request_approval
from ...run.parts import run_under_way
from ...run.run import Run
from ...run.steering import steering_error
from ..agent import Context
from ..approval_events import decision_event, request_events
from ..checkpoint import GatedCall
from .tools import Tool, ToolError, ToolResult, Tools, for_each_call, tool_for

logger = logging.getLogger("trio_ambient.tools")

_MAX_REFUSED_EDITS = 3  # then the model is told, since a program may be what makes the edits


class ApprovalGate:
    """Between ``screen`` and ``consult``, the caller must store ``gated``.

    Otherwise a crash would leave a person deciding on a call that no later attempt knows of.
    """

    def __init__(self, ctx: Context, tools: Tools, gated: dict[str, GatedCall]) -> None:
        self._ctx = ctx
        self._tools = tools
        self._gated = gated
        self._undecided: dict[str, tuple[str, float]] = {}  # by call: its approval, and until when

    async def screen(self, results: list[ToolResult]) -> bool:
        """Add the calls that need approval to ``gated``, and say whether there were new ones.

        A call that cannot run, or whose need cannot be told, gets its error. If cancelled, it has
        asked nobody.
        """
        before = len(self._gated)
        if candidates := [each for each in results if self._may_be_gated(each.call)]:
            await for_each_call(candidates, self._screen)
        if len(self._gated) == before:
            return False
        self._run()  # if nobody can be asked, fail before any call of the reply runs
        return True

    async def consult(self, results: list[ToolResult]) -> None:
        """Let each gated call go ahead, refuse it, or leave it for ``wait``.

        If cancelled, some approvals may be open, and the next attempt finds them.
        """
        for result in results:
            if (gated := self._gated.get(result.call_id)) is None or result.stopped_by:
                continue
            if result.is_settled:  # its tool has gone, or no longer takes these arguments
                attempt = self._run()._attempt
                await attempt.consumer.withdraw_approval(attempt, gated["place"])
                await self._record(result.call, None)
            else:
                await self._ask(result, gated)

    def is_undecided(self, result: ToolResult) -> bool:
        return result.call_id in self._undecided

    async def wait(self, result: ToolResult) -> None:
        """Until the call may go ahead, or has been refused."""
        while (undecided := self._undecided.pop(result.call_id, None)) is not None:
            await self._run()._waits.wait_unrecorded(approval_wait(*undecided))
            await self._ask(result, self._gated[result.call_id])

    def _may_be_gated(self, call: FunctionCall) -> bool:
        tool = self._tools.get(call.name)
        return call.id in self._gated or (tool is not None and tool.needs_approval is not False)

    async def _screen(self, result: ToolResult) -> None:
        tool = tool_for(result.call, self._tools)
        if (gated := self._gated.get(result.call_id)) is not None:
            # It stays gated whatever `needs_approval` says by now, so that a rejection holds.
            # Its arguments stay too, even those from a default that is different each time.
            result.args = await tool._effective_args(gated["args"]) | gated["args"]
            return
        args = await tool._effective_args(result.call.args)
        if await _needs_approval(tool, args):
            try:
                as_json(args, "arguments")
            except AmbientError as error:
                raise ToolError(f"the call was not run: {error.message}") from None
            # The approval's key is random, because a model's call ids repeat if its session is
            # lost.
            self._gated[result.call_id] = {"place": random_uuid(), "args": deepcopy(args)}
        result.args = args

    async def _ask(self, result: ToolResult, gated: GatedCall) -> None:
        tool, refused = self._tools[result.call.name], gated.get("refused_edits", [])
        approval, until = await request_approval(
            self._run(),
            gated["place"],
            timeout=tool.approval_timeout,
            tool=tool.name,
            args=result.args,
            parameters=tool.parameters,
            question=f"The tool refused the last edit: {refused[-1]}" if refused else None,
        )
        await self._record(result.call, approval)
        if len(refused) < _MAX_REFUSED_EDITS and (fault := await _fault_in_edit(tool, approval)):
            # The new place is not random, so that it is found again if a crash loses `gated`.
            gated.update({"place": f"{gated['place']}+", "refused_edits": [*refused, fault]})
            await self._ask(result, gated)
        elif approval.status == OPEN:
            self._undecided[result.call_id] = (approval.id, until)
        elif approval.status != APPROVED:
            result.end_with(ToolError(f"the call was not run: {refusal_of(approval)}"))
        else:
            result.was_approved = True
            if approval.edited_args is not None:
                result.args = approval.edited_args

    async def _record(self, call: FunctionCall, approval: Approval | None) -> None:
        """Add to the session whatever it does not yet say of this call's approvals."""
        ctx = self._ctx
        recorded = dict(ctx._turn.progress.approvals().statuses.get(call.id, {}))
        current = recorded.pop(approval.id, None) if approval else None
        for earlier in (id for id, status in recorded.items() if status == OPEN):
            await ctx._turn.store(ctx._stamped(decision_event(earlier, call, WITHDRAWN)))
        if approval is None or current == approval.status:
            return
        if current is None:
            for event in request_events(approval.id, call):
                await ctx.emit(event)
        if approval.status != OPEN:
            decision = decision_event(
                approval.id, call, approval.status, approval.decided_by, approval.edited_args
            )
            await ctx._turn.store(ctx._stamped(decision))

    def _run(self) -> Run:
        if (run := run_under_way()) is None:
            why = "there is no run to suspend: run the agent with AmbientAgent.from_agent"
        elif not self._ctx._turn.can_resume:
            why = "this turn could never be resumed: give `invoke` an invocation_id that repeats"
        else:
            return run
        message = f"a tool of {self._ctx.agent.name!r} needs approval, but {why}"
        raise advise_retry(AmbientError("approval.no_run", message), permanent=True)


async def _fault_in_edit(tool: Tool, approval: Approval) -> str | None:
    """The edit fits the tool's schema, but the tool may have validators that no schema shows."""
    try:
        if approval.status == APPROVED and approval.edited_args is not None:
            await tool._effective_args(approval.edited_args)
    except Exception as error:
        return (str(error) if isinstance(error, ToolError) else describe_error(error))[:1000]
    return None


async def _needs_approval(tool: Tool, args: dict[str, Any]) -> bool:
    if not callable(tool.needs_approval):
        return bool(tool.needs_approval)
    try:
        verdict = tool.needs_approval(deepcopy(args))
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)
    except Exception as error:
        if steering_error([error]):
            raise
        logger.warning(
            "needs_approval of tool %r raised, so it was not run", tool.name, exc_info=True
        )
        raise ToolError(
            f"the call was not run: its needs_approval function raised {describe_error(error)}"
        ) from None
