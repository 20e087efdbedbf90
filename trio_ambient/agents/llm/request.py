"""Gets a model's next reply: the request is built to fit, then metered, streamed and traced."""

import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

import attrs
import trio

from ...errors import AmbientError, advise_retry
from ...events import Content, Event, FinishReason, Part
from ...events.ids import random_uuid
from ..agent import Context
from ..metering import Charge, Tokens, current_meter
from ..progress import Progress
from ..tracing import Attributes, span
from . import window
from .fallback import Fallback
from .history import CONTENT_REFUSED, UNEXPLAINED_REFUSAL, Entry, History, as_messages
from .model import (
    CONTEXT_OVERFLOW,
    WINDOW_FULL,
    ContentRefused,
    Model,
    ModelRequest,
    ReplyEnding,
    UnexplainedRefusal,
    ending_of,
)
from .summary import Build, Summary, extend_summary, latest_summary
from .tools import Tools

if TYPE_CHECKING:
    from .schemas import OutputType

Instruction = str | Callable[[Context], str | Awaitable[str]]

_MAX_FULL_WINDOWS = 2  # replies that ran out of room. Unlike refusals, they are paid for.
_CONVENTIONAL_REASONS = {
    ReplyEnding.CUT_OFF: "length",
    ReplyEnding.REFUSED: "content_filter",
    ReplyEnding.BROKEN: "error",
}


@attrs.frozen
class Lessons:
    """What an agent keeps between its requests. Losing it costs only a request or two."""

    limits: window.LearnedLimits = attrs.field(factory=window.LearnedLimits)
    # The turns that have tried to extend their summary and not finished. The next turn tries again.
    turns_behind: deque[str] = attrs.field(factory=partial(deque, maxlen=256))


class RequestSettings(Protocol):
    """What a request reads of its ``LlmAgent``."""

    model: Model
    instruction: Instruction
    max_history: int
    max_context_tokens: int | None
    summarize: Model | None
    _lessons: Lessons


async def ask_model(
    agent: RequestSettings, ctx: Context, tools: Tools, output_type: "OutputType | None"
) -> Event:
    """Ask the agent's model for its next reply, which the caller stores. Cancellation ends it.

    Before each request, it waits while a budget is spent.
    """
    instruction = await _instruction(agent.instruction, ctx)
    if output_type:
        instruction = "\n\n".join(filter(None, [instruction, output_type.instruction]))
    schema = output_type.schema if output_type else None
    blank = ModelRequest(instruction, (), (*tools.values(),), output_schema=schema)
    builder = _RequestBuilder(agent, ctx, blank)
    sender = _Sender(ctx, agent._lessons.limits, streams=True)
    try:
        try:
            return await sender.ask(agent.model, builder.build)
        except (ContentRefused, UnexplainedRefusal):
            if not (suspects := builder.suspects):
                raise
        # Earlier turns were refused too. If the request is taken without them, they were the cause.
        builder.hide_suspects = True
        reply = await sender.ask(agent.model, builder.build)
    except (ContentRefused, UnexplainedRefusal) as error:
        code = CONTENT_REFUSED if isinstance(error, ContentRefused) else UNEXPLAINED_REFUSAL
        await ctx.emit(Event(error_code=code, error_message=error.message))
        raise
    for refusal in suspects:
        confirmed = Event(
            author=refusal.author,
            invocation_id=refusal.invocation_id,
            branch=refusal.branch,
            error_code=CONTENT_REFUSED,
        )
        await ctx._turn.store(confirmed)
    return reply


async def _instruction(given: Instruction, ctx: Context) -> str:
    text = given(ctx) if callable(given) else given
    return await text if inspect.isawaitable(text) else text


