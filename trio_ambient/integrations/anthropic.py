"""Models behind Anthropic's Messages API."""

import base64
from collections.abc import AsyncIterable, Mapping
from typing import Any

import attrs

from ..agents.llm.history import as_json
from ..agents.llm.model import ModelRequest, parse_arguments
from ..errors import missing_extra
from ..events import Content, Event, FinishReason, FunctionCall, Part, UsageMetadata

try:
    import anthropic

    from ._provider import Json, ProviderModel, Reply, encodable, unsupported
except ModuleNotFoundError as error:
    raise missing_extra("anthropic", "AnthropicModel") from error

__all__ = ["AnthropicModel"]

_FINISH_REASONS = {
    "end_turn": FinishReason.STOP,
    "stop_sequence": FinishReason.STOP,
    "tool_use": FinishReason.STOP,
    "max_tokens": FinishReason.MAX_TOKENS,
    "model_context_window_exceeded": FinishReason.MAX_TOKENS,
    "refusal": FinishReason.SAFETY,
}


@attrs.define
class _Block:
    start: Any
    pieces: list[str] = attrs.field(factory=list)
    signature: str = ""

    def whole(self) -> Part | None:
        text = "".join(self.pieces)
        match self.start.type:
            case "text" if text:
                return Part(text=text)
            case "thinking":
                return Part(text=text, thought=True, thought_signature=self.signature.encode())
            case "redacted_thinking":
                return Part(thought=True, thought_signature=self.start.data.encode())
            case "tool_use":
                args = parse_arguments(text) if text else self.start.input or {}
                return Part(function_call=FunctionCall(self.start.name, args, self.start.id))
        return None


class _Reply(Reply):
    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._tokens: dict[str, int] = {}
        self._finish: str | None = None
        self._model: str | None = None

    def read(self, chunk: Any) -> list[Part]:
        match chunk.type:
            case "message_start":
                self._model = chunk.message.model
                self._count(chunk.message.usage)
            case "content_block_start":
                self._blocks[chunk.index] = _Block(chunk.content_block)
            case "content_block_delta":
                return self._read_delta(self._blocks[chunk.index], chunk.delta)
            case "message_delta":
                self._finish = chunk.delta.stop_reason or self._finish
                self._count(chunk.usage)
        return []

    def _read_delta(self, block: _Block, delta: Any) -> list[Part]:
        match delta.type:
            case "text_delta":
                block.pieces.append(delta.text)
                return [Part(text=delta.text)]
            case "thinking_delta":
                block.pieces.append(delta.thinking)
                return [Part(text=delta.thinking, thought=True)]
            case "input_json_delta":
                block.pieces.append(delta.partial_json)
            case "signature_delta":
                block.signature += delta.signature
        return []

    def _count(self, usage: Any) -> None:
        self._tokens.update((name, n) for name, n in usage or () if isinstance(n, int))

    def whole(self) -> Event | None:
        if self._finish is None:
            return None
        # Anthropic counts cached input apart from the rest.
        prompt = sum(n for name, n in self._tokens.items() if name.endswith("input_tokens"))
        written = self._tokens.get("output_tokens", 0)
        return Event(
            content=Content("model", filter(None, map(_Block.whole, self._blocks.values()))),
            finish_reason=_FINISH_REASONS.get(self._finish, FinishReason.OTHER),
            model_version=self._model,
            usage_metadata=UsageMetadata(
                prompt_token_count=prompt,
                candidates_token_count=written,
                total_token_count=prompt + written,
                cached_content_token_count=self._tokens.get("cache_read_input_tokens"),
            ),
        )


class AnthropicModel(ProviderModel):
    """``api_key`` defaults to ``ANTHROPIC_API_KEY``, unless ``base_url`` names another server.

    ``timeout`` bounds each silence. ``options`` go into every request; ``max_tokens`` is 8192.
    """

    _key_variable = "ANTHROPIC_API_KEY"
    _reply_type = _Reply

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 600.0,
        max_retries: int = 2,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(name, base_url, api_key, timeout, options)
        client = anthropic.AsyncAnthropic(
            base_url=base_url, api_key=self._key, max_retries=max_retries, http_client=self._http
        )
        self._messages: Any = client.messages  # a slow import, so not left to a run

    def _body(self, request: ModelRequest) -> Json:
        body: Json = {"messages": [_message(content) for content in request.contents]}
        if request.instruction:
            body["system"] = request.instruction
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
        return encodable(body)

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        stream: AsyncIterable[Any] = await self._messages.create(
            model=self.name, max_tokens=8192, stream=True, extra_body=self._options, **body
        )
        return stream


def _message(content: Content) -> Json:
    role = "assistant" if content.role == "model" else "user"
    return {"role": role, "content": list(filter(None, map(_block, content.parts)))}


def _block(part: Part) -> Json | None:
    if call := part.function_call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.args}
    if result := part.function_response:
        return {
            "type": "tool_result",
            "tool_use_id": result.id,
            "content": as_json(result.response),
            "is_error": result.response.keys() == {"error"},
        }
    if part.thought:
        return _thinking(part)
    if part.text is not None:
        return {"type": "text", "text": part.text} if part.text.strip() else None
    if blob := part.inline_data:
        data = base64.b64encode(blob.data).decode()
        source = {"type": "base64", "media_type": blob.mime_type, "data": data}
        return _media(part, blob.mime_type, source)
    if file := part.file_data:
        return _media(part, file.mime_type, {"type": "url", "url": file.file_uri})
    raise unsupported(part, "AnthropicModel")


def _thinking(part: Part) -> Json | None:
    """Thinking must go back with its signature, and cannot go back without one."""
    if not (signature := (part.thought_signature or b"").decode(errors="replace")):
        return None
    if part.text is None:
        return {"type": "redacted_thinking", "data": signature}
    return {"type": "thinking", "thinking": part.text, "signature": signature}


def _media(part: Part, mime_type: str | None, source: Json) -> Json:
    if mime_type == "application/pdf":
        return {"type": "document", "source": source}
    if (mime_type or "").startswith("image/"):
        return {"type": "image", "source": source}
    raise unsupported(part, "AnthropicModel")
