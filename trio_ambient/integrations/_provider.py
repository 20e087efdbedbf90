"""What the model integrations share: the connection, the stream's clean-up, and the errors."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..agents.llm.model import EmitPart, ModelRequest
from ..errors import AmbientError
from ..events import Event, Part
from ._http import closing_responses, new_client, unwind

Json = dict[str, Any]

_NO_KEY = "no-api-key"  # the SDKs insist on one, and local servers ignore it


class Reply(ABC):
    """Puts a reply together from one provider's chunks."""

    @abstractmethod
    def read(self, chunk: Any) -> list[Part]:
        """Take in a chunk, and return the pieces of text that it brought."""

    @abstractmethod
    def whole(self) -> Event | None:
        """``None`` if the provider has not said that the reply is over."""


class ProviderModel(ABC):
    _key_variable: str
    _reply_type: type[Reply]

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        timeout: float,
        options: Mapping[str, Any] | None,
    ) -> None:
        self.name = name
        self._options = dict(options or {})
        if api_key is None and base_url is None:  # the provider's key goes to no other server
            api_key = os.environ.get(self._key_variable)
        self._key = (api_key or "").strip() or _NO_KEY
        if self._key == _NO_KEY and base_url is None:
            raise ValueError(f"model {name!r} needs api_key=, or {self._key_variable} to be set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"the API key for {name!r} has characters that no header can carry")
        self._http = new_client(timeout)

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """Stream one reply. Cancellation closes the connection, which ends the request."""
        reply, body = self._reply_type(), self._body(request)
        async with closing_responses():
            with self._provider_errors():
                chunks = aiter(await self._send(body))
            try:
                while (parts := await self._next_parts(chunks, reply)) is not None:
                    for part in parts:
                        await emit(part)
            finally:
                await unwind(chunks)
        if (event := reply.whole()) is None:
            raise AmbientError("model.stream_cut", f"the reply of {self.name!r} was cut off")
        return event

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json: ...

    @abstractmethod
    async def _send(self, body: Json) -> AsyncIterable[Any]: ...

    async def _next_parts(self, chunks: AsyncIterator[Any], reply: Reply) -> list[Part] | None:
        with self._provider_errors():
            chunk = await anext(chunks, None)
            return None if chunk is None else reply.read(chunk)

    @contextmanager
    def _provider_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            status = getattr(error, "status_code", None) or getattr(error, "code", None)
            message = f"model {self.name!r} failed: {error!r}"
            # A server may quote the key that it refuses.
            cause = None if self._key in message else error
            raise AmbientError(_code(status), message.replace(self._key, "<key>")) from cause

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def _code(status: object) -> str:
    if status == 429:
        return "model.rate_limited"
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 409):
        return "model.request_refused"
    return "model.unavailable"


def encodable(body: Json) -> Json:
    """``body`` with ``?`` for each lone surrogate, which JSON lets in and UTF-8 cannot carry."""
    text = json.dumps(body, ensure_ascii=False, default=str)
    clean: Json = json.loads(text.encode(errors="replace"))
    return clean


def unsupported(part: Part, provider: str) -> AmbientError:
    media = part.inline_data or part.file_data
    kind = f"{media.mime_type!r} data" if media else "code parts"
    return AmbientError("model.unsupported_content", f"{provider} cannot be sent {kind}")
