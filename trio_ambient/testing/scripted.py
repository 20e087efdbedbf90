"""A model that says what a test tells it to."""

import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from ..agents.llm.model import EmitPart, ModelRequest
from ..errors import AmbientError
from ..events import Content, Event, FunctionCall, Part, UsageMetadata
from ..events.ids import random_uuid
from ..usage import Usage

Piece = str | FunctionCall | Part
ScriptedReply = Piece | Sequence[Piece] | Event | Exception
Scripted = ScriptedReply | Callable[[ModelRequest], Awaitable[ScriptedReply]]


class ScriptedModel:
    """Gives its replies in order, one for each request, and keeps the ``requests``.

    Args:
        replies: Each is text, a ``FunctionCall``, a ``Part``, a list of those, a whole ``Event``,
            an exception to raise, or an async function of the request that returns one of these.
        name: The model's name, by which a ``Budget`` finds its price.
        usage: The tokens that a reply reports, unless it has ``usage_metadata`` of its own.
    """

    def __init__(
        self, *replies: Scripted, name: str = "scripted", usage: Usage | None = None
    ) -> None:
        self._usage = None if usage is None else _as_reported(usage)
        self.name = name
        self.requests: list[ModelRequest] = []
        self._replies = deque(replies)

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """Stream the next reply word by word. A reply that is cancelled part-way is used up."""
        self.requests.append(request)
        await trio.lowlevel.checkpoint()
        if not self._replies:
            raise AmbientError(
                "model.script_ended", f"the script has no reply for request {len(self.requests)}"
            )
        scripted = self._replies.popleft()
        event = _as_event(await scripted(request) if callable(scripted) else scripted)
        for part in event.content.parts if event.content else ():
            for word in re.findall(r"\S+\s*|\s+", part.text or ""):
                await emit(Part(text=word, thought=part.thought))
        return attrs.evolve(event, usage_metadata=event.usage_metadata or self._usage)


def _as_reported(usage: Usage) -> UsageMetadata:
    return UsageMetadata(
        prompt_token_count=usage.input_tokens, candidates_token_count=usage.output_tokens
    )


def _as_event(reply: ScriptedReply) -> Event:
    if isinstance(reply, Exception):
        raise reply
    if isinstance(reply, Event):
        return attrs.evolve(reply, id=random_uuid())
    pieces = [reply] if isinstance(reply, Piece) else reply
    return Event(content=Content("model", map(_as_part, pieces)))


def _as_part(piece: Piece) -> Part:
    if isinstance(piece, str):
        return Part(text=piece)
    return Part(function_call=piece) if isinstance(piece, FunctionCall) else piece
