"""Runs one agent as a step of another."""

from functools import partial
from typing import Any

import attrs
import trio

from ...events import Event, EventActions, NodeInfo
from ...run.parts import new_part, undo_search
from ..agent import Agent, Context, inside_agent, run_agent
from ..progress import StepProgress


def path_of(ctx: Context) -> str:
    return ctx.path or f"{ctx.agent.name}@1"


async def run_step(
    ctx: Context, agent: Agent, input: Any, branch: str | None = None
) -> StepProgress:
    """Run ``agent`` below ``ctx.agent``, unless the session shows it finished or still waiting.

    The step that is returned is unfinished if it waits for a later turn. If cancelled, it is
    unfinished too, and a retry runs it again.
    """
    # A step's progress is read back from stored events, and a tool's context stores none.
    if type(ctx) is not Context:
        raise TypeError(f"a tool cannot run {agent!r} on its context: transfer, or use a Runner")
    await trio.lowlevel.checkpoint()
    progress = ctx._turn.progress
    path = progress.next_path(path_of(ctx), agent.name)
    step = progress.step(path)
    step_ctx = attrs.evolve(ctx, agent=agent, branch=branch or ctx.branch, path=path, input=input)
    if (search := undo_search()) is not None:
        if search.wants_any_in(path):
            await search.replay_parts({path: partial(_replay, step_ctx)})
        return step
    if step.finished or (progress.is_waiting(path) and not step.open_calls):
        return step
    # Long-running calls that an interrupted attempt announced never began to wait.
    step.announced.clear()
    with new_part(path), inside_agent(step_ctx):
        await run_agent(step_ctx)
        return await _close(step_ctx, path)


async def _replay(step_ctx: Context) -> None:
    with inside_agent(step_ctx):
        await step_ctx.agent.run(step_ctx)


async def _close(step_ctx: Context, path: str) -> StepProgress:
    progress = step_ctx._turn.progress
    step = progress.step(path)
    if step.announced:
        await step_ctx.emit(Event(long_running_tool_ids=step.announced))
    if not (step.finished or progress.is_waiting(path) or progress.is_waiting_below(path)):
        await finish(step_ctx, step.output)
    return progress.step(path)


def as_output(event: Event, path: str, output: Any) -> Event:
    """``event``, marked as the one that finishes the step at ``path``."""
    node_info = NodeInfo(path, output_for=(path,), message_as_output=bool(event.content_text()))
    return attrs.evolve(event, output=output, node_info=node_info)


async def finish(ctx: Context, output: Any, *, escalate: bool = False) -> None:
    closing = Event(actions=EventActions(escalate=escalate))
    await ctx.emit(as_output(closing, path_of(ctx), output))


def by_name(agents: tuple[Agent, ...]) -> dict[str, Agent]:
    """Sub-agents are told apart by name, in paths, in branches and by models."""
    named: dict[str, Agent] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise TypeError(f"a sub-agent is an Agent, not {agent!r}: FunctionAgent wraps one")
        if agent.name in named:
            raise ValueError(f"two sub-agents are named {agent.name!r}")
        named[agent.name] = agent
    return named
