"""What a model or a workflow reports beside an event's content."""

import enum

import attrs

from .content import Value


class FinishReason(enum.StrEnum):
    """Why a model stopped. A reason that is not listed here stays a plain string."""

    FINISH_REASON_UNSPECIFIED = "FINISH_REASON_UNSPECIFIED"
    STOP = "STOP"
    MAX_TOKENS = "MAX_TOKENS"
    SAFETY = "SAFETY"
    RECITATION = "RECITATION"
    LANGUAGE = "LANGUAGE"
    OTHER = "OTHER"
    BLOCKLIST = "BLOCKLIST"
    PROHIBITED_CONTENT = "PROHIBITED_CONTENT"
    SPII = "SPII"
    MALFORMED_FUNCTION_CALL = "MALFORMED_FUNCTION_CALL"
    UNEXPECTED_TOOL_CALL = "UNEXPECTED_TOOL_CALL"


@attrs.frozen(slots=False, repr=False, kw_only=True)
class UsageMetadata(Value):
    """The tokens of one model call. ``None`` means that the provider did not say.

    Args:
        prompt_token_count: The input, cached tokens included.
        candidates_token_count: The answer.
        total_token_count: All tokens of the call.
        thoughts_token_count: The model's reasoning.
        cached_content_token_count: The part of the input that was read from a cache.
        tool_use_prompt_token_count: The results of tools that the provider ran itself.
    """

    prompt_token_count: int | None = None
    candidates_token_count: int | None = None
    total_token_count: int | None = None
    thoughts_token_count: int | None = None
    cached_content_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None


@attrs.frozen(slots=False, repr=False)
class NodeInfo(Value):
    """The activation of a workflow node that emitted an event.

    Args:
        path: Names the activation, such as ``wf@1/step@1``.
        output_for: The paths of the nodes whose output this event is.
        message_as_output: The event's message is the node's output.
    """

    path: str = ""
    output_for: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...], kw_only=True)
    message_as_output: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen(slots=False, repr=False, kw_only=True)
class CacheMetadata(Value):
    """The state of a context cache.

    Args:
        fingerprint: A hash of what is cached.
        contents_count: How many messages that covers.
        cache_name: The provider's name for the cache, once there is one.
        expire_time: When it expires, in integer milliseconds since the epoch.
        invocations_used: How many invocations have used it.
        created_at: When it was made, in the same unit.
    """

    fingerprint: str
    contents_count: int
    cache_name: str | None = None
    expire_time: int | None = attrs.field(default=None, metadata={"millis": True})
    invocations_used: int | None = None
    created_at: int | None = attrs.field(default=None, metadata={"millis": True})


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Citation(Value):
    """The source of a span of the answer.

    Args:
        uri: The source's address.
        title: Its title.
        license: Its licence.
        start_index: Where the span starts.
        end_index: Where it ends, exclusive.
    """

    uri: str | None = None
    title: str | None = None
    license: str | None = None
    start_index: int | None = None
    end_index: int | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class CitationMetadata(Value):
    """The sources that an answer quotes.

    Args:
        citations: One for each span that is quoted.
    """

    citations: tuple[Citation, ...] = attrs.field(default=(), converter=tuple[Citation, ...])


@attrs.frozen(slots=False, repr=False, kw_only=True)
class GroundingSource(Value):
    """A web page or a retrieved document.

    Args:
        uri: Its address.
        title: Its title.
        text: The passage that was retrieved.
    """

    uri: str | None = None
    title: str | None = None
    text: str | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class GroundingChunk(Value):
    """One piece of evidence, from the web or from retrieval.

    Args:
        web: Set if it is a web page.
        retrieved_context: Set if it is a retrieved document.
    """

    web: GroundingSource | None = None
    retrieved_context: GroundingSource | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class GroundingSegment(Value):
    """A span of the answer.

    Args:
        text: The span itself.
        part_index: Which of the answer's parts it is in.
        start_index: Where the span starts.
        end_index: Where it ends, exclusive.
    """

    text: str | None = None
    part_index: int | None = None
    start_index: int | None = None
    end_index: int | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class GroundingSupport(Value):
    """Which chunks back a segment, and how strongly.

    Args:
        segment: The span of the answer.
        grounding_chunk_indices: Positions in ``GroundingMetadata.grounding_chunks``.
        confidence_scores: From 0 to 1, one for each of those.
    """

    segment: GroundingSegment | None = None
    grounding_chunk_indices: tuple[int, ...] = attrs.field(default=(), converter=tuple[int, ...])
    confidence_scores: tuple[float, ...] = attrs.field(default=(), converter=tuple[float, ...])


@attrs.frozen(slots=False, repr=False, kw_only=True)
class GroundingMetadata(Value):
    """The searches and evidence behind an answer.

    Args:
        web_search_queries: What the model searched for.
        grounding_chunks: The evidence that it found.
        grounding_supports: Which evidence backs which span.
    """

    web_search_queries: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    grounding_chunks: tuple[GroundingChunk, ...] = attrs.field(
        default=(), converter=tuple[GroundingChunk, ...]
    )
    grounding_supports: tuple[GroundingSupport, ...] = attrs.field(
        default=(), converter=tuple[GroundingSupport, ...]
    )
