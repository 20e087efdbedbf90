"""One model call: streamed, traced, and made fit to store."""

import attrs

from ...events import Content, Event, FinishReason, Part
from ...events.ids import random_uuid
from ..context import Context
from ..teams.progress import Progress
from ..tracing import Attributes, span
from .model import Model, ModelRequest


async def ask(model: Model, request: ModelRequest, ctx: Context) -> Event:
    """Emit the reply's pieces as partial events, and return the whole. Cancellation ends it."""

    async def emit_part(part: Part) -> None:
        await ctx.emit(Event(content=Content("model", (part,)), partial=True))

    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": ctx.agent.name,
        "gen_ai.request.model": model.name,
    }
    with span(f"chat {model.name}", attributes) as annotate:
        reply = _filled_in(await model.generate(request, emit_part), model, Progress.of(ctx))
        annotate(_measures(reply))
    return reply


def _filled_in(reply: Event, model: Model, progress: Progress) -> Event:
    parts = (
        [_with_unique_id(part, progress) for part in reply.content.parts] if reply.content else []
    )
    reason = reply.finish_reason or FinishReason.STOP
    # Having nothing to add is an answer. Being stopped before the first word is not.
    stopped_short = reason != FinishReason.STOP and all(part.thought for part in parts)
    return attrs.evolve(
        reply,
        content=Content("model", parts) if parts else None,
        finish_reason=reason,
        model_version=reply.model_version or model.name,
        error_code=reply.error_code or (str(reason) if stopped_short else None),
    )


def _with_unique_id(part: Part, progress: Progress) -> Part:
    """Some servers give calls no id, and some give every reply's first call the same one."""
    if (call := part.function_call) is None:
        return part
    if not call.id or call.id in progress.call_ids:
        call = attrs.evolve(call, id=f"adk-{random_uuid()}")
    progress.call_ids.add(call.id)
    return attrs.evolve(part, function_call=call)


def _measures(reply: Event) -> Attributes:
    usage = reply.usage_metadata
    measures = {
        "gen_ai.response.model": reply.model_version,
        "trio_ambient.finish_reason": str(reply.finish_reason),
        "gen_ai.usage.input_tokens": usage.prompt_token_count if usage else None,
        "gen_ai.usage.output_tokens": usage.candidates_token_count if usage else None,
    }
    return {name: value for name, value in measures.items() if value is not None}
