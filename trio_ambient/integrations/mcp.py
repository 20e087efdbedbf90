"""The tools of an MCP server, whose child process belongs to a nursery."""

import os
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._nursery import open_plain_nursery, unwrap
from ..agents.llm import Tool, ToolContext, ToolError
from ..errors import AmbientError, missing_extra

try:
    import mcp
    from mcp.types import CONNECTION_CLOSED, CallToolResult
except ModuleNotFoundError as error:
    raise missing_extra("mcp", "open_mcp_tools") from error

__all__ = ["open_mcp_tools"]


@asynccontextmanager
async def open_mcp_tools(
    command: Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    only: Collection[str] | None = None,
    prefix: str = "",
    timeout: float = 60.0,
) -> AsyncIterator[list[Tool]]:
    """Start ``command`` as an MCP server on stdio, and give its tools, or those named in ``only``.

    ``timeout`` bounds the start and each call. If the server dies, the next call starts it again.
    Leaving the block, or being cancelled, ends the process and waits for it.
    """
    if isinstance(command, str) or not command:
        raise TypeError("command is a list: the program, then its arguments")
    program, *args = (os.fspath(word) for word in command)
    parameters = mcp.StdioServerParameters(
        command=program, args=args, env=dict(env or {}), cwd=os.fspath(cwd) if cwd else None
    )
    async with open_plain_nursery() as nursery:
        server = _Server(parameters, nursery, timeout)
        await server.connect()
        offered = server.offered
        if missing := sorted(set(only or ()) - offered.keys()):
            raise AmbientError(
                "mcp.unknown_tool", f"{program!r} has no tools {missing!r}, only {list(offered)!r}"
            )
        yield [
            _McpTool(server, offered[name], prefix) for name in (offered if only is None else only)
        ]
        nursery.cancel_scope.cancel()


class _Server:
    def __init__(
        self, parameters: mcp.StdioServerParameters, nursery: trio.Nursery, timeout: float
    ) -> None:
        self.offered: dict[str, mcp.Tool] = {}
        self._parameters = parameters
        self._nursery = nursery
        self._timeout = timeout
        self._starting = trio.Lock()
        self._running: tuple[mcp.Client, trio.Event] | None = None

    async def connect(self) -> tuple[mcp.Client, trio.Event]:
        """The client, and the event to set if it turns out to be dead."""
        async with self._starting:
            if self._running is None or self._running[1].is_set():
                try:
                    with trio.fail_after(self._timeout):
                        self._running = await self._nursery.start(self._hold)
                except Exception as error:
                    program, cause = self._parameters.command, unwrap(error)
                    raise AmbientError(
                        "mcp.start_failed", f"the MCP server {program!r} did not start: {cause!r}"
                    ) from cause
            assert self._running is not None
            return self._running

    async def _hold(self, task_status: trio.TaskStatus[tuple[mcp.Client, trio.Event]]) -> None:
        # In a task of its own, so that the client's nurseries do not wrap the user's errors.
        async with mcp.Client(self._parameters) as client:
            cursor = None
            while True:
                page = await client.list_tools(cursor=cursor)
                self.offered.update((tool.name, tool) for tool in page.tools)
                if not (cursor := page.next_cursor):
                    break
            died = trio.Event()
            task_status.started((client, died))
            await died.wait()

    async def call(self, name: str, args: Mapping[str, Any]) -> CallToolResult:
        client, died = await self.connect()
        with trio.move_on_after(self._timeout):
            try:
                return await client.call_tool(name, dict(args))
            except mcp.MCPError as error:
                if error.code == CONNECTION_CLOSED:
                    died.set()
                raise
        raise TimeoutError(f"the MCP server did not answer in {self._timeout} s")


class _McpTool(Tool):
    def __init__(self, server: _Server, tool: mcp.Tool, prefix: str) -> None:
        # MCP allows names that model providers do not.
        name = re.sub(r"^(?=[\d-])|[^\w-]", "_", prefix + tool.name, flags=re.ASCII)[:64]
        super().__init__(name, tool.description or "", tool.input_schema)
        self._server = server
        self._own_name = tool.name

    async def call(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """Cancellation tells the server to stop the call, and leaves the server running."""
        result = await self._server.call(self._own_name, args)
        text = "\n".join(map(_as_text, result.content))
        if result.is_error:
            raise ToolError(text)
        value = text if result.structured_content is None else result.structured_content
        return value if isinstance(value, dict) else {"result": value}


def _as_text(block: mcp.types.ContentBlock) -> str:
    match block:
        case mcp.types.TextContent(text=text):
            return text
        case mcp.types.EmbeddedResource(resource=mcp.types.TextResourceContents(text=text)):
            return text
        case mcp.types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} content, which cannot be shown]"
