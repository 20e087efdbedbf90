"""Tools, their context, and how the calls of one reply are run."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from datetime import timedelta
from typing import Any

import attrs
import trio

from ..._containment import run_contained
from ..._nursery import leaves, open_plain_nursery, unwrap
from ...errors import FailRun, Suspend, describe_error, without_stand_in
from ...events import Event, FunctionCall
from ...events.event import as_event
from ...run.approval import schema_faults
from ...run.asking import WEEK, checked_timeout
from ...run.parts import Part, current_part, new_part, run_under_way
from ...run.steering import Steering, steering_error
from ..agent import Context
from ..tracing import span
from .threads import state_for_this_thread

logger = logging.getLogger("trio_ambient.tools")

UNPARSED = "_unparsed_arguments"
"""The only key of arguments that a model did not write as a JSON object."""
NOT_AN_OBJECT = "the arguments are not a JSON object"

NeedsApproval = bool | Callable[[dict[str, Any]], object]

_PASSING = (trio.Cancelled, KeyboardInterrupt, Suspend)
_is_portable_name = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch


class ToolError(Exception):
    """Raise it in a tool to give the model this message. Unlike other errors, it is not logged."""


@attrs.define
class ToolResult:
    """What came of one call: its response, and what the tool asked of the agent.

    A call with ``stopped_by`` has no response. It stays open, for the next attempt to run.
    """

    call: FunctionCall
    response: Mapping[str, Any] = attrs.field(factory=dict)
    args: Mapping[str, Any] | None = None  # to run with, in place of the call's own
    was_approved: bool = False
    is_waiting: bool = False
    is_settled: bool = False  # nothing more is to be done about it in this attempt
    pending: bool = False
    escalate: bool = False
    skip_summarization: bool = False
    transfer_to: str | None = None
    stopped_by: Steering | None = None

    @property
    def call_id(self) -> str:
        return self.call.id or ""

    def end_with(self, error: BaseException) -> None:
        """What the tool had asked of the agent no longer counts."""
        self.is_settled, self.transfer_to = True, None
        self.pending = self.escalate = self.skip_summarization = False
        self.stopped_by = steering_error([error]) or _lost_progress(self.call, error)
        self.response = {} if self.stopped_by else {"error": _report(unwrap(error), self.call)}


@attrs.frozen(slots=False, kw_only=True)
class ToolContext(Context):
    """The agent's context during one call. Its three requests count only if the tool succeeds."""

    _result: ToolResult = attrs.field(repr=False)

    @property
    def call_id(self) -> str:
        """The id under which a later turn answers a long-running call."""
        return self._result.call_id

    @property
    def state(self) -> MutableMapping[str, Any]:
        return state_for_this_thread(self._turn.replayed_state)

    def escalate(self) -> None:
        """End the agent's turn, and the nearest loop around it."""
        self._result.escalate = True

    def skip_summarization(self) -> None:
        """End the agent's turn with this tool's result as its output."""
        self._result.skip_summarization = True

    def transfer_to_agent(self, name: str) -> None:
        """Hand the rest of the turn to one of the agent's sub-agents."""
        names = [agent.name for agent in self.agent.sub_agents]
        if name not in names:
            raise ToolError(f"there is no agent {name!r} to transfer to, only {names!r}")
        self._result.transfer_to = name

    async def emit(self, item: Event | str) -> None:
        """Report progress as a partial event: nothing is stored between a call and its response.

        If cancelled, it may not have been passed on.
        """
        event = as_event(item, self.agent.name, self.invocation_id, self.branch)
        await super().emit(attrs.evolve(event, partial=True))


