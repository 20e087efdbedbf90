"""Agents that run other agents: in order, at once, or round and round."""

from abc import abstractmethod
from collections.abc import Iterable
from itertools import chain, product, repeat

import trio

from ..._containment import run_contained
from ..._nursery import open_plain_nursery
from ...errors import Defer
from ...run.journal import final_error
from ...run.parts import Part, new_part, undo_search
from ...run.steering import steering_error
from ..agent import Agent, Context
from ..progress import StepProgress
from .steps import by_name, finish, path_of, run_step


class _Team(Agent):
    _starts_from_the_top = False

    def __init__(self, name: str, sub_agents: Iterable[Agent], *, description: str = "") -> None:
        super().__init__(name, description=description, sub_agents=sub_agents)
        if not by_name(self.sub_agents):
            raise ValueError(f"team {name!r} needs at least one sub-agent")

    async def run(self, ctx: Context) -> None:
        """Run the steps that are left, then emit the team's ``output``.

        Cancellation cancels the steps under way and waits for them. Finished steps stay finished.
        """
        if ctx.agent is not self:  # called from another agent's own code
            await run_step(ctx, self, ctx.input)
        elif (result := await self._run_steps(ctx)).finished:
            await finish(ctx, result.output, escalate=result.escalated)

    @abstractmethod
    async def _run_steps(self, ctx: Context) -> StepProgress: ...


class SequentialAgent(_Team):
    """Runs its sub-agents in order, and stops early if one escalates. Its output is the last.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        sub_agents: The steps. Each gets the output of the one before as ``ctx.input``.
        description: Tells a model when to transfer to this agent.
    """

    async def _run_steps(self, ctx: Context) -> StepProgress:
        return await _in_order(ctx, self.sub_agents)


class LoopAgent(_Team):
    """Repeats its sub-agents in order until one escalates, or for ``max_iterations`` rounds.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        sub_agents: The steps of one round.
        max_iterations: The most rounds that it runs.
        description: Tells a model when to transfer to this agent.
    """

    def __init__(
        self,
        name: str,
        sub_agents: Iterable[Agent],
        *,
        max_iterations: int = 10,
        description: str = "",
    ) -> None:
        super().__init__(name, sub_agents, description=description)
        if max_iterations < 1:
            raise ValueError(f"max_iterations must be at least 1, not {max_iterations!r}")
        self.max_iterations = max_iterations

    async def _run_steps(self, ctx: Context) -> StepProgress:
        rounds = repeat(self.sub_agents, self.max_iterations)
        result = await _in_order(ctx, chain.from_iterable(rounds))
        # An escalation ends only the nearest loop, not the teams around it.
        result.escalated = False
        return result


class ParallelAgent(_Team):
    """Runs its sub-agents at once, each on its own branch. Its output is theirs, by name.

    If one fails, the others are cancelled. If one defers or waits, they go on as far
    as they can.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        sub_agents: The branches. Their names cannot contain a dot.
        description: Tells a model when to transfer to this agent.
    """

    def __init__(self, name: str, sub_agents: Iterable[Agent], *, description: str = "") -> None:
        super().__init__(name, sub_agents, description=description)
        for agent in self.sub_agents:
            if "." in agent.name:
                raise ValueError(f"{agent.name!r} cannot name a branch: '.' separates branches")

    async def _run_steps(self, ctx: Context) -> StepProgress:
        fork = f"{ctx.branch}.{self.name}" if ctx.branch else self.name
        steps = {agent.name: StepProgress() for agent in self.sub_agents}
        pauses: list[BaseException] = []

        async def run_branch(agent: Agent, part: Part) -> None:
            try:
                with part:
                    steps[agent.name] = await run_step(
                        ctx, agent, ctx.input, f"{fork}.{agent.name}"
                    )
            except* Defer as pause:
                # Cancelling the others would interrupt their tools, and waste their requests.
                pauses.append(pause)

        # Made here, so that a branch counts as work before its task has begun.
        parts = [new_part() for _ in self.sub_agents]
        async with open_plain_nursery() as nursery:
            for agent, part in zip(self.sub_agents, parts, strict=True):
                nursery.start_soon(run_contained, trio.CancelScope(), run_branch, agent, part)
        if stop := steering_error(pauses):
            raise stop
        return StepProgress(
            output={name: step.output for name, step in steps.items()},
            escalated=any(step.escalated for step in steps.values()),
            finished=all(step.finished for step in steps.values()),
        )


async def _in_order(ctx: Context, agents: Iterable[Agent]) -> StepProgress:
    _check_same_order(ctx)
    output = None
    for agent in agents:
        step = await run_step(ctx, agent, ctx.input if output is None else output)
        if step.output is not None:
            output = step.output
        if step.escalated or not step.finished:
            return StepProgress(output, escalated=step.escalated, finished=step.finished)
    return StepProgress(output, finished=True)


def _check_same_order(ctx: Context) -> None:
    """A member that a deploy has put before a finished one would run after it."""
    steps, newcomer = ctx._turn.progress.steps(), None
    for its_round, agent in product((1, 2), ctx.agent.sub_agents):
        step = steps.get(f"{path_of(ctx)}/{agent.name}@{its_round}")
        if step is None or not step.last_at:
            newcomer = newcomer or agent
        elif newcomer and step.finished and undo_search() is None:
            raise final_error(
                "run.step_changed",
                f"{newcomer.name!r} comes before {agent.name!r}, which this run has finished: "
                "restore the team's members and retry this run",
            )
