"""One step of a conversation."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

from .actions import EventActions
from .content import Content, FunctionCall, FunctionResponse, Part, Value
from .ids import random_uuid
from .metadata import (
    CacheMetadata,
    CitationMetadata,
    FinishReason,
    GroundingMetadata,
    NodeInfo,
    UsageMetadata,
)


def _now() -> int:
    return time.time_ns() // 1_000_000


def _ids(ids: Iterable[str]) -> frozenset[str]:
    if isinstance(ids, str):
        raise TypeError(f"long_running_tool_ids is a collection of strings: write {{{ids!r}}}")
    return frozenset(ids)


def _none_if_empty(info: NodeInfo | None) -> NodeInfo | None:
    if info is not None and (info.path or info.output_for or info.message_as_output or info.extra):
        return info
    return None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Event(Value):
    """Something that a user, an agent or a tool said or did. Copy one with ``attrs.evolve``.

    Args:
        id: A new UUID by default.
        invocation_id: The invocation that the event belongs to.
        author: ``"user"`` or an agent's name. ``ctx.emit`` fills it in.
        content: What was said.
        actions: Control flow, and changes to the session's state.
        long_running_tool_ids: The ids of the calls whose responses will come later.
        partial: This is a chunk of a streamed answer, and not the last one.
        turn_complete: The model has finished its turn.
        error_code: What went wrong, for programs.
        error_message: What went wrong, for people.
        finish_reason: Why the model stopped.
        usage_metadata: The tokens of the model call.
        avg_log_probs: The answer's mean log probability, as the model reported it.
        interrupted: Generation was cut short.
        branch: A path like ``root.left.leaf``, which keeps peer agents' histories apart.
        grounding_metadata: The searches and evidence behind the answer.
        model_version: The model that answered.
        citation_metadata: The sources that the answer quotes.
        cache_metadata: The state of the context cache.
        custom_metadata: Your own JSON object.
        output: The JSON value that a workflow node hands to its successors.
        node_info: The workflow node that emitted the event. An empty one becomes ``None``.
        timestamp: Integer milliseconds since the epoch. The default is now.
    """

    id: str = attrs.field(factory=random_uuid, metadata={"generated": True})
    invocation_id: str | None = None
    author: str = ""
    content: Content | None = None
    # Not one shared default: ADK's idiom is to assign into `event.actions.state_delta`.
    actions: EventActions = attrs.field(factory=EventActions)
    long_running_tool_ids: frozenset[str] = attrs.field(default=frozenset(), converter=_ids)
    partial: bool = False
    turn_complete: bool = False
    error_code: str | None = None
    error_message: str | None = None
    finish_reason: FinishReason | str | None = None
    usage_metadata: UsageMetadata | None = None
    avg_log_probs: float | None = None
    interrupted: bool = False
    branch: str | None = None
    grounding_metadata: GroundingMetadata | None = None
    model_version: str | None = None
    citation_metadata: CitationMetadata | None = None
    cache_metadata: CacheMetadata | None = None
    custom_metadata: Mapping[str, Any] | None = None
    output: Any = None
    node_info: NodeInfo | None = attrs.field(default=None, converter=_none_if_empty)
    timestamp: int = attrs.field(factory=_now, metadata={"generated": True, "millis": True})

    @property
    def is_final_response(self) -> bool:
        """Whether this event ends an agent's turn, and with it the model loop."""
        if self.actions.skip_summarization or self.long_running_tool_ids:
            return True
        return not (
            self.partial
            or self.function_calls()
            or self.function_responses()
            or self.has_trailing_code_execution_result()
        )

    def content_text(self, separator: str = "", include_thoughts: bool = False) -> str:
        """The text parts, joined; empty if there is no content."""
        return self.content.text(separator, include_thoughts) if self.content else ""

    def function_calls(self) -> list[FunctionCall]:
        """The requests to run tools, in the order of the parts."""
        return [part.function_call for part in self._parts if part.function_call]

    def function_responses(self) -> list[FunctionResponse]:
        """The tools' answers, in the order of the parts."""
        return [part.function_response for part in self._parts if part.function_response]

    def has_trailing_code_execution_result(self) -> bool:
        """Whether the last part is the result of running code, which the model has yet to see."""
        parts = self._parts
        return bool(parts) and parts[-1].code_execution_result is not None

    def populate_client_function_call_id(self) -> Self:
        """This event, with a new ``adk-<uuid>`` id on each function call that has none."""
        if self.content is None or all(call.id for call in self.function_calls()):
            return self
        parts = map(_with_call_id, self.content.parts)
        return attrs.evolve(self, content=attrs.evolve(self.content, parts=parts))

    @property
    def _parts(self) -> tuple[Part, ...]:
        return self.content.parts if self.content else ()


def _with_call_id(part: Part) -> Part:
    call = part.function_call
    if call is None or call.id:
        return part
    return attrs.evolve(part, function_call=attrs.evolve(call, id=f"adk-{random_uuid()}"))


def as_event(item: Event | str, author: str, invocation_id: str, branch: str | None) -> Event:
    """Text becomes an event. An event gets whichever of these three fields it lacks."""
    if isinstance(item, str):
        content = Content.from_text(item, role="model")
        return Event(author=author, invocation_id=invocation_id, branch=branch, content=content)
    if not isinstance(item, Event):
        raise TypeError(f"an agent can emit an Event or a str, not {type(item).__name__}")
    if item.author and item.invocation_id and (item.branch or not branch):
        return item
    return attrs.evolve(
        item,
        author=item.author or author,
        invocation_id=item.invocation_id or invocation_id,
        branch=item.branch or branch,
    )
