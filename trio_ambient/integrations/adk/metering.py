"""Puts a google-adk agent's model requests on the run's meter."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial

import attrs
from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin

from ...agents.metering import Charge, Meter
from ...events import Event, wire

TrioCall = Callable[[], Awaitable[object]]


@attrs.define
class MeteredTurn:
    """``in_trio`` awaits a job in the run's Trio task. An error there cancels the ADK turn."""

    meter: Meter
    in_trio: Callable[[TrioCall], Awaitable[object]]
    can_resume: bool
    has_asked: bool = False
    models: dict[tuple[str | None, str], str] = attrs.field(factory=dict)  # by branch and agent
    # The invocation, and how many of its session's events have been searched for summaries.
    invocation: InvocationContext | None = None
    searched: int = 0

    async def charge_compactions(self) -> None:
        """No plugin hears of the requests for ADK's summaries, but their events have the usage."""
        if self.invocation is None:
            return
        events = self.invocation.session.events
        new, self.searched = events[self.searched :], len(events)
        for event in new:
            if event.actions.compaction and event.usage_metadata:
                charge = Charge(self.meter, _summarizing_model(self.invocation))
                await self.in_trio(partial(charge.settle, _as_event(event)))

    async def before_request(self, model: str) -> None:
        await Charge(self.meter, model).prepare()
        # A turn that cannot resume may be stopped only before its first request. Midway, it would
        # start over each time and might never reach its end.
        await self.meter.check(can_resume=self.can_resume or not self.has_asked)
        self.has_asked = True


metered_turn: ContextVar[MeteredTurn | None] = ContextVar("metered_turn", default=None)


class MeterPlugin(BasePlugin):
    """It runs under asyncio, and does nothing in a turn that no run of ours started."""

    def __init__(self) -> None:
        super().__init__("trio_ambient_meter")

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        # An agent that is used as a tool has a runner of its own, which shares this plugin.
        if (turn := metered_turn.get()) and turn.invocation is None:
            turn.invocation = invocation_context
            turn.searched = len(invocation_context.session.events)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if turn := metered_turn.get():
            await turn.charge_compactions()
            model = turn.models[_asker(callback_context)] = llm_request.model or ""
            await turn.in_trio(partial(turn.before_request, model))

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        if (turn := metered_turn.get()) and not llm_response.partial:
            charge = Charge(turn.meter, turn.models.get(_asker(callback_context), ""))
            await turn.in_trio(partial(charge.settle, _as_event(llm_response)))


def _asker(context: CallbackContext) -> tuple[str | None, str]:
    return context.branch, context.agent_name


def _summarizing_model(invocation: InvocationContext) -> str:
    summarizer = getattr(invocation.events_compaction_config, "summarizer", None)
    # ADK has no public way to ask. A summarizer of the user's own is priced as the agent's model.
    llm = getattr(summarizer, "_llm", None) or getattr(invocation.agent, "canonical_model", None)
    return getattr(llm, "model", "")


def _as_event(response: LlmResponse) -> Event:
    priced = {"usage_metadata", "grounding_metadata", "model_version", "cache_creation_token_count"}
    text = response.model_dump_json(include=priced, by_alias=True, exclude_none=True)
    return wire.loads(text, "adk-python")
