"""Runs an unchanged google-adk agent under our triggers."""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial
from typing import Any

from ...agents.locks import SessionTurn
from ...agents.metering import Meter, current_meter
from ...agents.turn import Emit
from ...errors import missing_extra
from ...events import Content, Event, TriggerEvent, wire
from ..asyncio_bridge import AsyncioBridge

try:
    from google.adk.agents import LlmAgent
    from google.adk.agents.run_config import RunConfig
    from google.adk.runners import Runner as AdkRunner
    from google.genai import types

    from .metering import MeteredTurn, MeterPlugin, TrioCall, metered_turn
except ImportError as error:  # not ModuleNotFoundError: other packages share `google`
    raise missing_extra("adk", "AdkInvoker") from error

__all__ = ["AdkInvoker"]

logger = logging.getLogger("trio_ambient.adk")

_TAG = "trio_ambient_invocation_id"


class AdkInvoker:
    """An ``AgentInvoker`` on a google-adk ``Runner``, whose own service keeps the sessions.

    A retry carries on where it was only if the root is an ``LlmAgent`` or the ADK app is
    resumable. Otherwise ADK runs the finished steps again. The runner gains a plugin, which
    charges its model requests to the run's usage and budgets. An agent that cannot resume is
    held to ``tokens`` and ``usd`` only at its first request, so it can overshoot by one turn.

    ADK picks its own invocation ids. Ours is in each event's ``custom_metadata``, under
    ``trio_ambient_invocation_id``. An event with an ``error_code`` does not fail the run.

    Args:
        adk_runner: The ``google.adk`` runner.
        run_config: Passed to it with each turn.
    """

    def __init__(self, adk_runner: AdkRunner, *, run_config: RunConfig | None = None) -> None:
        if not isinstance(adk_runner, AdkRunner):
            raise TypeError(
                f"AdkInvoker takes a google.adk Runner, not {type(adk_runner).__name__}"
            )
        self.agent = adk_runner.agent
        self._runner = adk_runner
        self._sessions = adk_runner.session_service
        self._run_config = run_config or RunConfig()
        self._bridge = AsyncioBridge(on_stop=adk_runner.close)
        resumability = adk_runner.resumability_config
        is_resumable = bool(resumability and resumability.is_resumable)
        self._can_resume = is_resumable or isinstance(self.agent, LlmAgent)
        plugins = adk_runner.plugin_manager.plugins
        if not any(isinstance(plugin, MeterPlugin) for plugin in plugins):
            plugins.insert(0, MeterPlugin())  # first, since a plugin that answers hides the rest

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Keep one asyncio loop for all the turns inside. ``AmbientAgent.run`` enters this."""
        return self._bridge.serving()

    async def invoke(
        self,
        user_id: str,
        session_id: str,
        content: Content | str,
        *,
        emit: Emit,
        trigger: TriggerEvent | None = None,
        invocation_id: str | None = None,
    ) -> None:
        """Take one turn, creating the session if it is missing, and ``await emit`` each event.

        Cancellation cancels the asyncio task, and waits up to 5 s for it.
        """
        message = _to_adk(Content.from_text(content) if isinstance(content, str) else content)
        turn = partial(
            self._take_turn, user_id, session_id, message, invocation_id, current_meter.get()
        )

        async def receive(item: Event | TrioCall) -> None:
            await (emit(item) if isinstance(item, Event) else item())

        async with SessionTurn((id(self._sessions), self._runner.app_name, user_id, session_id)):
            await self._bridge._call(turn, receive)

    async def discard_session(self, user_id: str, session_id: str) -> None:
        """Delete a per-trigger session. If cancelled, it may or may not have been deleted."""
        address = self._address(user_id, session_id)
        await self._bridge.run(partial(self._sessions.delete_session, **address))

    async def _take_turn(
        self,
        user_id: str,
        session_id: str,
        message: types.Content,
        invocation_id: str | None,
        meter: Meter | None,
        send: Callable[[Event | TrioCall], Awaitable[object]],
    ) -> None:
        """This runs under asyncio."""
        metered = None if meter is None else MeteredTurn(meter, send, self._can_resume)
        metered_turn.set(metered)
        address = self._address(user_id, session_id)
        session = await self._sessions.get_session(**address)
        session = session or await self._sessions.create_session(**address)
        config, earlier_attempt = self._run_config.model_copy(), None
        if invocation_id is not None:
            # ADK would try to resume a turn whose id it is given. So it picks its own id, and ours
            # goes into the events' metadata.
            config.custom_metadata = {**(config.custom_metadata or {}), _TAG: invocation_id}
            ours = [
                e for e in session.events if (e.custom_metadata or {}).get(_TAG) == invocation_id
            ]
            earlier_attempt = ours[-1].invocation_id if ours else None
            if not self._can_resume and any(event.author != "user" for event in ours):
                logger.warning(
                    "ADK agent %r starts over, and repeats its finished steps: give its App "
                    "resumability_config=ResumabilityConfig(is_resumable=True)",
                    self.agent.name,
                )
        events = self._runner.run_async(
            user_id=user_id,
            session_id=session_id,
            invocation_id=earlier_attempt,
            new_message=message,
            run_config=config,
        )
        async with aclosing(events):
            async for event in events:
                text = event.model_dump_json(by_alias=True, exclude_none=True)
                await send(wire.loads(text, "adk-python"))
        if metered:
            await metered.charge_compactions()

    def _address(self, user_id: str, session_id: str) -> dict[str, Any]:
        return {"app_name": self._runner.app_name, "user_id": user_id, "session_id": session_id}


def _to_adk(content: Content) -> types.Content:
    event = json.loads(wire.dumps(Event(content=content), "adk-python"))
    return types.Content.model_validate_json(json.dumps(event["content"]))
