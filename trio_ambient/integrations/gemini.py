"""Models behind Google's Gemini API, reached with an API key."""

import base64
import json
import re
from collections.abc import AsyncIterable
from itertools import groupby
from typing import Any

import attrs

from ..agents.llm.model import ModelRequest, ReplyEnding, ending_of
from ..agents.metering import Tokens
from ..errors import missing_extra
from ..events import Content, Event, FinishReason, Part, wire
from ._provider.notes import notes_of, with_notes, without_notes
from ._provider.schemas import tool_schema

try:
    from google import genai
    from google.genai import types

    from ._provider.model import Json, ProviderModel, ReplyParser, encodable
except ImportError as error:  # not ModuleNotFoundError: other packages share `google`
    raise missing_extra("gemini", "GeminiModel") from error

__all__ = ["GeminiModel"]

_API_URL = "https://generativelanguage.googleapis.com"
# Google's stand-in for the signature of a call that another model made.
_NO_SIGNATURE = b"skip_thought_signature_validator"

# Events take their shape from Gemini, so these need no translation.
_CANDIDATE_FIELDS = {
    "content",
    "finish_reason",
    "avg_logprobs",
    "grounding_metadata",
    "citation_metadata",
}


class _GeminiReplyParser(ReplyParser):
    def __init__(self, body: Json, origin: str) -> None:
        super().__init__(body, origin)
        self._begun: list[Part] = body["begun"]
        self._token: bytes | None = None
        self._parts: list[Part] = []
        self._latest: Json = {}

    def read(self, chunk: types.GenerateContentResponse) -> list[Part]:
        fields = _dump(chunk, {"usage_metadata", "model_version"})
        if chunk.candidates:
            fields |= _dump(chunk.candidates[0], _CANDIDATE_FIELDS)
            self._token = chunk.candidates[0].continuation_token or self._token
        elif chunk.prompt_feedback and (blocked := chunk.prompt_feedback.block_reason):
            # A blocked prompt is a refusal, even when its reason is only "OTHER".
            is_refusal = ending_of(blocked.value) is ReplyEnding.REFUSED
            fields["finishReason"] = blocked.value if is_refusal else FinishReason.SAFETY
        content = _event({"content": fields.pop("content", None)}).content
        parts = content.parts if content else ()
        self._latest |= fields
        self._parts += parts
        return [Part(text=part.text, thought=part.thought) for part in parts if part.text]

    def is_over(self) -> bool:
        return "finishReason" in self._latest

    def tokens(self) -> Tokens | None:
        return Tokens.of(_event(self._latest))

    def whole(self) -> Event:
        event = _event(self._latest)
        if not (event.finish_reason == "CONTINUATION" and self._token):
            parts = _joined([*self._begun, *self._parts])
            return attrs.evolve(event, content=Content("model", parts))
        # The reply is paused, and goes on in the next request. What it has so far is kept in a
        # note, where nobody takes it for an answer, until the last request's event has the whole.
        so_far = json.loads(wire.dumps(Event(content=Content("model", _joined(self._parts)))))
        piece = {"content": so_far["content"], "token": base64.b64encode(self._token).decode()}
        note = with_notes(Part(thought=True), continuation=piece)
        return attrs.evolve(event, content=Content("model", [note]), finish_reason="PAUSE_TURN")


