"""Models behind OpenAI's Chat Completions API, which Ollama, vLLM and llama.cpp also serve."""

import base64
import hashlib
from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from ...agents.llm.history import as_json
from ...agents.llm.model import ModelRequest
from ...errors import missing_extra
from ...events import Content, Part
from .._provider.notes import notes_of
from .._provider.schemas import closed, is_fixed, subschemas

try:
    import openai

    from .._provider.model import Json, ProviderModel, encodable
    from .chat import OpenAIReplyParser
except ModuleNotFoundError as error:
    raise missing_extra("openai", "OpenAIModel") from error

__all__ = ["OpenAIModel"]

# A schema with any other keyword may be refused in strict mode, so it is sent as a guide.
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class OpenAIModel(ProviderModel):
    """A model behind OpenAI's API, or a compatible server.

    Args:
        name: The provider's name for the model.
        base_url: Another server. It is not sent the key or headers in the provider's variables.
        api_key: By default, ``OPENAI_API_KEY``.
        timeout: The longest silence, in seconds.
        max_retries: For requests that fail before their reply begins, outside a run that has a
            ``Retry``.
        options: Fields of each request's body, such as ``temperature``.
        headers: Sent with each request.
        schema_with_tools: Whether the server can enforce a typed answer in a request that also
            offers tools. By default, only where that is known to work.
    """

    provider_name = "openai"
    _key_variable = "OPENAI_API_KEY"
    _parser_type = OpenAIReplyParser
    _headers_variable = "OPENAI_CUSTOM_HEADERS"
    _account_headers = ("openai-organization", "openai-project")

    def accepts(self, part: Part) -> bool:
        """Text, images other than SVG, and inline PDFs."""
        if (media := part.inline_data or part.file_data) is None:
            is_call = part.function_call or part.function_response
            return bool(is_call or part.thought or part.text is not None)
        kind = media.mime_type or ""
        is_image = kind.startswith("image/") and not kind.startswith("image/svg")
        return is_image or (kind == "application/pdf" and part.inline_data is not None)

    def _key_header(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"}

    def _make_client(self, base_url: str | None) -> str:
        client = openai.AsyncOpenAI(
            base_url=base_url, api_key=self._key, max_retries=0, http_client=self._http
        )
        self._completions: Any = client.chat.completions  # a slow import, so not left to a run
        return str(client.base_url)

    def _takes_schema_with_tools(self) -> bool:
        host = urlsplit(self._api_url).hostname or ""
        return host.endswith((".openai.com", ".openai.azure.com"))

    def _body(self, request: ModelRequest) -> Json:
        self._check_parts(request)
        options = dict(self._options)
        given = list(options.pop("tools", None) or ())
        given_names = {tool.get("function", {}).get("name") for tool in given}
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in request.tools
            if tool.name not in given_names
        ]
        own = [{"type": "function", "function": function} for function in functions]
        schema, tools = self._schema_and_tools(request, own + given)
        system = [{"role": "system", "content": request.instruction}] if request.instruction else []
        messages = [m for content in request.contents for m in _messages(content, bool(tools))]
        body: Json = {"messages": system + messages}
        if (streaming := options.pop("stream_options", {})) is not None:
            body["stream_options"] = {"include_usage": True, **streaming}
        if tools:
            body["tools"] = tools
        elif schema:  # these are refused in a request with no tools
            options.pop("tool_choice", None)
            options.pop("parallel_tool_calls", None)
        if schema:
            body["response_format"] = _response_format(schema)
        return encodable(body) | options

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        stream: AsyncIterable[Any] = await self._completions.create(
            model=self.name, stream=True, messages=[], extra_body=body
        )
        return stream


def _response_format(output_schema: Mapping[str, Any]) -> Json:
    schema = closed(output_schema)
    strict = is_fixed(schema) and all(
        each.keys() <= _STRICT_KEYWORDS
        and set(each.get("required", ())) == set(each.get("properties", ()))
        and ("$ref" not in each or len(each) == 1)
        for each in subschemas(schema)
    )
    named = {"name": "answer", "schema": schema, "strict": strict}
    return {"type": "json_schema", "json_schema": named}


def _messages(content: Content, has_tools: bool) -> Iterator[Json]:
    said, calls = [], []
    reasoning: Json = {}
    extra: Json = {}
    for part in content.parts:
        if result := part.function_response:
            text = as_json(result.response)
            yield {"role": "tool", "tool_call_id": _call_id(result.id), "content": text}
        elif call := part.function_call:
            function = {"name": call.name, "arguments": as_json(call.args)}
            tree = {"id": _call_id(call.id), "type": "function", "function": function}
            calls.append(tree | _noted(part, "extra_content"))
        elif part.thought:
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


def _call_id(call_id: str | None) -> str | None:
    """An id that we made up goes out as nine letters and digits, the only form Mistral takes."""
    if call_id and call_id.startswith("adk-"):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
    return call_id


def _block(part: Part) -> Json:
    if (blob := part.inline_data) is not None:
        url = f"data:{blob.mime_type};base64,{base64.b64encode(blob.data).decode()}"
        if blob.mime_type == "application/pdf":
            file = {"filename": blob.display_name or "document.pdf", "file_data": url}
            return {"type": "file", "file": file}
        return {"type": "image_url", "image_url": {"url": url}}
    if part.file_data:
        return {"type": "image_url", "image_url": {"url": part.file_data.file_uri}}
    return {"type": "text", "text": part.text}
