"""Models behind OpenAI's Chat Completions API, which Ollama, vLLM and llama.cpp also serve."""

import base64
from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Any

import attrs

from ..agents.llm.history import as_json
from ..agents.llm.model import ModelRequest, parse_arguments
from ..errors import missing_extra
from ..events import Content, Event, FinishReason, FunctionCall, Part, UsageMetadata

try:
    import openai

    from ._provider import Json, ProviderModel, Reply, encodable, unsupported
except ModuleNotFoundError as error:
    raise missing_extra("openai", "OpenAIModel") from error

__all__ = ["OpenAIModel"]

_FINISH_REASONS = {
    "stop": FinishReason.STOP,
    "tool_calls": FinishReason.STOP,
    "length": FinishReason.MAX_TOKENS,
    "content_filter": FinishReason.SAFETY,
}


@attrs.define
class _Call:
    id: str | None
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)

    def whole(self) -> Part:
        args = parse_arguments("".join(self.arguments))
        return Part(function_call=FunctionCall(self.name, args, self.id))


class _Reply(Reply):
    def __init__(self) -> None:
        self._pieces: list[Part] = []
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._finish: str | None = None
        self._model: str | None = None
        self._usage: UsageMetadata | None = None

    def read(self, chunk: Any) -> list[Part]:
        self._model = chunk.model or self._model
        self._usage = _usage(chunk.usage) if chunk.usage else self._usage
        if not chunk.choices:
            return []
        self._finish = chunk.choices[0].finish_reason or self._finish
        if (delta := chunk.choices[0].delta) is None:
            return []
        for piece in delta.tool_calls or ():
            self._read_call(piece)
        # Compatible servers have two names for a model's reasoning.
        thought = getattr(delta, "reasoning_content", None) or getattr(delta, "reasoning", None)
        parts = [Part(text=thought, thought=True), Part(text=delta.content or delta.refusal)]
        parts = [part for part in parts if part.text]
        self._pieces += parts
        return parts

    def _read_call(self, piece: Any) -> None:
        call = self._call_at.get(piece.index)
        if call is None or (piece.id and piece.id != call.id):  # some servers number every call 0
            call = self._call_at[piece.index] = _Call(piece.id)
            self._calls.append(call)
        if piece.function:
            call.name = piece.function.name or call.name
            call.arguments.append(piece.function.arguments or "")

    def whole(self) -> Event | None:
        if self._finish is None:
            return None
        texts = [
            Part(text=text, thought=thought)
            for thought in (True, False)
            if (text := "".join(p.text or "" for p in self._pieces if p.thought == thought))
        ]
        return Event(
            content=Content("model", [*texts, *(call.whole() for call in self._calls)]),
            finish_reason=_FINISH_REASONS.get(self._finish, FinishReason.OTHER),
            usage_metadata=self._usage,
            model_version=self._model,
        )


class OpenAIModel(ProviderModel):
    """``api_key`` defaults to ``OPENAI_API_KEY``, unless ``base_url`` names another server.

    ``timeout`` bounds each silence. ``options``, such as ``temperature``, go into every request.
    """

    _key_variable = "OPENAI_API_KEY"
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
        client = openai.AsyncOpenAI(
            base_url=base_url, api_key=self._key, max_retries=max_retries, http_client=self._http
        )
        self._completions: Any = client.chat.completions  # a slow import, so not left to a run

    def _body(self, request: ModelRequest) -> Json:
        system = [{"role": "system", "content": request.instruction}] if request.instruction else []
        messages = [message for content in request.contents for message in _messages(content)]
        body: Json = {"messages": system + messages, "stream_options": {"include_usage": True}}
        for tool in request.tools:
            function = {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
            }
            body.setdefault("tools", []).append({"type": "function", "function": function})
        return encodable(body)

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        stream: AsyncIterable[Any] = await self._completions.create(
            model=self.name, stream=True, extra_body=self._options, **body
        )
        return stream


def _messages(content: Content) -> Iterator[Json]:
    said, calls = [], []
    for part in content.parts:
        if result := part.function_response:
            yield {"role": "tool", "tool_call_id": result.id, "content": as_json(result.response)}
        elif call := part.function_call:
            function = {"name": call.name, "arguments": as_json(call.args)}
            calls.append({"id": call.id, "type": "function", "function": function})
        elif not part.thought:
            said.append(_block(part))
    if said or calls:
        # Every compatible server takes a string; not all take a list.
        is_text = all(block["type"] == "text" for block in said)
        yield {
            "role": "assistant" if content.role == "model" else "user",
            "content": "\n\n".join(block["text"] for block in said) if is_text else said,
            **({"tool_calls": calls} if calls else {}),
        }


def _block(part: Part) -> Json:
    if (blob := part.inline_data) is not None:
        url = f"data:{blob.mime_type};base64,{base64.b64encode(blob.data).decode()}"
        if blob.mime_type == "application/pdf":
            file = {"filename": blob.display_name or "document.pdf", "file_data": url}
            return {"type": "file", "file": file}
        if (blob.mime_type or "").startswith("image/"):
            return {"type": "image_url", "image_url": {"url": url}}
    elif part.file_data and (part.file_data.mime_type or "").startswith("image/"):
        return {"type": "image_url", "image_url": {"url": part.file_data.file_uri}}
    elif part.text is not None:
        return {"type": "text", "text": part.text}
    raise unsupported(part, "OpenAIModel")


def _usage(usage: Any) -> UsageMetadata:
    return UsageMetadata(
        prompt_token_count=usage.prompt_tokens,
        candidates_token_count=usage.completion_tokens,
        total_token_count=usage.total_tokens,
        cached_content_token_count=getattr(usage.prompt_tokens_details, "cached_tokens", None),
        thoughts_token_count=getattr(usage.completion_tokens_details, "reasoning_tokens", None),
    )
