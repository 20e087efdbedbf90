"""``LlmAgent``: an agent that asks a model."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import attrs

from ...errors import AmbientError, missing_extra
from ...events.ids import random_uuid
from ...run.parts import undo_search
from ..agent import Agent, Context
from ..teams.steps import by_name, finish, path_of, run_step
from .function_tool import FunctionTool
from .loop import ModelLoop
from .model import Model, check_model
from .request import Instruction, Lessons
from .tools import Tool
from .transfer import TransferTool

if TYPE_CHECKING:
    from .schemas import OutputType


class LlmAgent(Agent):
    """Asks a model, runs the tools that it calls, and asks again, until a final response.

    A call whose id is missing, or already used in the session, gets a new one. The results of one
    reply's calls are one event, and the event that completes the turn has ``turn_complete``. A
    reply that is cut off in its calls is asked for again. Any other that is not whole fails the
    attempt: it is stored with an ``error_code``, and no model is shown it.

    The model is shown other agents' messages as the user's text, such as ``[critic] said: ...``. It
    is told that a call which a crash left open may or may not have taken effect.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        model: Such as ``OpenAIModel``, or ``ScriptedModel`` in tests.
        instruction: The system prompt, or a function of the context that gives it, sync or async. A
            function is called before each request.
        tools: What the model may call. A plain function becomes a ``FunctionTool``.
        sub_agents: The agents to which the model may transfer the rest of a turn.
        output_type: The dataclass, attrs class, pydantic model or TypedDict that the answer must
            fit. The output is then its value as JSON. After a transfer or
            ``skip_summarization``, it is the sub-agent's or the tool's, as it is.
        output_key: The state key that gets the output.
        max_model_calls: The most requests that one attempt may make. A deferral or a wait for
            approval does not start the count again.
        max_history: The most messages from other turns that the model is shown. A call and its
            result count as one. Above 16, the oldest are left out many at a time, down to half,
            so that the provider's prompt cache keeps working.
        max_context_tokens: The most tokens in a request, by an estimate of three bytes to a token.
            Without it, the limit is learned when the provider refuses a request as too long.
        summarize: The model that folds whatever would be left out into a running summary.
        description: Tells a model when to transfer to this agent.
    """

    _starts_from_the_top = False

    def __init__(
        self,
        name: str,
        model: Model,
        *,
        instruction: Instruction = "",
        tools: Iterable[Tool | Callable[..., Any]] = (),
        sub_agents: Iterable[Agent] = (),
        output_type: type | None = None,
        output_key: str | None = None,
        max_model_calls: int = 25,
        max_history: int = 100,
        max_context_tokens: int | None = None,
        summarize: Model | None = None,
        description: str = "",
    ) -> None:
        super().__init__(name, description=description, sub_agents=sub_agents)
        check_model(model, "model")
        if summarize is not None:
            check_model(summarize, "summarize")
        if max_context_tokens is not None and max_context_tokens < 1:
            raise ValueError(f"max_context_tokens must be at least 1, not {max_context_tokens!r}")
        if max_model_calls < 1 or max_history < 0:
            raise ValueError("max_model_calls must be at least 1, and max_history at least 0")
        self.model = model
        self.instruction = instruction
        self.output_type = output_type
        self._output = None if output_type is None else _output_type(output_type)
        self.output_key = output_key
        self.max_model_calls = max_model_calls
        self.max_history = max_history
        self.max_context_tokens = max_context_tokens
        self.summarize = summarize
        self._lessons = Lessons()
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
        progress, path = ctx._turn.progress, path_of(ctx)
        if (search := undo_search()) is not None:
            await ModelLoop(self, ctx, self._tools, self._output).find_undos(search)
        if answer := progress.step(path).answer:
            # An earlier attempt stored its answer, which may never have been passed on.
            await ctx.emit(attrs.evolve(answer, id=random_uuid(), usage_metadata=None))
            return
        if search is None:
            await ModelLoop(self, ctx, self._tools, self._output).run()
        if (target := progress.step(path).transfer_to) and not progress.is_waiting(path):
            await self._transfer(ctx, target)

    async def _transfer(self, ctx: Context, name: str) -> None:
        if name not in self._targets:
            raise AmbientError("agent.not_found", f"{self.name!r} has no sub-agent {name!r}")
        stored = len(ctx.session.events)
        step = await run_step(ctx, self._targets[name], ctx.input)
        if step.finished and self.output_key and step.output is not None:
            ctx.state[self.output_key] = step.output
        # If an earlier attempt finished the step, this one has yet to pass on any output.
        if step.finished and (ctx.path or len(ctx.session.events) == stored):
            await finish(ctx, step.output, escalate=step.escalated)


def _output_type(cls: type) -> "OutputType":
    try:
        from .schemas import OutputType
    except ModuleNotFoundError as error:
        raise missing_extra("tools", "output_type") from error
    return OutputType(cls)
