"""The Chat Completions API, at OpenAI or at a server that only resembles it."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from ...agents.llm.history import as_json
from ...agents.llm.model import (
    WINDOW_FULL,
    ModelRequest,
    ReplyEnding,
    ending_of,
    finish_reason,
    is_listed,
)
from ...agents.metering import Tokens
from ...events import Content, Event, FinishReason, Part, UsageMetadata
from .._provider.model import Json, ReplyParser, encodable
from .._provider.notes import notes_of, with_notes
from .chat_calls import Calls
from .common import answer_schema, data_url, filled_window, sendable_id

_REASONING_FIELDS = ("reasoning_content", "reasoning")


def chat_body(
    request: ModelRequest,
    schema: Mapping[str, Any] | None,
    tools: list[Json],
    options: Json,
    origin: str,
) -> Json:
    system = [{"role": "system", "content": request.instruction}] if request.instruction else []
    messages = [m for each in request.contents for m in _messages(each, bool(tools), origin)]
    body: Json = {"messages": system + messages}
    if (streaming := options.pop("stream_options", {})) is not None:
        body["stream_options"] = {"include_usage": True, **streaming}
    if tools:
        body["tools"] = tools
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": answer_schema(schema)}
    return encodable(body) | options


def _messages(content: Content, has_tools: bool, origin: str) -> Iterator[Json]:
    said, calls = [], []
    reasoning: Json = {}
    extra: Json = {}
    for part in content.parts:
        if result := part.function_response:
            text = as_json(result.response)
            yield {"role": "tool", "tool_call_id": sendable_id(result.id), "content": text}
        elif call := part.function_call:
            function = {"name": call.name, "arguments": as_json(call.args)}
            tree = {"id": sendable_id(call.id), "type": "function", "function": function}
            calls.append(tree | _noted(part, "extra_content"))
        elif part.thought:
            if notes_of(part).get("origin", origin) != origin:
                continue
            if field := notes_of(part).get("reasoning_field"):
                reasoning[field] = part.text
            reasoning |= _noted(part, "reasoning_details")
        else:
            said.append(_block(part))
            extra |= _noted(part, "extra_content")
    if said or calls:
        # Every compatible server takes a string; not all take a list.
        is_text = all(block["type"] == "text" for block in said)
        yield {
            "role": "assistant" if content.role == "model" else "user",
            "content": "\n\n".join(block["text"] for block in said) if is_text else said,
            **({"tool_calls": calls} if calls else {}),
            # Servers demand their reasoning back around tool calls, and some refuse it elsewhere.
            **(reasoning if calls or has_tools else {}),
            **extra,
        }


def _noted(part: Part, name: str) -> Json:
    return {name: note} if (note := notes_of(part).get(name)) else {}


def _block(part: Part) -> Json:
    if (blob := part.inline_data) is not None:
        url = data_url(blob)
        if blob.mime_type == "application/pdf":
            file = {"filename": blob.display_name or "document.pdf", "file_data": url}
            return {"type": "file", "file": file}
        return {"type": "image_url", "image_url": {"url": url}}
    if part.file_data:
        return {"type": "image_url", "image_url": {"url": part.file_data.file_uri}}
    return {"type": "text", "text": part.text}


class _ThinkTags:
    """Some servers leave a model's thinking at the start of its text, between these tags."""

    _OPEN, _CLOSE = "<think>", "</think>"

    def __init__(self) -> None:
        self._state: Literal["start", "thinking", "after", "answer"] = "start"
        self._held = ""  # what may be the beginning of a tag

    def split(self, part: Part) -> Iterator[Part]:
        if part.thought or self._state == "answer":
            yield part
            return
        text, self._held = self._held + (part.text or ""), ""
        if self._state == "start":
            if text.lstrip().startswith(self._OPEN):
                self._state, text = "thinking", text.lstrip().removeprefix(self._OPEN)
            elif self._OPEN.startswith(text.lstrip()):
                self._held = text
                return
        if self._state == "thinking":
            thought, closed, text = text.partition(self._CLOSE)
            if closed:
                self._state = "after"
            elif (tag := thought.rfind("<")) >= 0 and self._CLOSE.startswith(thought[tag:]):
                thought, self._held = thought[:tag], thought[tag:]
            yield from _texts(thought, thought=True)
        if text := text.lstrip() if self._state == "after" else text:
            self._state = "answer"
            yield Part(text=text)

    def rest(self) -> Iterator[Part]:
        held, self._held = self._held, ""
        return _texts(held, thought=self._state == "thinking")


class ChatReplyParser(ReplyParser):
    def __init__(self, body: Json, origin: str) -> None:
        super().__init__(body, origin)
        self._think_tags = _ThinkTags()
        self._reported: Json = {}
        self._tier: str | None = None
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
        self._tier = tree.get("service_tier") or self._tier
        if tree.get("usage"):
            self._reported, self._usage = tree["usage"], _usage(tree["usage"])
        # With the option `n` there are several replies, and only the first is ours.
        choice = next((each for each in tree.get("choices") or () if not each.get("index")), None)
        if choice is None:
            return []
        self._read_finish(choice)
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._calls.read(call)
            self.written.append(str((call.get("function") or {}).get("arguments") or ""))
        if function := delta.get("function_call"):
            self._calls.read({"function": function})
        for detail in delta.get("reasoning_details") or ():
            self._read_detail(detail)
        self._extra_content = delta.get("extra_content") or self._extra_content
        self._refused |= bool(delta.get("refusal"))
        said = _texts(delta.get("content") or delta.get("refusal"))
        parts = [part for each in said for part in self._think_tags.split(each)]
        if choice.get("finish_reason"):
            parts += self._think_tags.rest()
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

    def is_over(self) -> bool:
        return self._finish is not None

    def tokens(self) -> Tokens | None:
        if (tokens := Tokens.of(Event(usage_metadata=self._usage))) is None:
            return None
        details = self._reported.get("prompt_tokens_details") or {}
        return attrs.evolve(
            tokens,
            cache_write_tokens=details.get("cache_write_tokens") or 0,
            reported=("chat", {"usage": self._reported}),
            tier={"service_tier": self._tier},
        )

    def whole(self) -> Event:
        assert self._finish is not None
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
                    origin=self.origin,
                )
            )
        if text:
            parts.append(with_notes(Part(text=text), extra_content=self._extra_content))
        reason = self._reason(self._finish, bool(text), bool(calls))
        is_full = reason == FinishReason.MAX_TOKENS and self._filled_window()
        return Event(
            content=Content("model", [*parts, *calls]),
            finish_reason=reason,
            error_message=WINDOW_FULL if is_full else None,
            usage_metadata=self._usage,
            model_version=self._model,
        )

    def _filled_window(self) -> bool:
        if self._finish in ("model_length", "model_context_window_exceeded"):
            return True
        if self._usage is None or self._usage.candidates_token_count == self._token_limit:
            return False
        return filled_window(self._usage.total_token_count)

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
