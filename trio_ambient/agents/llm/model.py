"""What an agent needs of a language model, and the ways in which a reply can end."""

import enum
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import attrs
import trio

from ...errors import AmbientError
from ...events import Content, Event, FinishReason, Part
from ..metering import Charge
from .tools import Tool

EmitPart = Callable[[Part], Awaitable[object]]


@attrs.frozen
class ModelRequest:
    """What a ``Model`` is asked.

    Args:
        instruction: The system prompt.
        contents: The history. It alternates between the roles ``user`` and ``model``, and starts
            and ends with ``user``, unless the model paused its last reply. Each function call has
            exactly one response, at the start of the next message.
        tools: What the model may call.
        output_schema: The JSON Schema of a typed answer, which ``instruction`` also gives.
        is_correction: The last message tells the model why its answer was not valid.
    """

    instruction: str
    contents: tuple[Content, ...]
    tools: tuple[Tool, ...] = ()
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    is_correction: bool = attrs.field(default=False, kw_only=True)
    # How our own models report what they spent, since a request that fails returns no event.
    _charge: Charge = attrs.field(factory=Charge, kw_only=True, eq=False, repr=False)
    # Tells the readers of partial events that the text so far is void.
    _start_over: Callable[[], Awaitable[object]] = attrs.field(
        default=trio.lowlevel.checkpoint, kw_only=True, eq=False, repr=False
    )


class ContentRefused(AmbientError):
    """The provider refused a request for what it held. Later turns leave that content out."""


class UnexplainedRefusal(AmbientError):
    """The provider refused a request, and did not say whether its content was the cause."""


class QuotaSpent(AmbientError):
    """The account has no funds, or has reached a spend limit."""


CONTEXT_OVERFLOW = "model.context_overflow"
WINDOW_FULL = "the context window is full"
"""The ``error_message`` of a reply that was cut off because its request left it too little room."""


class ContextOverflow(AmbientError):
    """A request was too long. Its ``tokens`` and the ``window`` are known if the provider said."""

    window: int | None = None
    tokens: int | None = None


def check_model(model: object, argument: str) -> None:
    if not (hasattr(model, "generate") and hasattr(model, "name")):
        raise TypeError(
            f"{argument} needs `name` and `generate`, as OpenAIModel has: got {model!r}"
        )


class Model(Protocol):
    """Anything with a ``name`` and this method.

    It may also have ``accepts(part)``. An earlier turn's attachment that it refuses is left out.
    """

    name: str

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """``await emit`` each piece of text as it comes, then return the whole reply.

        The reply has ``content``, and whatever else is known: ``finish_reason``,
        ``usage_metadata``, ``model_version``. Cancellation ends the request.

        A failure is raised. After an ``AmbientError`` with the code ``model.context_overflow``, the
        model is asked again with less. After ``model.unavailable`` or ``model.rate_limited``, a
        ``Fallback`` asks its next model.
        """


class ReplyEnding(enum.Enum):
    """Only a whole reply runs tools or is an answer. The value completes "the reply ..."."""

    WHOLE = "is whole"
    PAUSED = "was paused"  # by the provider, which goes on if it is sent the reply so far
    CUT_OFF = "was cut off"
    REFUSED = "was refused"  # and would be again
    BROKEN = "did not end properly"


# Each row has an ending, the `finish_reason` on our events (Gemini's spelling), and other
# providers' spellings. All providers share the rows, since gateways pass one's spelling through
# another's API.
_TABLE: list[tuple[ReplyEnding, str, str]] = [
    (
        ReplyEnding.WHOLE,
        "STOP",
        "tool_calls function_call end_turn stop_sequence tool_use eos eos_token",
    ),
    (ReplyEnding.PAUSED, "PAUSE_TURN", ""),
    (
        ReplyEnding.CUT_OFF,
        "MAX_TOKENS",
        "length model_length model_context_window_exceeded max_output_tokens",
    ),
    (ReplyEnding.CUT_OFF, "CONTINUATION", ""),
    (ReplyEnding.REFUSED, "SAFETY", "content_filter refusal"),
    (ReplyEnding.REFUSED, "BLOCKLIST", ""),
    (ReplyEnding.REFUSED, "PROHIBITED_CONTENT", ""),
    (ReplyEnding.REFUSED, "SPII", ""),
    (ReplyEnding.REFUSED, "LANGUAGE", ""),
    (ReplyEnding.REFUSED, "IMAGE_SAFETY", ""),
    (ReplyEnding.REFUSED, "IMAGE_PROHIBITED_CONTENT", ""),
    (ReplyEnding.REFUSED, "ESCALATION", ""),
    (ReplyEnding.REFUSED, "PUP_LIMITED_DISABLED", ""),
    (ReplyEnding.REFUSED, "MODEL_ARMOR", ""),
    (ReplyEnding.REFUSED, "JAILBREAK", ""),
    (ReplyEnding.BROKEN, "RECITATION", ""),
    (ReplyEnding.BROKEN, "IMAGE_RECITATION", ""),
    (ReplyEnding.BROKEN, "IMAGE_OTHER", ""),
    (ReplyEnding.BROKEN, "NO_IMAGE", ""),
    (ReplyEnding.BROKEN, "MALFORMED_FUNCTION_CALL", ""),
    (ReplyEnding.BROKEN, "MALFORMED_RESPONSE", "schema_enforcement_failed"),
    (ReplyEnding.BROKEN, "UNEXPECTED_TOOL_CALL", ""),
    (ReplyEnding.BROKEN, "TOO_MANY_TOOL_CALLS", ""),
    (ReplyEnding.BROKEN, "MISSING_THOUGHT_SIGNATURE", ""),
    (ReplyEnding.BROKEN, "FINISH_REASON_UNSPECIFIED", ""),
    (ReplyEnding.BROKEN, "OTHER", "error abort insufficient_system_resource"),
    (ReplyEnding.BROKEN, "OTHER", "max_messages steered reasoning_deadline_exceeded"),
]

_ROWS = {
    spelling: (ending, FinishReason.__members__.get(reason, reason))
    for ending, reason, others in _TABLE
    for spelling in (reason.lower(), *others.split())
}


def is_listed(reason: str) -> bool:
    return reason.lower() in _ROWS


def ending_of(reason: str | None) -> ReplyEnding:
    """A reason that is not listed is not success. A model of the user's own need not give one."""
    if not reason:
        return ReplyEnding.WHOLE
    return _ROWS[reason.lower()][0] if is_listed(reason) else ReplyEnding.BROKEN


def finish_reason(spelling: str) -> FinishReason | str:
    """Our name for a provider's reason. One that is not listed is kept as it is."""
    return _ROWS[spelling.lower()][1] if is_listed(spelling) else spelling
