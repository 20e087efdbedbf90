"""OpenAI's Responses API, used without state: the session has all that a request needs.

Each item of a reply becomes one part, with a note of what else the item had. The model that wrote
it is sent the item as it was, reasoning included. Any other is sent only its text or its call.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from ...agents.llm.history import as_json
from ...agents.llm.json_text import parse_arguments
from ...agents.llm.model import WINDOW_FULL, ModelRequest, finish_reason
from ...agents.metering import Tokens
from ...events import Content, Event, FinishReason, FunctionCall, Part, UsageMetadata
from .._provider.errors import StreamError
from .._provider.model import Json, ReplyParser, encodable
from .._provider.notes import notes_of, with_notes
from .common import answer_schema, data_url, filled_window, sendable_id

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_TEXTS = ("response.output_text.delta", "response.refusal.delta")
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


def responses_body(
    request: ModelRequest,
    schema: Mapping[str, Any] | None,
    tools: list[Json],
    options: Json,
    origin: str,
) -> Json:
    body: Json = {
        "input": [item for content in request.contents for item in _items(content, origin)],
        "store": False,
        "include": sorted({"reasoning.encrypted_content", *options.pop("include", ())}),
    }
    if request.instruction:
        body["instructions"] = request.instruction
    if tools:
        body["tools"] = [*map(_flat_tool, tools)]
    if schema:
        answer = {"format": {"type": "json_schema", **answer_schema(schema)}}
        body["text"] = answer | options.pop("text", {})
    # The commonest options may be spelled as in Chat Completions, so one set suits both APIs.
    for name in ("max_tokens", "max_completion_tokens"):
        if name in options:
            options["max_output_tokens"] = options.pop(name)
    if effort := options.pop("reasoning_effort", None):
        options["reasoning"] = {"effort": effort, **options.get("reasoning", {})}
    if isinstance(choice := options.get("tool_choice"), dict) and "function" in choice:
        options["tool_choice"] = {"type": "function", **choice["function"]}
    return encodable(body) | options


def _flat_tool(tool: Json) -> Json:
    # Strict is this API's default, and it would make a tool's optional arguments required.
    return {"type": "function", "strict": False, **tool["function"]} if "function" in tool else tool


def _items(content: Content, origin: str) -> Iterator[Json]:
    if content.role == "model":
        yield from filter(None, (_model_item(part, origin) for part in content.parts))
        return
    for are_results, parts in groupby(content.parts, lambda part: bool(part.function_response)):
        if not are_results:
            if blocks := [_input_block(part) for part in parts if not part.thought]:
                yield {"role": "user", "content": blocks}
            continue
        for result in filter(None, (part.function_response for part in parts)):
            output = {"call_id": sendable_id(result.id), "output": as_json(result.response)}
            yield {"type": "function_call_output", **output}


def _model_item(part: Part, origin: str) -> Json | None:
    notes = notes_of(part)
    item: Json = notes.get("item", {}) if notes.get("origin") == origin else {}
    if call := part.function_call:
        said = {"call_id": sendable_id(call.id), "name": call.name, "arguments": as_json(call.args)}
        return {**item, "type": "function_call", **said}
    if part.thought:
        return item
    if not part.text:
        return None
    if not item.get("id"):
        return {**item, "role": "assistant", "content": part.text}
    return {**item, "content": [{"type": "output_text", "text": part.text, "annotations": []}]}


def _input_block(part: Part) -> Json:
    if (blob := part.inline_data) and blob.mime_type == "application/pdf":
        name = blob.display_name or "document.pdf"
        return {"type": "input_file", "filename": name, "file_data": data_url(blob)}
    if url := data_url(blob) if blob else part.file_data and part.file_data.file_uri:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_text", "text": part.text}


class ResponsesReplyParser(ReplyParser):
    def __init__(self, body: Json, origin: str) -> None:
        super().__init__(body, origin)
        self._token_limit = body.get("max_output_tokens")
        self._done: list[Json] = []
        self._response: Json | None = None

    def read(self, chunk: Any) -> list[Part]:
        event = chunk.to_dict(warnings=False)
        kind = event.get("type")
        if kind in _TEXTS or kind in _THOUGHTS:
            return [Part(text=event["delta"], thought=kind in _THOUGHTS)] if event["delta"] else []
        if kind == "response.function_call_arguments.delta":
            self.written.append(event["delta"])
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
        elif kind == "error":
            raise StreamError(event)
        elif kind in _ENDS:
            response = event["response"]
            if kind != "response.failed" or response.get("usage"):
                self._response = {"status": kind.removeprefix("response.")} | response
            if kind == "response.failed":
                raise StreamError(response.get("error") or {})
        return []

    def is_over(self) -> bool:
        return self._response is not None

    @property
    def _output(self) -> list[Json]:
        """An item that was cut off is only in the last event, which some servers leave empty."""
        last = (self._response or {}).get("output") or []
        return [*self._done, *last[len(self._done) :]]

    def tokens(self) -> Tokens | None:
        if self._response is None or not (usage := self._response.get("usage")):
            return None
        details = usage.get("input_tokens_details") or {}
        kinds = [(item["type"], (item.get("action") or {}).get("type")) for item in self._output]
        return Tokens(
            usage.get("input_tokens") or 0,
            usage.get("output_tokens") or 0,
            details.get("cached_tokens") or 0,
            details.get("cache_write_tokens") or 0,
            # Opening a page, or looking in one, is not billed as a search.
            sum(kind == "web_search_call" and does in ("search", None) for kind, does in kinds),
            sum(kind == "file_search_call" for kind, _ in kinds),
            reported=("responses", {"usage": usage}),
            tier={"service_tier": self._response.get("service_tier")},
        )

    def whole(self) -> Event:
        assert self._response is not None
        reason, usage = self._reason(self._response), self._usage(self._response)
        is_full = (
            reason == FinishReason.MAX_TOKENS
            and usage is not None
            and usage.candidates_token_count != self._token_limit
            and filled_window(usage.total_token_count)
        )
        return Event(
            content=Content("model", filter(None, map(self._part, self._output))),
            finish_reason=reason,
            error_message=WINDOW_FULL if is_full else None,
            usage_metadata=usage,
            model_version=self._response.get("model"),
        )

    def _usage(self, response: Json) -> UsageMetadata | None:
        if (tokens := self.tokens()) is None:
            return None
        details = response["usage"].get("output_tokens_details") or {}
        return UsageMetadata(
            prompt_token_count=tokens.input_tokens,
            candidates_token_count=tokens.output_tokens,
            total_token_count=tokens.input_tokens + tokens.output_tokens,
            cached_content_token_count=tokens.cache_read_tokens,
            thoughts_token_count=details.get("reasoning_tokens"),
        )

    def _reason(self, response: Json) -> FinishReason | str:
        if response["status"] != "completed":
            why = (response.get("incomplete_details") or {}).get("reason")
            return finish_reason(why or response["status"])
        messages = [item for item in self._output if item["type"] == "message"]
        if any(block["type"] == "refusal" for item in messages for block in item["content"]):
            return FinishReason.SAFETY
        return FinishReason.STOP

    def _part(self, item: Json) -> Part | None:
        rest = {key: value for key, value in item.items() if value is not None}
        if item["type"] == "function_call":
            args = parse_arguments(rest.pop("arguments", ""))
            part = Part(function_call=FunctionCall(item["name"], args, rest.pop("call_id", None)))
        elif item["type"] == "message":
            if not (text := _text_of(rest.pop("content", ()), "")):
                return None
            # Commentary comes before the answer, and is no part of it.
            if item.get("phase") == "commentary":
                return with_notes(Part(text=text, thought=True), item=item, origin=self.origin)
            part = Part(text=text)
        elif item["type"] == "reasoning":
            text = _text_of([*rest.get("summary", ()), *rest.get("content", ())], "\n\n")
            part = Part(text=text or None, thought=True)
            if not (rest.get("encrypted_content") or rest.get("content")):
                rest = {}  # only its id could go back, and nothing is stored under that
        else:  # the work of OpenAI's own tools. Like a thought, it is for this model alone.
            part = Part(thought=True)
        return with_notes(part, item=rest, origin=self.origin)


def _text_of(blocks: list[Json], separator: str) -> str:
    return separator.join(block.get("text") or block.get("refusal") or "" for block in blocks)
