"""What the model integrations share: the constructor, the request's life, and its retries."""

import itertools
import json
import os
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import urlsplit

import attrs
import httpx2
import trio

from ...agents.llm.model import EmitPart, ModelRequest
from ...agents.llm.window import request_tokens, text_tokens
from ...agents.metering import Tokens, runtime_retries
from ...errors import AmbientError, advise_retry, retry_advice
from ...events import Event, Part
from ...values import in_seconds
from .._secrets import header_secrets
from .errors import SchemaRefused, model_error
from .http import closing_responses, new_client, unwind

Json = dict[str, Any]

_NO_KEY = "no-api-key"  # the SDKs insist on one, and local servers ignore it
_FIRST_RETRY_SECONDS = 0.5
# A longer wait is left to the run's `Retry`, because a run holds no slot while it waits there.
_MAX_RETRY_SECONDS = 60.0
_PROTOCOL_HEADERS = {"content-type", "anthropic-version"}


class ReplyParser(ABC):
    """Puts the reply to the request ``body`` together from one provider's chunks."""

    def __init__(self, body: Json, origin: str) -> None:
        self.origin = origin
        self.has_begun = False
        self.has_timed_out = False
        self.written: list[str] = []  # the pieces of text and of arguments so far

    @abstractmethod
    def read(self, chunk: Any) -> list[Part]:
        """Take in a chunk, and return the pieces of text that it brought."""

    @abstractmethod
    def is_over(self) -> bool:
        """Whether the provider has said that the reply is over."""

    @abstractmethod
    def tokens(self) -> Tokens | None:
        """What the provider has counted so far."""

    @abstractmethod
    def whole(self) -> Event:
        """The reply, once it is over."""

    def cost(self, request: ModelRequest, was_cancelled: bool) -> Tokens | None:
        """The provider's count, or an estimate for a request that it bills but has not counted."""
        counted = self.tokens()
        if counted and self.is_over():
            return counted
        if not (self.written or self.is_over() or self.has_timed_out or was_cancelled):
            return counted
        counted = counted or Tokens(request_tokens(request), 0)
        written = max(counted.output_tokens, text_tokens("".join(self.written)))
        return attrs.evolve(counted, output_tokens=written)


