"""Hypothesis strategies for states and for events with every field."""

import re

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import trio_ambient as ta

seeded = settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

RESERVED_KEYS = [
    f"adk:{name}{':literal' * count}" for name in ("removed", "format") for count in range(3)
]
_split_pair = re.compile("[\ud800-\udbff][\udc00-\udfff]").search

whole_text = st.text('a_B é\x00"\\\n🔑', max_size=4)
any_text = st.text(st.sampled_from('a_B é\x00"\\\n🔑\ud83d\udc00'), max_size=4).filter(
    lambda text: not _split_pair(text)
)
times = st.integers(-62_135_596_800_000, 253_402_300_799_000) | st.integers(-2000, 2000)
floats = st.floats(allow_nan=False, allow_infinity=False)


def json_values(text):
    scalars = st.none() | st.booleans() | st.integers(-(10**30), 10**30) | floats | text
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=4,
    )


keys = st.sampled_from([*RESERVED_KEYS, "a", "b", "a:literal", "", "adk:removed\n"])
values = json_values(any_text) | st.just(ta.EventActions.FORMAT_VERSION) | st.lists(keys)
states = st.dictionaries(keys | any_text, values, max_size=6)


def events(text, with_extra):
    """Events in which any field, at any level, may be set."""
    value = json_values(text)
    objects = st.dictionaries(text, value, max_size=2)
    count, flag, data = st.integers(0, 10**6), st.booleans(), st.binary(max_size=5)
    extra = {"extra": st.dictionaries(st.just("x_y"), value, max_size=1)} if with_extra else {}

    def some(cls, required=None, **fields):
        chosen = st.fixed_dictionaries(required or {}, optional=fields | extra)
        return chosen.map(lambda arguments: cls(**arguments))

    def few(element):
        return st.lists(element, max_size=2)

    part = some(
        ta.Part,
        text=text,
        thought=flag,
        thought_signature=data,
        function_call=some(ta.FunctionCall, name=text, args=objects, id=text),
        function_response=some(ta.FunctionResponse, name=text, response=objects, id=text),
        inline_data=some(ta.Blob, mime_type=text, data=data, display_name=text),
        file_data=some(ta.FileData, mime_type=text, file_uri=text, display_name=text),
        executable_code=some(ta.ExecutableCode, code=text, language=st.just("PYTHON"), id=text),
        code_execution_result=some(
            ta.CodeExecutionResult, outcome=st.just("OUTCOME_OK"), output=text, id=text
        ),
    )
    source = some(ta.GroundingSource, uri=text, title=text)
    support = some(
        ta.GroundingSupport,
        segment=some(
            ta.GroundingSegment, text=text, part_index=count, start_index=count, end_index=count
        ),
        grounding_chunk_indices=few(count),
        confidence_scores=few(floats),
    )
    citation = some(
        ta.Citation, uri=text, title=text, license=text, start_index=count, end_index=count
    )
    cache = {"fingerprint": text, "contents_count": count}
    active = {"cache_name": text, "expire_time": times, "invocations_used": count}
    return some(
        ta.Event,
        {"id": text.filter(bool), "timestamp": times},
        invocation_id=text.filter(bool),
        author=text,
        content=some(ta.Content, role=text, parts=few(part)),
        actions=some(
            ta.EventActions,
            escalate=flag,
            skip_summarization=flag,
            transfer_to_agent=text,
            state_delta=objects,
        ),
        long_running_tool_ids=few(text),
        partial=flag,
        turn_complete=flag,
        error_code=text,
        error_message=text,
        finish_reason=st.sampled_from(ta.FinishReason),
        usage_metadata=some(
            ta.UsageMetadata,
            prompt_token_count=count,
            candidates_token_count=count,
            total_token_count=count,
            thoughts_token_count=count,
            cached_content_token_count=count,
            tool_use_prompt_token_count=count,
        ),
        avg_log_probs=floats,
        interrupted=flag,
        branch=text,
        grounding_metadata=some(
            ta.GroundingMetadata,
            web_search_queries=few(text),
            grounding_chunks=few(some(ta.GroundingChunk, web=source, retrieved_context=source)),
            grounding_supports=few(support),
        ),
        model_version=text,
        citation_metadata=some(ta.CitationMetadata, citations=few(citation)),
        cache_metadata=some(ta.CacheMetadata, cache)
        | some(ta.CacheMetadata, cache | active, created_at=times),
        custom_metadata=objects,
        output=value,
        node_info=some(ta.NodeInfo, path=text, output_for=few(text), message_as_output=flag),
    )
