"""``LlmAgent``: the model loop."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ...errors import AmbientError
from ...events import Content, Event, EventActions, FunctionResponse, Part
from ...events.ids import random_uuid
from ..agent import Agent
from ..context import Context
from ..teams.progress import Progress
from ..teams.steps import as_output, by_name, finish, path_of, run_step
from .function_tool import FunctionTool
from .history import history
from .model import Model, ModelRequest
from .reply import ask
from .tools import Outcome, Tool, run_calls
from .transfer import TransferTool


class LlmAgent(Agent):
    """Asks a model, runs the tools that it calls, and asks again, until a final response.

    ``instruction`` is text, or a function of the context that gives it. ``output_key`` is the state
    key that gets the answer. ``max_history`` bounds the messages shown from other turns.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        *,
        instruction: str | Callable[[Context], str] = "",
        tools: Iterable[Tool | Callable[..., Any]] = (),
        sub_agents: Iterable[Agent] = (),
        output_key: str | None = None,
        max_model_calls: int = 25,
        max_history: int = 100,
        description: str = "",
    ) -> None:
        super().__init__(name, description=description, sub_agents=sub_agents)
        if not (hasattr(model, "generate") and hasattr(model, "name")):
            raise TypeError(f"model needs `name` and `generate`, as OpenAIModel has: got {model!r}")
        if max_model_calls < 1 or max_history < 0:
            raise ValueError("max_model_calls must be at least 1, and max_history at least 0")
        self.model = model
        self.instruction = instruction
        self.output_key = output_key
        self.max_model_calls = max_model_calls
        self.max_history = max_history
        self._targets = by_name(self.sub_agents)
        self._tools: dict[str, Tool] = {}
        for given in (*tools, *([TransferTool(self.sub_agents)] if self.sub_agents else [])):
            tool = given if isinstance(given, Tool) else FunctionTool(given)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"agent {name!r} has two tools named {tool.name!r}")

    async def run(self, ctx: Context) -> None:
        """Take a turn, or carry on from where the session shows that it stood.

        Cancellation ends the model's request or the tools under way. A half-streamed reply is not
        stored, and the model is later told that a call left open was interrupted.
        """
        if ctx.agent is not self:  # called from another agent's own code
            await run_step(ctx, self, ctx.input)
            return
        progress, path = Progress.of(ctx), path_of(ctx)
        if answer := progress.step(path).answer:
            # An earlier attempt stored its answer, which may never have been passed on.
            await ctx.emit(attrs.evolve(answer, id=random_uuid(), usage_metadata=None))
            return
        if not (progress.is_waiting(path) or progress.step(path).transfer_to):
            await self._converse(ctx)
        if (target := progress.step(path).transfer_to) and not progress.is_waiting(path):
            await self._transfer(ctx, target)

    async def _converse(self, ctx: Context) -> None:
        for _ in range(self.max_model_calls):
            event = await ask(self.model, self._request(ctx), ctx)
            if calls := event.function_calls():
                await ctx.emit(self._announcing_long_runs(event))
                event = self._responding(ctx, await run_calls(ctx, self._tools, calls))
            elif event.error_code:
                await ctx.emit(event)
                reason = event.error_message or event.error_code
                raise AmbientError("model.no_reply", f"{self.model.name!r} gave no reply: {reason}")
            elif event.is_final_response and not event.actions.transfer_to_agent:
                event = self._completing(ctx, event, event.content_text())
            await ctx.emit(event)
            if event.is_final_response or event.actions.transfer_to_agent:
                return
        raise AmbientError(
            "agent.too_many_model_calls",
            f"agent {self.name!r} had no answer after max_model_calls={self.max_model_calls}",
        )

    def _request(self, ctx: Context) -> ModelRequest:
        instruction = self.instruction(ctx) if callable(self.instruction) else self.instruction
        return ModelRequest(instruction, history(ctx, self.max_history), (*self._tools.values(),))

    def _announcing_long_runs(self, reply: Event) -> Event:
        names = {name for name, tool in self._tools.items() if tool.long_running}
        ids = {call.id for call in reply.function_calls() if call.id and call.name in names}
        return attrs.evolve(reply, long_running_tool_ids=ids)

    def _responding(self, ctx: Context, outcomes: list[Outcome]) -> Event:
        responses = (FunctionResponse(o.call.name, o.response, o.call.id) for o in outcomes)
        event = Event(
            content=Content("user", [Part(function_response=each) for each in responses]),
            long_running_tool_ids={o.call.id for o in outcomes if o.pending and o.call.id},
            actions=EventActions(
                escalate=any(o.escalate for o in outcomes),
                skip_summarization=any(o.escalate or o.skip_summarization for o in outcomes),
                transfer_to_agent=next((o.transfer_to for o in outcomes if o.transfer_to), None),
            ),
        )
        goes_on = event.long_running_tool_ids or event.actions.transfer_to_agent
        if goes_on or not event.is_final_response:
            return event
        output = next((o.response for o in outcomes if o.skip_summarization), None)
        return self._completing(ctx, event, output)

    def _completing(self, ctx: Context, event: Event, output: Any) -> Event:
        actions = event.actions
        if self.output_key and output is not None:
            delta = {**actions.state_delta, self.output_key: output}
            actions = attrs.evolve(actions, state_delta=delta)
        event = attrs.evolve(event, actions=actions, turn_complete=True)
        return as_output(event, ctx.path, output) if ctx.path else event

    async def _transfer(self, ctx: Context, name: str) -> None:
        if name not in self._targets:
            raise AmbientError("agent.not_found", f"{self.name!r} has no sub-agent {name!r}")
        step = await run_step(ctx, self._targets[name], ctx.input)
        if step.finished and self.output_key and step.output is not None:
            ctx.state[self.output_key] = step.output
        if step.finished and ctx.path:
            await finish(ctx, step.output, escalate=step.escalated)
