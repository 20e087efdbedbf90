"""Reads a Chat Completions stream, from OpenAI or from a server that only resembles it."""

from collections.abc import Iterator
from typing import Any

from ...agents.llm.model import ReplyEnding, ending_of, finish_reason, is_listed
from ...agents.metering import Tokens
from ...events import Content, Event, FinishReason, Part, UsageMetadata
from .._provider.model import Json, ReplyParser
from .._provider.notes import with_notes
from .chat_calls import Calls

_REASONING_FIELDS = ("reasoning_content", "reasoning")


class OpenAIReplyParser(ReplyParser):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._token_limit = body.get("max_completion_tokens") or body.get("max_tokens")
        self._pieces: list[Part] = []
        self._calls = Calls()
        self._reasoning_field: str | None = None
        self._reasoning_details: list[Json] = []
        self._extra_content: Any = None
        self._refused = False
        self._finish: str | None = None
        self._model: str | None = None
        self._usage: UsageMetadata | None = None

    def read(self, chunk: Any) -> list[Part]:
        tree = chunk.to_dict(warnings=False)  # servers' values do not always fit the SDK's types
        self._model = tree.get("model") or self._model
        self._usage = _usage(tree["usage"]) if tree.get("usage") else self._usage
        # With the option `n` there are several replies, and only the first is ours.
        choice = next((each for each in tree.get("choices") or () if not each.get("index")), None)
        if choice is None:
            return []
        self._read_finish(choice)
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._calls.read(call)
        if function := delta.get("function_call"):
            self._calls.read({"function": function})
        for detail in delta.get("reasoning_details") or ():
            self._read_detail(detail)
        self._extra_content = delta.get("extra_content") or self._extra_content
        self._refused |= bool(delta.get("refusal"))
        parts = [*_texts(delta.get("content") or delta.get("refusal"))]
        if field := next((name for name in _REASONING_FIELDS if delta.get(name)), None):
            self._reasoning_field = field
            parts[:0] = _texts(delta[field], thought=True)
        self._pieces += parts
        return parts

    def _read_finish(self, choice: Json) -> None:
        # OpenRouter can say "stop" where the provider behind it gave a failure.
        native = choice.get("native_finish_reason")
        for reason in (choice.get("finish_reason"), native if is_listed(str(native)) else None):
            if reason and ending_of(self._finish) is ReplyEnding.WHOLE:  # a failure is never undone
                self._finish = str(reason)

    def _read_detail(self, detail: Json) -> None:
        """OpenRouter streams a signed block of reasoning in pieces, and wants it back whole."""
        last = self._reasoning_details[-1] if self._reasoning_details else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            detail.get("type", "")
        )
        if field and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            text = (last.get(field) or "") + (detail.get(field) or "")
            last.update({key: value for key, value in detail.items() if value}, **{field: text})
        else:
            self._reasoning_details.append(dict(detail))

    def tokens(self) -> Tokens | None:
        return Tokens.of(self._usage) if self._usage else None

    def whole(self) -> Event | None:
        if self._finish is None:
            return None
        thought, text = (
            "".join(part.text or "" for part in self._pieces if part.thought == is_thought)
            for is_thought in (True, False)
        )
        parts, calls = [], self._calls.parts()
        if thought or self._reasoning_details:
            part = Part(text=thought or None, thought=True)
            parts.append(
                with_notes(
                    part,
                    reasoning_field=self._reasoning_field,
                    reasoning_details=self._reasoning_details,
                )
            )
        if text:
            parts.append(with_notes(Part(text=text), extra_content=self._extra_content))
        return Event(
            content=Content("model", [*parts, *calls]),
            finish_reason=self._reason(self._finish, bool(text), bool(calls)),
            usage_metadata=self._usage,
            model_version=self._model,
        )

    def _reason(self, given: str, has_text: bool, has_calls: bool) -> FinishReason | str:
        if ending_of(given) is not ReplyEnding.WHOLE:
            return finish_reason(given)
        if self._refused:
            return FinishReason.SAFETY
        if given == "tool_calls" and not (has_text or has_calls):
            return FinishReason.MALFORMED_FUNCTION_CALL
        # vLLM says "tool_calls" even when the token limit came in the middle of one.
        written = self._usage.candidates_token_count if self._usage else None
        if has_calls and written and written == self._token_limit:
            return FinishReason.MAX_TOKENS
        return FinishReason.STOP


def _texts(content: Any, thought: bool = False) -> Iterator[Part]:
    """Mistral sends a list of blocks where others send a string."""
    if isinstance(content, str) and content:
        yield Part(text=content, thought=thought)
    elif isinstance(content, list):
        for block in content:
            yield from _texts(block, thought)
    elif isinstance(content, dict):
        yield from _texts(content.get("thinking"), thought=True)
        yield from _texts(content.get("text"), thought)


def _usage(usage: Json) -> UsageMetadata:
    read, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return UsageMetadata(
        prompt_token_count=read,
        candidates_token_count=written,
        total_token_count=usage.get("total_tokens") or (read or 0) + (written or 0),
        cached_content_token_count=usage.get("prompt_cache_hit_tokens", cached),  # DeepSeek's name
        thoughts_token_count=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    )
