"""Puts a google-adk agent's model requests on the run's meter."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial

import attrs
from google.adk.agents.callback_context import CallbackContext
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin

from ...agents.metering import Charge, Meter
from ...events import UsageMetadata

TrioCall = Callable[[], Awaitable[object]]


@attrs.define
class MeteredTurn:
    """``in_trio`` awaits a job in the run's Trio task. An error there cancels the ADK turn."""

    meter: Meter
    in_trio: Callable[[TrioCall], Awaitable[object]]
    can_resume: bool
    has_asked: bool = False
    models: dict[tuple[str | None, str], str] = attrs.field(factory=dict)  # by branch and agent

    async def before_request(self, model: str) -> None:
        await Charge(self.meter, model).prepare()
        # A turn that cannot resume is checked only before its first request. If it were deferred
        # midway, it would start over each time and might never reach its end.
        if self.can_resume or not self.has_asked:
            await self.meter.check()
        self.has_asked = True


metered_turn: ContextVar[MeteredTurn | None] = ContextVar("metered_turn", default=None)


class MeterPlugin(BasePlugin):
    """It runs under asyncio, and does nothing in a turn that no run of ours started."""

    def __init__(self) -> None:
        super().__init__("trio_ambient_meter")

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if turn := metered_turn.get():
            model = turn.models[_asker(callback_context)] = llm_request.model or ""
            await turn.in_trio(partial(turn.before_request, model))

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        if (turn := metered_turn.get()) and not llm_response.partial:
            charge = Charge(turn.meter, turn.models.get(_asker(callback_context), ""))
            await turn.in_trio(partial(charge.settle, _usage_of(llm_response)))


def _asker(context: CallbackContext) -> tuple[str | None, str]:
    return context.branch, context.agent_name


def _usage_of(response: LlmResponse) -> UsageMetadata | None:
    if (usage := response.usage_metadata) is None:
        return None
    return UsageMetadata(**usage.model_dump(include=set(attrs.fields_dict(UsageMetadata))))
