"""The HTTP client under each model SDK. No connection outlives its call, however that ends."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Self

import httpx2
import trio

_CONNECT_SECONDS = 10.0

_bodies: ContextVar[list["_Body"]] = ContextVar("bodies")


def new_client(
    timeout: float, *, drop: Collection[str], add: Mapping[str, str]
) -> httpx2.AsyncClient:
    """It keeps no idle connection, so there is nothing to close.

    Whatever the SDK asks for, each request has ``timeout``, loses the headers named in ``drop``
    and gains those in ``add``.
    """
    timeouts = httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))

    async def adjust(request: httpx2.Request) -> None:
        request.extensions["timeout"] = timeouts.as_dict()
        for name in drop:
            request.headers.pop(name, None)
        for name, value in add.items():
            request.headers[name] = value

    return httpx2.AsyncClient(
        limits=httpx2.Limits(max_keepalive_connections=0),
        timeout=timeouts,
        event_hooks={"request": [adjust], "response": [_adopt]},
    )


@asynccontextmanager
async def closing_responses() -> AsyncIterator[None]:
    """Close the responses received inside, even if cancelled: an SDK that fails may not."""
    bodies: list[_Body] = []
    token = _bodies.set(bodies)
    try:
        yield
    finally:
        _bodies.reset(token)
        for body in bodies:
            await body.aclose()


async def unwind(chunks: AsyncIterator[object]) -> None:
    """Close a chain of generators from the inside, by cancelling its next read.

    Closing the outermost would leave the others, and the socket, to the garbage collector.
    """
    # Shielded from outside, so that only this scope's own, immediate, cancellation is met.
    with trio.CancelScope(shield=True) as scope, suppress(Exception):  # nobody wants the rest
        scope.cancel()
        async for _ in chunks:
            pass


async def _adopt(response: httpx2.Response) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = body = _Body(response.stream)
    _bodies.get().append(body)


class _Body(httpx2.AsyncByteStream):
    """One iterator for all readers, so that none is abandoned half-way."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream
        self._chunks = aiter(stream)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await unwind(self._chunks)
        await self._stream.aclose()