class Tool(ABC):
    """Subclass this for a tool whose JSON Schema is not a function's signature.

    Args:
        name: What the model calls it: up to 64 ASCII letters, digits, ``_`` and ``-``.
        description: Tells the model what the tool does.
        parameters: The JSON Schema of its arguments.
        long_running: The tool only starts something. The agent then waits, and a later turn brings
            the result.
        needs_approval: A call runs only once a person has approved it, and the run is suspended
            meanwhile. It may be a function of the dict of arguments, which have been validated.
        approval_timeout: Seconds without a decision after which the call is refused.
    """

    needs_approval: NeedsApproval = False
    approval_timeout: float = WEEK

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        *,
        long_running: bool = False,
        needs_approval: NeedsApproval = False,
        approval_timeout: float | timedelta = WEEK,
    ) -> None:
        if not _is_portable_name(name):
            raise ValueError(
                f"{name!r} cannot name a tool: providers take up to 64 ASCII letters, digits, "
                "'_' and '-', starting with a letter or '_'"
            )
        if not (isinstance(needs_approval, bool) or callable(needs_approval)):
            raise TypeError(
                f"needs_approval is True, False or a function of the arguments: {needs_approval!r}"
            )
        self.name = name
        self.description = description
        self.parameters = parameters
        self.long_running = long_running
        self.needs_approval = needs_approval
        self.approval_timeout = checked_timeout(approval_timeout)

    @abstractmethod
    async def call(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """Check ``args``, act, and return a JSON object. Cancellation ends the call."""

    async def _effective_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """``args`` as the tool will understand them, or a ``ToolError`` if it would refuse them."""
        try:
            faults = await schema_faults(self.parameters, args)
        except Exception:  # the schema tells us nothing, so the person and the tool must judge
            logger.debug("the schema of tool %r cannot be used", self.name, exc_info=True)
            faults = ""
        if faults:
            raise ToolError(f"bad arguments: {faults}")
        return dict(args)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


Tools = Mapping[str, Tool]
OnCall = Callable[[ToolResult], Awaitable[None]]


def tool_for(call: FunctionCall, tools: Tools) -> Tool:
    if (tool := tools.get(call.name)) is None:
        raise ToolError(f"there is no tool {call.name!r}, only {list(tools)!r}")
    if UNPARSED in call.args:
        raise ToolError(NOT_AN_OBJECT)
    return tool


async def for_each_call(
    results: list[ToolResult], work: OnCall, on_early: OnCall | None = None
) -> None:
    """Do ``work`` for all the calls at once. It may run a user's code: its error ends that call.

    ``on_early`` hears of each call that ends while others still run. Cancellation cancels and
    awaits them all.
    """
    running = len(results)

    async def work_in(part: Part, result: ToolResult) -> None:
        part.move_to_this_task()
        await work(result)

    async def settle(part: Part, result: ToolResult) -> None:
        nonlocal running
        part.is_tool = True
        with part:
            try:
                await run_contained(trio.CancelScope(), work_in, part, result)
            except BaseException as error:
                # Any other kind is the tool's own: argparse raises SystemExit, for example.
                if any(isinstance(each, _PASSING) for each in leaves(error)):
                    raise
                part.note_origin(error)
                result.end_with(without_stand_in(error))
            running -= 1
            if running and on_early:
                await on_early(result)

    # Made here, so that a call counts as work before its task has begun.
    parts = [new_part(result.call_id) for result in results]
    async with open_plain_nursery() as nursery:
        for part, result in zip(parts, results, strict=True):
            nursery.start_soon(settle, part, result)


async def run_tool(ctx: Context, tools: Tools, result: ToolResult) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()
    tool = tool_for(result.call, tools)
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.agent.name": ctx.agent.name,
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.id": result.call_id,
    }
    tool_ctx = ToolContext(ctx._turn, ctx.agent, ctx.branch, ctx.path, ctx.input, result=result)
    args = result.call.args if result.args is None else result.args
    with span(f"execute_tool {tool.name}", attributes):
        result.response = await tool.call(args, tool_ctx)
    result.is_settled, result.pending = True, tool.long_running


def _lost_progress(call: FunctionCall, error: BaseException) -> FailRun | None:
    """Fails the run if a replay ended before it came to work that the call had finished.

    Told only of the error, the model would call the tool again, and that work would be repeated.
    """
    if (run := run_under_way()) is None or not run._attempt.run.has_entries:
        return None
    path = part.path if (part := current_part()) else ""
    prefix = f"{path.removesuffix(f'>{call.id}')}>{call.id}#"
    missed = (
        run._journal.entries.get(key, entry)
        for key, entry in run._journal.work_that_stands()
        if key.startswith(prefix) and key not in run._replay.reached
    )
    # An honest failure may cut short another task, or come before an earlier attempt's clean-up.
    if all(each.concurrent or (each.optional and not each.may_change) for each in missed):
        return None
    failure = FailRun(
        f"a replay of tool {call.name!r} failed before it came to a step that it had finished. "
        "If a deploy has changed the tool, roll that back. Then retry this run"
    )
    failure.__cause__ = error
    return failure


def _report(error: BaseException, call: FunctionCall) -> str:
    if isinstance(error, ToolError):
        return describe_error(error).partition(": ")[2]
    logger.warning("tool %r failed in call %r", call.name, call.id, exc_info=error)
    return describe_error(error)