class ProviderModel(ABC):
    provider_name: str  # for traces, as OpenTelemetry's GenAI conventions spell it
    _key_variable: ClassVar[str]
    _parser_type: type[ReplyParser]
    _headers_variable: ClassVar[str | None] = None  # the SDK reads "Name: value" lines from it
    _account_headers: ClassVar[tuple[str, ...]] = ()  # the SDK fills these from other variables

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float | timedelta = 600.0,
        max_retries: int = 2,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        schema_with_tools: bool | None = None,
    ) -> None:
        if max_retries < 0:
            raise ValueError(f"max_retries must be at least 0, not {max_retries!r}")
        self.name = name
        self._max_retries = max_retries
        self._options = dict(options or {})
        if api_key is None and base_url is None:  # the provider's key goes to no other server
            api_key = os.environ.get(self._key_variable)
        self._key = (api_key or "").strip() or _NO_KEY
        if self._key == _NO_KEY and base_url is None:
            raise ValueError(f"model {name!r} needs api_key=, or {self._key_variable} to be set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"the API key for {name!r} has characters that no header can carry")
        self._secrets = [self._key, *header_secrets(headers or {})]
        if base_url is None:
            self._http = new_client(in_seconds(timeout), drop=(), add=headers or {})
        else:
            # The key is added again, since a header from the environment may have replaced it.
            own = {**self._key_header(), **(headers or {})}
            self._http = new_client(in_seconds(timeout), drop=self._environment_headers(), add=own)
        self._api_url = self._make_client(base_url)
        # Reasoning is signed or encrypted for the model that wrote it, so it is stored with this.
        self._origin = f"{urlsplit(self._api_url).hostname}/{name}"
        self._schema_with_tools = (
            self._takes_schema_with_tools() if schema_with_tools is None else schema_with_tools
        )

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """Stream one reply. Cancellation closes the connection, which ends the request."""
        try:
            return await self._with_retries(request, emit)
        except SchemaRefused:
            if request.output_schema is None:
                raise
        # Providers have limits on a schema that they do not publish. The instruction has it too.
        await request._charge.check_budgets()
        return await self._with_retries(attrs.evolve(request, output_schema=None), emit)

    async def _with_retries(self, request: ModelRequest, emit: EmitPart) -> Event:
        body = self._body(request)
        retries_left = 0 if runtime_retries.get() else self._max_retries
        for retry in itertools.count():
            reply, was_cancelled = self._parser_type(body, self._origin), False
            try:
                await self._stream(body, reply, emit)
                break
            except trio.Cancelled:
                was_cancelled = True
                raise
            except AmbientError as error:
                permanent, after = retry_advice(error)
                if (
                    reply.has_begun
                    or permanent
                    or retry >= retries_left
                    or after > _MAX_RETRY_SECONDS
                ):
                    raise
            finally:
                if tokens := reply.cost(request, was_cancelled):
                    request._charge.record(tokens)
            await trio.sleep(after or _backoff(retry))
            await request._charge.check_budgets()
        if not reply.is_over():
            raise AmbientError("model.stream_cut", f"the reply of {self.name!r} was cut off")
        return reply.whole()

    def accepts(self, part: Part) -> bool:
        """Whether the provider can be sent this part."""
        return True

    @abstractmethod
    def _key_header(self) -> dict[str, str]: ...

    @abstractmethod
    def _make_client(self, base_url: str | None) -> str:
        """Make the SDK's client, with its retries off, and return the address that it will use."""

    @abstractmethod
    def _takes_schema_with_tools(self) -> bool: ...

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json: ...

    @abstractmethod
    async def _send(self, body: Json) -> AsyncIterable[Any]: ...

    def _check_parts(self, request: ModelRequest) -> None:
        for content in request.contents:
            for part in content.parts:
                if not self.accepts(part):
                    media = part.inline_data or part.file_data
                    kind = f"{media.mime_type!r} data" if media else "code parts"
                    message = f"{type(self).__name__} cannot be sent {kind}"
                    error = AmbientError("model.unsupported_content", message)
                    raise advise_retry(error, permanent=True)

    def _schema_and_tools(
        self, request: ModelRequest, tools: list[Any]
    ) -> tuple[Mapping[str, Any] | None, list[Any]]:
        """Some servers refuse the two together, and others then never call a tool.

        They get the tools until an answer is not valid, and then the schema to correct it with.
        """
        if request.output_schema is None or not tools or self._schema_with_tools:
            return request.output_schema, tools
        return (request.output_schema, []) if request.is_correction else (None, tools)

    def _environment_headers(self) -> set[str]:
        lines = os.environ.get(self._headers_variable, "") if self._headers_variable else ""
        names = {line.partition(":")[0].strip().lower() for line in lines.split("\n")}
        return {*self._account_headers, *names} - _PROTOCOL_HEADERS

    async def _stream(self, body: Json, reply: ReplyParser, emit: EmitPart) -> None:
        async with closing_responses():
            with self._provider_errors(reply):
                chunks = aiter(await self._send(body))
            try:
                while (parts := await self._next_parts(chunks, reply)) is not None:
                    for part in parts:
                        await emit(part)
            finally:
                await unwind(chunks)

    async def _next_parts(
        self, chunks: AsyncIterator[Any], reply: ReplyParser
    ) -> list[Part] | None:
        with self._provider_errors(reply):
            if (chunk := await anext(chunks, None)) is None:
                return None
            reply.has_begun = True
            parts = reply.read(chunk)
            reply.written += [part.text for part in parts if part.text]
            return parts

    @contextmanager
    def _provider_errors(self, reply: ReplyParser) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reply.has_timed_out = _is_timeout(error)
            failure = model_error(self.name, error, self._secrets)
            raise failure from failure.__cause__

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def _is_timeout(error: BaseException | None) -> bool:
    """Whether the request was sent and then met with silence. Some SDKs wrap that error."""
    return error is not None and (
        isinstance(error, httpx2.ReadTimeout) or _is_timeout(error.__cause__)
    )


def _backoff(retry: int) -> float:
    return min(_FIRST_RETRY_SECONDS * 2.0 ** min(retry, 10), _MAX_RETRY_SECONDS) * random.uniform(
        0.75, 1
    )


def encodable(body: Json) -> Json:
    """``body`` with ``?`` for each lone surrogate, which JSON lets in and UTF-8 cannot carry."""
    text = json.dumps(body, ensure_ascii=False, default=str)
    clean: Json = json.loads(text.encode(errors="replace"))
    return clean
