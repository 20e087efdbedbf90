"""What an agent needs of a language model."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import attrs

from ...events import Content, Event, Part
from .tools import UNPARSED, Tool

EmitPart = Callable[[Part], Awaitable[object]]


@attrs.frozen
class ModelRequest:
    """``contents`` alternates between the roles ``user`` and ``model``, and starts and ends with
    ``user``. Each function call has exactly one response, at the start of the next message.
    """

    instruction: str
    contents: tuple[Content, ...]
    tools: tuple[Tool, ...] = ()


class Model(Protocol):
    """Anything with a ``name`` and this method."""

    name: str

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """``await emit`` each piece of text as it comes, then return the whole reply.

        The reply has ``content``, and whatever else is known: ``finish_reason``,
        ``usage_metadata``, ``model_version``. A failure is raised. Cancellation ends the request.
        """


def parse_arguments(text: str) -> Mapping[str, Any]:
    """A call's arguments. What is not a JSON object is kept, so the model can be told of it."""
    try:
        arguments = json.loads(text.strip() or "{}", parse_constant=int)  # int refuses NaN
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {UNPARSED: text}
