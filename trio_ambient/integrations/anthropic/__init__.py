"""Models behind Anthropic's Messages API."""

from collections.abc import AsyncIterable, Mapping
from typing import Any

from ...agents.llm.model import ModelRequest
from ...errors import missing_extra
from ...events import Part
from .._provider.schemas import closed, expanded, is_fixed, is_recursive, tool_schema

try:
    import anthropic

    from .._provider.model import Json, ProviderModel, encodable
    from .messages import Prefix, messages
    from .reply import AnthropicReplyParser
except ModuleNotFoundError as error:
    raise missing_extra("anthropic", "AnthropicModel") from error

__all__ = ["AnthropicModel"]

_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")
# Anthropic's limits on a schema that it enforces.
_MAX_UNIONS, _MAX_OPTIONAL_FIELDS = 16, 24


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's API.

    Its thinking is valid only behind the instruction, tools and messages that it was made with, and
    is left out once those change. A typed answer is not enforced by the provider if it is
    recursive, has ``Any`` or a free-form mapping, or has over 16 nullable or 24 optional fields.

    Args:
        name: The provider's name for the model.
        base_url: Another server. It is not sent the key or headers in the provider's variables.
        api_key: By default, ``ANTHROPIC_API_KEY``.
        timeout: The longest silence, in seconds.
        max_retries: For requests that fail before their reply begins, outside a run that has a
            ``Retry``.
        options: Fields of each request's body. ``max_tokens`` defaults to 8192.
            ``{"output_config": {"format": None}}`` keeps a typed answer from being enforced.
        headers: Sent with each request.
        schema_with_tools: Whether the server can enforce a typed answer in a request that also
            offers tools. By default, it can. If not, the schema is enforced
            only in a request without tools that corrects a bad answer.
    """

    provider_name = "anthropic"
    _key_variable = "ANTHROPIC_API_KEY"
    _parser_type = AnthropicReplyParser
    _headers_variable = "ANTHROPIC_CUSTOM_HEADERS"

    def accepts(self, part: Part) -> bool:
        """Text, PDFs, and JPEG, PNG, GIF and WebP images."""
        if media := part.inline_data or part.file_data:
            return media.mime_type in _MEDIA_TYPES
        is_call = part.function_call or part.function_response
        return bool(is_call or part.thought or part.text is not None)

    def _key_header(self) -> dict[str, str]:
        return {"X-Api-Key": self._key}

    def _make_client(self, base_url: str | None) -> str:
        client = anthropic.AsyncAnthropic(
            base_url=base_url, api_key=self._key, max_retries=0, http_client=self._http
        )
        self._messages: Any = client.messages  # a slow import, so not left to a run
        return str(client.base_url)

    def _takes_schema_with_tools(self) -> bool:
        return True

    def _body(self, request: ModelRequest) -> Json:
        self._check_parts(request)
        options = dict(self._options)
        given = list(options.pop("tools", None) or ())
        given_names = {tool.get("name") for tool in given}
        own = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": tool_schema(tool.parameters),
            }
            for tool in request.tools
            if tool.name not in given_names
        ]
        schema, tools = self._schema_and_tools(request, own + given)
        output = {"format": _output_format(schema), **(options.pop("output_config", None) or {})}
        ours = {
            "system": request.instruction if request.instruction.strip() else None,
            "tools": tools,
            "output_config": {name: value for name, value in output.items() if value is not None},
        }
        body = {name: value for name, value in ours.items() if value} | options
        return encodable(body | {"messages": messages(request.contents, Prefix(body))})

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        stream: AsyncIterable[Any] = await self._messages.create(
            model=self.name, max_tokens=8192, stream=True, messages=[], extra_body=body
        )
        return stream


def _output_format(output_schema: Mapping[str, Any] | None) -> Json | None:
    if output_schema is None:
        return None
    schema = closed(output_schema)
    # Anthropic cannot enforce these. The SDK would turn a free-form mapping into an empty one.
    if not is_fixed(schema) or is_recursive(schema):
        return None
    unions = optional = 0
    for each in expanded(schema, schema):
        unions += "anyOf" in each or "oneOf" in each or isinstance(each.get("type"), list)
        optional += len(each.get("properties", ())) - len(each.get("required", ()))
    if unions > _MAX_UNIONS or optional > _MAX_OPTIONAL_FIELDS:
        return None
    return {"type": "json_schema", "schema": anthropic.transform_schema(schema)}
