"""Models behind OpenAI's API, or a compatible server such as Ollama, vLLM or llama.cpp."""

from collections.abc import AsyncIterable, Mapping
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import urlsplit

from ...agents.llm.model import ModelRequest
from ...errors import missing_extra
from ...events import Part
from .._provider.schemas import tool_schema

try:
    import openai

    from .._provider.model import Json, ProviderModel
    from .chat import ChatReplyParser, chat_body
    from .responses import ResponsesReplyParser, responses_body
except ModuleNotFoundError as error:
    raise missing_extra("openai", "OpenAIModel") from error

__all__ = ["OpenAIModel"]

_CHAT_ONLY_OPTIONS = {
    *("audio", "frequency_penalty", "logit_bias", "logprobs", "modalities", "n", "prediction"),
    *("presence_penalty", "response_format", "seed", "stop", "stream_options", "verbosity"),
    "web_search_options",
}


class OpenAIModel(ProviderModel):
    """A model behind OpenAI's API, or a compatible server.

    A typed answer is enforced strictly if all its fields are required and its schema has only the
    basic keywords. Thinking between ``<think>`` tags at the start of a reply becomes a thought.

    Args:
        name: The provider's name for the model.
        api: ``"responses"``, which stores nothing at the provider, or ``"chat"``, for Chat
            Completions. By default it is the first at OpenAI's own address, unless ``options`` has
            a field that only the second takes, such as ``seed``. Elsewhere it is the second.
        base_url: Another server. It is not sent the key or headers in the provider's variables.
        api_key: By default, ``OPENAI_API_KEY``.
        timeout: The longest silence, in seconds.
        max_retries: For requests that fail before their reply begins, outside a run that has a
            ``Retry``.
        options: Fields of each request's body, such as ``temperature``. ``tools`` here are
            added to the agent's own. ``stream_options=None`` is for a server that refuses them.
        headers: Sent with each request.
        schema_with_tools: Whether the server can enforce a typed answer in a request that also
            offers tools. By default, only at OpenAI and Azure. If not, the schema is enforced
            only in a request without tools that corrects a bad answer.
    """

    provider_name = "openai"
    _key_variable = "OPENAI_API_KEY"
    _headers_variable = "OPENAI_CUSTOM_HEADERS"
    _account_headers = ("openai-organization", "openai-project")

    def __init__(
        self,
        name: str,
        *,
        api: Literal["responses", "chat"] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float | timedelta = 600.0,
        max_retries: int = 2,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        schema_with_tools: bool | None = None,
    ) -> None:
        if api not in ("responses", "chat", None):
            raise ValueError(f"api is 'responses' or 'chat', not {api!r}")
        self.api = api
        super().__init__(
            name,
            base_url=base_url,
            api_key=api_key,
            timeout=timeout,
            max_retries=max_retries,
            options=options,
            headers=headers,
            schema_with_tools=schema_with_tools,
        )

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
        if self.api is None:
            is_openai = f".{client.base_url.host}".endswith(".api.openai.com")
            suits = is_openai and _CHAT_ONLY_OPTIONS.isdisjoint(self._options)
            self.api = "responses" if suits else "chat"
        is_chat = self.api == "chat"
        self._parser_type = ChatReplyParser if is_chat else ResponsesReplyParser
        # This is a slow import, so it is not left to a run.
        self._endpoint: Any = client.chat.completions if is_chat else client.responses
        return str(client.base_url)

    def _takes_schema_with_tools(self) -> bool:
        host = urlsplit(self._api_url).hostname or ""
        return host.endswith((".openai.com", ".openai.azure.com"))

    def _body(self, request: ModelRequest) -> Json:
        self._check_parts(request)
        options = dict(self._options)
        given = list(options.pop("tools", None) or ())
        given_names = {tool.get("function", tool).get("name") for tool in given}
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool_schema(tool.parameters),
            }
            for tool in request.tools
            if tool.name not in given_names
        ]
        own = [{"type": "function", "function": function} for function in functions]
        schema, tools = self._schema_and_tools(request, own + given)
        if schema and not tools:  # these are refused in a request with no tools
            options.pop("tool_choice", None)
            options.pop("parallel_tool_calls", None)
        make_body = chat_body if self.api == "chat" else responses_body
        return make_body(request, schema, tools, options, self._origin)

    async def _send(self, body: Json) -> AsyncIterable[Any]:
        # The SDK insists on `messages`, which `extra_body` then replaces without checking it.
        required: Json = {"messages": []} if self.api == "chat" else {}
        stream: AsyncIterable[Any] = await self._endpoint.create(
            model=self.name, stream=True, extra_body=body, **required
        )
        return stream
