"""The connection to one MCP server, which is made again when it is lost."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import attrs
import httpx2
import mcp
import trio
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, CallToolResult

from ..._nursery import unwrap
from ...agents.llm import ToolError
from ...agents.llm.history import as_json
from ...errors import AmbientError, describe_error
from .._secrets import header_secrets, without_secrets

logger = logging.getLogger("trio_ambient.mcp")

Streams = tuple[Any, Any]  # the SDK's, to read messages from and to write them to


@attrs.frozen
class Transport:
    """How to reach a server. ``label`` names it in errors, where ``secrets`` must not appear."""

    label: str
    open: Callable[[], AbstractAsyncContextManager[Streams]]
    secrets: Sequence[str] = attrs.field(default=(), repr=False)


def over_stdio(parameters: mcp.StdioServerParameters) -> Transport:
    return Transport(parameters.command, lambda: stdio_client(parameters))


def over_http(url: str, headers: Mapping[str, str], timeout: float) -> Transport:
    @asynccontextmanager
    async def open_streams() -> AsyncIterator[Streams]:
        # Reads have no limit here: the server's event stream may idle, and calls have their own.
        timeouts = httpx2.Timeout(timeout, read=None)
        async with (
            httpx2.AsyncClient(headers=dict(headers), timeout=timeouts) as http,
            streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as pair,
        ):
            yield pair

    address = httpx2.URL(url)
    # Hosted servers put tokens in the path and the query, so only the host is ever shown.
    secrets = [url, str(address), *header_secrets(headers)]
    return Transport(address.netloc.decode(), open_streams, secrets)


@attrs.frozen
class _ConnectedClient:
    client: mcp.Client
    lost: trio.Event


class McpServer:
    def __init__(self, transport: Transport, nursery: trio.Nursery, timeout: float) -> None:
        self.offered: dict[str, mcp.Tool] = {}
        self._transport = transport
        self._nursery = nursery
        self._timeout = timeout
        self._starting = trio.Lock()
        self._connection: _ConnectedClient | None = None

    async def connect(self) -> _ConnectedClient:
        """If cancelled, a server that was starting is stopped."""
        async with self._starting:
            if self._connection is None or self._connection.lost.is_set():
                try:
                    with trio.fail_after(self._timeout):
                        self._connection = await self._nursery.start(self._hold)
                except Exception as error:
                    cause = unwrap(error)
                    quoted = f"the MCP server {self._transport.label!r} did not start: {cause!r}"
                    message = without_secrets(quoted, self._transport.secrets)
                    raise AmbientError("mcp.start_failed", message) from (
                        cause if message == quoted else None
                    )
            assert self._connection is not None
            return self._connection

    async def call(self, name: str, args: Mapping[str, Any]) -> CallToolResult:
        """Cancellation tells the server to stop the call."""
        try:
            as_json(args).encode()
        except UnicodeEncodeError:  # it would break the connection that other calls share
            raise ToolError("the arguments hold half of a surrogate pair") from None
        try:
            try:
                return await self._call_once(name, args)
            except mcp.SessionNotFoundError:
                # The server restarted and refused the call unread, so it is safe to repeat.
                return await self._call_once(name, args)
        except mcp.MCPError as error:
            quoted = describe_error(error)
            if (message := without_secrets(quoted, self._transport.secrets)) != quoted:
                raise ToolError(message) from None
            raise

    async def _call_once(self, name: str, args: Mapping[str, Any]) -> CallToolResult:
        connection = await self.connect()
        with trio.move_on_after(self._timeout):
            try:
                return await connection.client.call_tool(name, dict(args))
            except mcp.ConnectionClosedError:
                raise  # over HTTP only this request is lost; _WatchedStream sees a process end
            except mcp.MCPError as error:
                # Some servers report a session that they do not know with the second code.
                if isinstance(error, mcp.SessionNotFoundError) or error.code == CONNECTION_CLOSED:
                    connection.lost.set()
                raise
        raise TimeoutError(f"the MCP server did not answer in {self._timeout} s")

    async def _hold(self, task_status: trio.TaskStatus[_ConnectedClient]) -> None:
        # In a task of its own, so that the client's nurseries do not wrap the user's errors.
        lost, started = trio.Event(), False
        try:
            async with mcp.Client(self._watched_streams(lost)) as client:
                await self._list_tools(client)
                started = True
                task_status.started(_ConnectedClient(client, lost))
                await lost.wait()
        except* Exception as errors:
            if not started:
                raise
            # Only logged: an error from this task would end the user's whole `async with` block.
            reason = without_secrets(describe_error(unwrap(errors)), self._transport.secrets)
            logger.warning("lost the MCP server %r: %s", self._transport.label, reason)
        finally:
            lost.set()

    @asynccontextmanager
    async def _watched_streams(self, lost: trio.Event) -> AsyncIterator[Streams]:
        async with self._transport.open() as (incoming, outgoing):
            yield _WatchedStream(incoming, lost), outgoing

    async def _list_tools(self, client: mcp.Client) -> None:
        cursor: str | None = None
        seen: set[str | None] = set()
        while cursor not in seen:
            seen.add(cursor)
            try:
                page = await client.list_tools(cursor=cursor)
            except mcp.MCPError:
                if cursor == "":  # a cursor like any other, but some servers mean "no more"
                    return
                raise
            self.offered.update((tool.name, tool) for tool in page.tools)
            cursor = page.next_cursor


class _WatchedStream:
    """A server's messages. Their end sets ``lost``, so a death is known before the next call."""

    def __init__(self, messages: Any, lost: trio.Event) -> None:
        self._messages = messages
        self._lost = lost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._messages, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._messages)
        except BaseException:  # the end of the stream, or of the transport around its reader
            self._lost.set()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._messages.__aexit__(*exc_info)
