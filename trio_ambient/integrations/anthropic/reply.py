"""Reads a Messages stream."""

from collections.abc import Iterator
from typing import Any

import attrs

from ...agents.llm.json_text import parse_arguments
from ...agents.llm.model import WINDOW_FULL, finish_reason
from ...agents.metering import Tokens
from ...events import Content, Event, FunctionCall, Part, UsageMetadata
from .._provider.model import Json, ReplyParser
from .._provider.notes import with_notes
from .messages import Prefix, block_of


@attrs.define
class _Block:
    start: Json
    pieces: list[str] = attrs.field(factory=list)
    citations: list[Json] = attrs.field(factory=list)
    signature: str = ""

    def read(self, delta: Any) -> list[Part]:
        match delta.type:
            case "text_delta":
                self.pieces.append(delta.text)
                return [Part(text=delta.text)]
            case "thinking_delta":
                self.pieces.append(delta.thinking)
                return [Part(text=delta.thinking, thought=True)]
            case "input_json_delta":
                self.pieces.append(delta.partial_json)
            case "signature_delta":
                self.signature += delta.signature
            case "citations_delta":
                self.citations.append(_as_tree(delta.citation))
        return []

    def whole(self, prefix: Prefix) -> Part | None:
        start, text = self.start, "".join(self.pieces)
        match start["type"]:
            case "text":
                return with_notes(Part(text=text), citations=self.citations) if text else None
            case "thinking":
                part = Part(text=text, thought=True, thought_signature=self.signature.encode())
                return with_notes(part, prefix=prefix.digest())
            case "redacted_thinking":
                part = Part(thought=True, thought_signature=start["data"].encode())
                return with_notes(part, prefix=prefix.digest())
        if text:
            start = {**start, "input": parse_arguments(text)}
        if start["type"] == "tool_use":
            call = FunctionCall(start["name"], start.get("input") or {}, start.get("id"))
            return Part(function_call=call)
        # The work of Anthropic's own tools. Like a thought, it is for this model alone.
        return with_notes(Part(thought=True), block=start)


class AnthropicReplyParser(ReplyParser):
    def __init__(self, body: Json, origin: str) -> None:
        super().__init__(body, origin)
        self._body = body
        self._blocks: dict[int, _Block] = {}
        self._usage: Json = {}
        self._finish: str | None = None
        self._model: str | None = None

    def read(self, chunk: Any) -> list[Part]:
        match chunk.type:
            case "message_start":
                self._model = chunk.message.model
                self._count(chunk.message.usage)
            case "content_block_start":
                self._blocks[chunk.index] = _Block(_as_tree(chunk.content_block))
            case "content_block_delta":
                if chunk.delta.type == "input_json_delta":
                    self.written.append(chunk.delta.partial_json)
                return self._blocks[chunk.index].read(chunk.delta)
            case "message_delta":
                self._finish = chunk.delta.stop_reason or self._finish
                self._count(chunk.usage)
        return []

    def _count(self, usage: Any) -> None:
        if usage:
            self._usage |= {name: n for name, n in _as_tree(usage).items() if n is not None}

    def is_over(self) -> bool:
        return self._finish is not None

    def tokens(self) -> Tokens | None:
        if not (usage := self._usage):
            return None
        reads = usage.get("cache_read_input_tokens", 0)
        writes = usage.get("cache_creation_input_tokens", 0)
        return Tokens(
            usage.get("input_tokens", 0) + reads + writes,  # Anthropic counts the three apart
            usage.get("output_tokens", 0),
            reads,
            writes,
            reported=("anthropic", {"usage": usage}),
            tier={name: usage.get(name) for name in ("speed", "service_tier", "inference_geo")},
        )

    def whole(self) -> Event:
        assert self._finish is not None
        tokens = self.tokens() or Tokens(0, 0)
        return Event(
            content=Content("model", self._parts()),
            finish_reason=finish_reason(self._finish),
            error_message=WINDOW_FULL if self._finish == "model_context_window_exceeded" else None,
            model_version=self._model,
            usage_metadata=UsageMetadata(
                prompt_token_count=tokens.input_tokens,
                candidates_token_count=tokens.output_tokens,
                total_token_count=tokens.input_tokens + tokens.output_tokens,
                cached_content_token_count=self._usage.get("cache_read_input_tokens"),
            ),
        )

    def _parts(self) -> Iterator[Part]:
        prefix = Prefix(self._body)
        for each in self._blocks.values():
            if part := each.whole(prefix):
                yield part
                if block := block_of(part):
                    prefix.add("assistant", block)


def _as_tree(value: Any) -> Json:
    tree: Json = value.to_dict(mode="json", warnings=False)
    return tree