@attrs.define
class _RequestBuilder:
    """Adds to ``blank`` as much of the session as fits."""

    _agent: RequestSettings
    _ctx: Context
    _blank: ModelRequest
    hide_suspects: bool = False
    suspects: list[Event] = attrs.field(factory=list)  # of the last request built

    async def build(self, model: Model, learned: int | None) -> ModelRequest:
        agent, ctx = self._agent, self._ctx
        limit = min(filter(None, [learned, agent.max_context_tokens]), default=None)
        room = None if limit is None else limit - window.fixed_tokens(self._blank)
        notes, current, earlier, spare = self._read(model, room)
        if await self._summarize(earlier, spare, room):
            notes, current, earlier, spare = self._read(model, room)
        kept = window.newest_that_fit(earlier, agent.max_history, spare)
        if spare is not None and spare < 0:
            notes = []
        elif (
            len(kept) < len(earlier)
            and window.last_beyond(earlier, len(earlier), spare) is not None
        ):
            notes.append(window.LEFT_OUT)
        entries = sorted(
            [*kept, *current],
            key=lambda each: (each.event.invocation_id == ctx.invocation_id, each.position),
        )
        contents, is_correction = as_messages(entries, notes, ctx.invocation_id)
        request = attrs.evolve(self._blank, contents=contents, is_correction=is_correction)
        if (most := agent.max_context_tokens) and (size := window.request_tokens(request)) > most:
            message = f"this turn alone takes about {size} tokens, and max_context_tokens={most}"
            raise advise_retry(AmbientError(CONTEXT_OVERFLOW, message), permanent=True)
        return request

    def _read(
        self, model: Model, room: int | None
    ) -> tuple[list[str], list[Entry], list[Entry], int | None]:
        """The summary, the work in hand, the earlier entries, and the tokens left for those."""
        agent, ctx = self._agent, self._ctx
        summary = latest_summary(ctx) if agent.summarize else Summary()
        notes = [summary.as_note(room)] if summary.text else []
        history = History(ctx, getattr(model, "accepts", None), hide_suspects=self.hide_suspects)
        # One message more than may be shown tells whether any must be left out.
        one_more = bool(agent.summarize) or agent.max_history > window.FEW_MESSAGES
        entries = history.recent(agent.max_history + one_more, summary.covers)
        self.suspects = history.suspects
        current = [each for each in entries if history.is_current(each.event)]
        earlier = [each for each in entries if not history.is_current(each.event)]
        if room is None:
            return notes, current, earlier, None
        room -= window.content_tokens(map(Content.from_text, [*notes, window.LEFT_OUT]))
        current, earlier = window.cut_results(current, earlier, room, ctx.agent.name)
        return notes, current, earlier, room - window.entry_tokens(current)

    async def _summarize(self, earlier: list[Entry], spare: int | None, room: int | None) -> bool:
        """If not all fit, summarize until half the room is free, which lasts for many turns."""
        agent, ctx = self._agent, self._ctx
        if (
            agent.summarize is None
            or ctx.invocation_id in agent._lessons.turns_behind
            or (spare is not None and spare < 0)  # a summary could not be shown either
            or window.last_beyond(earlier, agent.max_history, spare) is None
        ):
            return False
        half = None if spare is None else spare // 2
        through = window.last_beyond(earlier, agent.max_history // 2, half)
        assert through is not None
        sender = _Sender(ctx, agent._lessons.limits, streams=False)
        if not await extend_summary(ctx, through, room, partial(sender.ask, agent.summarize)):
            agent._lessons.turns_behind.append(ctx.invocation_id)
        return True


@attrs.define
class _Sender:
    """Sends requests until one is answered. If it ``streams``, it emits partial events."""

    _ctx: Context
    _limits: window.LearnedLimits
    _streams: bool
    _streamed: list[str] = attrs.field(factory=list, init=False)  # of the latest reply

    async def ask(self, model: Model, build: Build) -> Event:
        if isinstance(model, Fallback):
            return await model._first_reply(lambda each: self.ask(each, build))
        session = (self._ctx.session.user_id, self._ctx.session.id)
        limit, has_media, full_windows = self._limits.get(model.name, session), False, 0
        request = await build(model, limit)
        for overflows in itertools.count(1):
            refusal = None
            try:
                reply = await self._send(model, request)
            except AmbientError as error:
                if error.code != CONTEXT_OVERFLOW:
                    raise
                refusal = advise_retry(error, permanent=True)
            else:
                if reply.error_message != WINDOW_FULL or full_windows == _MAX_FULL_WINDOWS:
                    break
                full_windows += 1
            has_media |= any(
                p.inline_data or p.file_data for c in request.contents for p in c.parts
            )
            limit = self._limits.after_refusal(model.name, request, refusal, overflows)
            too_long, request = request, await build(model, limit)
            if window.request_tokens(request) >= window.request_tokens(too_long):
                if refusal:
                    raise refusal
                return reply
        # The size of an attachment is a wild guess, so a limit found with one says little.
        if limit and overflows > 1 and not has_media:
            self._limits.remember(model.name, session, limit)
        return reply

    async def _send(self, model: Model, request: ModelRequest) -> Event:
        await self._start_over()
        api_url = getattr(model, "_api_url", None)
        charge = Charge(current_meter.get(), model.name, api_url)
        await charge.prepare()
        await charge.check_budgets()
        await trio.lowlevel.checkpoint_if_cancelled()
        request = attrs.evolve(request, charge=charge, start_over=self._start_over)
        with span(f"chat {model.name}", _span_attributes(model, self._ctx)) as annotate:
            try:
                reply = await model.generate(request, self._emit)
            except BaseException as error:
                # Our own models know best what was billed. For any other, this estimates it.
                gave_up = isinstance(error, trio.Cancelled | TimeoutError)
                if not api_url and charge.tokens is None and (gave_up or self._streamed):
                    written = window.text_tokens("".join(self._streamed))
                    charge.record(Tokens(window.request_tokens(request), written))
                raise
            reply = _filled_in(reply, model, self._ctx._turn.progress)
            annotate(_measures(reply, charge.tokens or Tokens.of(reply)))
        await charge.settle(reply)
        return reply

    async def _emit(self, part: Part) -> None:
        self._streamed.append(part.text or "")
        if self._streams:
            await self._ctx.emit(Event(content=Content("model", (part,)), partial=True))

    async def _start_over(self) -> None:
        if self._streamed and self._streams:
            await self._ctx.emit(Event(partial=True, interrupted=True))
        self._streamed.clear()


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


def _span_attributes(model: Model, ctx: Context) -> Attributes:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": ctx.agent.name,
        "gen_ai.request.model": model.name,
    }
    if provider := getattr(model, "provider_name", None):
        attributes["gen_ai.provider.name"] = provider
    return attributes