class GeminiModel(ProviderModel):
    """A model behind the Gemini API.

    A very long reply takes several requests, and each counts toward budgets and
    ``max_model_calls``.

    Args:
        name: The provider's name for the model.
        base_url: Another server. It is not sent the key or headers in the provider's variables.
        api_key: By default, ``GEMINI_API_KEY``.
        timeout: The longest silence, in seconds.
        max_retries: For requests that fail before their reply begins, outside a run that has a
            ``Retry``.
        options: Fields of ``GenerateContentConfig``.
        headers: Sent with each request.
        schema_with_tools: Whether the server can enforce a typed answer in a request that also
            offers tools. By default, from ``gemini-3`` on. If not, the schema is enforced
            only in a request without tools that corrects a bad answer.
    """

    provider_name = "gcp.gemini"
    _key_variable = "GEMINI_API_KEY"
    _parser_type = _GeminiReplyParser

    def _key_header(self) -> dict[str, str]:
        return {"x-goog-api-key": self._key}

    def _make_client(self, base_url: str | None) -> str:
        self._config = types.GenerateContentConfig(
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            **self._options,
        )
        # The SDK's own follow-up requests would pass by the budgets and `max_model_calls`.
        self._config.automatic_continuation = False
        # The SDK works under Trio only with our HTTP client and a key: Vertex AI needs asyncio.
        # It is given no timeout, which it would send as a deadline for the whole reply.
        http_options = types.HttpOptions(base_url=base_url, httpx_async_client=self._http)
        self._client = genai.Client(vertexai=False, api_key=self._key, http_options=http_options)
        return base_url or _API_URL

    def _takes_schema_with_tools(self) -> bool:
        version = re.search(r"gemini-(\d+)", self.name)
        return version is not None and int(version[1]) >= 3

    def _body(self, request: ModelRequest) -> Json:
        functions = [
            {
                "name": t.name,
                "description": t.description,
                "parameters_json_schema": tool_schema(t.parameters),
            }
            for t in request.tools
        ]
        ours = encodable({"instruction": request.instruction, "functions": functions})
        config = self._config.model_copy()
        config.system_instruction = ours["instruction"] or None
        own = [types.Tool(function_declarations=ours["functions"])] if functions else []
        schema, tools = self._schema_and_tools(request, [*(config.tools or ()), *own])
        config.tools = tools or None
        if schema and not tools:
            config.tool_config = None  # it is refused in a request with no tools
        if schema and not config.response_mime_type:
            config.response_mime_type = "application/json"
            config.response_json_schema = encodable(dict(schema))
        contents, pieces = _without_paused_reply(request.contents)
        if pieces:
            config.continuation_token = base64.b64decode(pieces[-1]["token"])
        so_far = [_event({"content": piece["content"]}).content for piece in pieces]
        if re.search(r"gemini-(?![12]\.)", self.name):
            contents = [*map(_with_signed_calls, contents)]
        return {
            "contents": [*map(_content, contents)],
            "config": config,
            "begun": [part for content in so_far if content for part in content.parts],
        }

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        return await self._client.aio.models.generate_content_stream(
            model=self.name, contents=body["contents"], config=body["config"]
        )


def _without_paused_reply(contents: tuple[Content, ...]) -> tuple[list[Content], list[Json]]:
    """The contents as they were when that reply began, and the pieces that it has so far."""
    *before, last = contents
    pieces = [piece for part in last.parts if (piece := notes_of(part).get("continuation"))]
    return before if pieces else [*contents], pieces


def _with_signed_calls(content: Content) -> Content:
    """From version 3 on, Gemini refuses a reply whose first call has no signature."""
    parts = list(content.parts)
    first = next((n for n, part in enumerate(parts) if part.function_call), None)
    if first is not None and not parts[first].thought_signature:
        parts[first] = attrs.evolve(parts[first], thought_signature=_NO_SIGNATURE)
    return Content(content.role, parts)


def _content(content: Content) -> types.Content:
    # Only other providers' parts have notes, and their thoughts mean nothing to Gemini.
    parts = [without_notes(part) for part in content.parts if not (part.thought and notes_of(part))]
    content = Content(content.role, parts or [Part(text="[An empty message.]")])
    tree = encodable(json.loads(wire.dumps(Event(content=content))))["content"]
    for part in tree["parts"]:
        call = part.get("functionCall") or part.get("functionResponse") or {}
        if call.get("id", "").startswith("adk-"):  # Gemini gave no id, so it expects none
            del call["id"]
    return types.Content.model_validate_json(json.dumps(tree))


def _dump(value: Any, fields: set[str]) -> Json:
    tree: Json = value.model_dump(mode="json", include=fields, by_alias=True, exclude_none=True)
    return tree


def _event(tree: Json) -> Event:
    return wire.loads(json.dumps(tree), "adk-python")


def _joined(parts: list[Part]) -> list[Part]:
    """Runs of plain text become one part. A part with a signature must go back as it came."""
    joined: list[Part] = []
    for shape, run in groupby(parts, lambda part: attrs.evolve(part, text=None)):
        if shape != Part(thought=shape.thought):
            joined += run
        elif text := "".join(part.text or "" for part in run):
            joined.append(attrs.evolve(shape, text=text))
    return joined
