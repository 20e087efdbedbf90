"""One request to a model: built from the session, metered, streamed and traced."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import attrs

from ...events import Content, Event, FinishReason, Part
from ...events.ids import random_uuid
from ..agent import Context
from ..metering import Charge, Tokens, current_meter
from ..progress import Progress
from ..tracing import Attributes, span
from .history import CONTENT_REFUSED, history
from .model import ContentRefused, Model, ModelRequest, ReplyEnding, ending_of
from .tools import Tools

if TYPE_CHECKING:
    from .schemas import OutputType

_CONVENTIONAL_REASONS = {
    ReplyEnding.CUT_OFF: "length",
    ReplyEnding.REFUSED: "content_filter",
    ReplyEnding.BROKEN: "error",
}


class RequestSettings(Protocol):
    """What a request reads of its ``LlmAgent``."""

    model: Model
    instruction: str | Callable[[Context], str]
    max_history: int


async def ask_model(
    agent: RequestSettings, ctx: Context, tools: Tools, output_type: "OutputType | None"
) -> Event:
    """Ask the agent's model for its next reply, which the caller stores. Cancellation ends it.

    Raises ``Defer``, before any request, if a budget is spent.
    """
    instruction = agent.instruction(ctx) if callable(agent.instruction) else agent.instruction
    if output_type:
        instruction = "\n\n".join(filter(None, [instruction, output_type.instruction]))
    shown = history(ctx, agent.max_history, getattr(agent.model, "accepts", None))
    request = ModelRequest(
        instruction,
        shown.contents,
        (*tools.values(),),
        output_schema=output_type.schema if output_type else None,
        is_correction=shown.ends_with_correction,
    )
    try:
        return await _send(agent.model, request, ctx)
    except ContentRefused as error:
        await ctx.emit(Event(error_code=CONTENT_REFUSED, error_message=error.message))
        raise


async def _send(model: Model, request: ModelRequest, ctx: Context) -> Event:
    """Emit the reply's pieces as partial events, and return the whole. Cancellation ends it.

    Raises ``Defer``, before any request, if a budget is spent.
    """

    async def emit_part(part: Part) -> None:
        await ctx.emit(Event(content=Content("model", (part,)), partial=True))

    charge = None
    if (meter := current_meter.get()) is not None:
        charge = Charge(meter, model.name, getattr(model, "_api_url", None))
        request = attrs.evolve(request, report=charge.record)
        await charge.prepare()
        await meter.check()
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": ctx.agent.name,
        "gen_ai.request.model": model.name,
    }
    if provider := getattr(model, "provider_name", None):
        attributes["gen_ai.provider.name"] = provider
    with span(f"chat {model.name}", attributes) as annotate:
        reply = _filled_in(await model.generate(request, emit_part), model, ctx._turn.progress)
        annotate(_measures(reply))
    if charge is not None:
        await charge.settle(reply.usage_metadata)
    return reply


def _filled_in(reply: Event, model: Model, progress: Progress) -> Event:
    parts = (
        [_with_unique_id(part, progress) for part in reply.content.parts] if reply.content else []
    )
    return attrs.evolve(
        reply,
        content=Content("model", parts) if parts else None,
        finish_reason=reply.finish_reason or FinishReason.STOP,
        model_version=reply.model_version or model.name,
    )


def _with_unique_id(part: Part, progress: Progress) -> Part:
    """Some servers give calls no id, and some give every reply's first call the same one."""
    if (call := part.function_call) is None or (call.id and progress.take_call_id(call.id)):
        return part
    return attrs.evolve(part, function_call=attrs.evolve(call, id=f"adk-{random_uuid()}"))


def _measures(reply: Event) -> Attributes:
    tokens = Tokens.of(reply.usage_metadata) if reply.usage_metadata else None
    measures = {
        "gen_ai.response.model": reply.model_version,
        "gen_ai.response.finish_reasons": (_conventional_reason(reply),),
        "trio_ambient.finish_reason": str(reply.finish_reason),
        "gen_ai.usage.input_tokens": tokens.input_tokens if tokens else None,
        "gen_ai.usage.output_tokens": tokens.output_tokens if tokens else None,
    }
    return {name: value for name, value in measures.items() if value is not None}


def _conventional_reason(reply: Event) -> str:
    """The finish reason as OpenTelemetry's GenAI conventions spell it, where they have it."""
    reason = str(reply.finish_reason)
    if (ending := ending_of(reason)) is ReplyEnding.WHOLE:
        parts = reply.content.parts if reply.content else ()
        return "tool_call" if any(part.function_call for part in parts) else "stop"
    return _CONVENTIONAL_REASONS.get(ending) or reason.lower()