def _measures(reply: Event, tokens: Tokens | None) -> Attributes:
    usage = reply.usage_metadata
    measures = {
        "gen_ai.response.model": reply.model_version,
        "gen_ai.response.finish_reasons": (_conventional_reason(reply),),
        "trio_ambient.finish_reason": str(reply.finish_reason),
        "gen_ai.usage.input_tokens": tokens.input_tokens if tokens else None,
        "gen_ai.usage.output_tokens": tokens.output_tokens if tokens else None,
        "gen_ai.usage.cache_read.input_tokens": (tokens and tokens.cache_read_tokens) or None,
        "gen_ai.usage.cache_creation.input_tokens": (tokens and tokens.cache_write_tokens) or None,
        "gen_ai.usage.reasoning.output_tokens": usage.thoughts_token_count if usage else None,
    }
    return {name: value for name, value in measures.items() if value is not None}


def _conventional_reason(reply: Event) -> str:
    """The finish reason as OpenTelemetry's GenAI conventions spell it, where they have it."""
    reason = str(reply.finish_reason)
    if (ending := ending_of(reason)) is ReplyEnding.WHOLE:
        parts = reply.content.parts if reply.content else ()
        return "tool_call" if any(part.function_call for part in parts) else "stop"
    return _CONVENTIONAL_REASONS.get(ending) or reason.lower()
