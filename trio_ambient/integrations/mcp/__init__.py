"""The tools of an MCP server: a child process on stdio, or an address with Streamable HTTP."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from ..._nursery import open_plain_nursery
from ...agents.llm import Tool, ToolContext, ToolError
from ...agents.llm.history import as_json
from ...errors import AmbientError, missing_extra
from ...run.asking import WEEK, checked_timeout
from ...values import in_seconds
from .._provider.schemas import NOT_AT_ROOT

try:
    import mcp

    from .server import McpServer, Transport, over_http, over_stdio
except ModuleNotFoundError as error:
    raise missing_extra("mcp", "open_mcp_tools") from error

__all__ = ["open_mcp_tools"]

_Command = Sequence[str | os.PathLike[str]]


@asynccontextmanager
async def open_mcp_tools(
    command: _Command | str | None = None,
    *,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    only: Collection[str] | None = None,
    prefix: str = "",
    timeout: float | timedelta = 60.0,
    needs_approval: bool | Collection[str] = False,
    approval_timeout: float | timedelta = WEEK,
) -> AsyncIterator[list[Tool]]:
    """Give an MCP server's tools, or those named in ``only``, with ``prefix`` before each name.

    The first argument is a ``command`` to start with ``env`` in ``cwd``, or a ``url`` to send
    ``headers`` to. ``timeout`` bounds the start and each call. A server that has died is started,
    or connected to, again. Leaving the block, or being cancelled, ends the process or the
    connection and waits for that: a process is terminated after 2 s, and killed after 2 more.

    The tools are listed once. Characters that providers refuse in a name become ``_``. The model
    gets a result's structured content, or else its text. Images and audio are only named.

    ``needs_approval`` is ``True`` for all the tools, or the server's names of those whose calls a
    person must approve within ``approval_timeout`` seconds.
    """
    if (command is None) == (url is None):
        raise TypeError("open_mcp_tools takes either a command or a url")
    if isinstance(needs_approval, str) or not isinstance(needs_approval, bool | Collection):
        raise TypeError(f"needs_approval is True, or a list of tools' names: {needs_approval!r}")
    timeout, approval_timeout = in_seconds(timeout), checked_timeout(approval_timeout)
    transport = _transport(command or url or (), headers, env, cwd, timeout)
    async with open_plain_nursery() as nursery:
        server = McpServer(transport, nursery, timeout)
        await server.connect()
        offered = server.offered
        if isinstance(needs_approval, bool):
            needs_approval = list(offered) if needs_approval else []
        # A misspelt name must not leave the tool that it meant without its gate.
        if missing := sorted({*(only or ()), *needs_approval} - offered.keys()):
            raise AmbientError(
                "mcp.unknown_tool",
                f"{transport.label!r} has no tools {missing!r}, only {list(offered)!r}",
            )
        names = _portable_names(offered if only is None else only, prefix)
        yield [
            _McpTool(server, offered[own], name, own in needs_approval, approval_timeout)
            for own, name in names.items()
        ]
        nursery.cancel_scope.cancel()


def _transport(
    where: _Command | str,
    headers: Mapping[str, str] | None,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    timeout: float,
) -> Transport:
    if isinstance(where, str) and where.lower().startswith(("http://", "https://")):
        if env is not None or cwd is not None:
            raise ValueError("env and cwd are for a command: a server at a URL takes headers")
        return over_http(where, headers or {}, timeout)
    if isinstance(where, str) or not where:
        raise TypeError(
            "command is a list: the program, then its arguments. A url starts with http:// or https://"
        )
    if headers is not None:
        raise ValueError("headers are for a server at a URL: a command takes env")
    program, *args = (os.fspath(word) for word in where)
    return over_stdio(
        mcp.StdioServerParameters(
            command=program, args=args, env=dict(env or {}), cwd=os.fspath(cwd) if cwd else None
        )
    )


def _portable_names(own_names: Collection[str], prefix: str) -> dict[str, str]:
    """MCP allows names that model providers do not. Two that become alike are kept apart."""
    names = {
        own: re.sub(r"^(?=[\d-]|$)|[^\w-]", "_", prefix + own, flags=re.ASCII)[:64]
        for own in own_names
    }
    uses = Counter(names.values())
    for own, name in names.items():
        if uses[name] > 1 and name != prefix + own:
            # A hash and not a number, so that a name does not depend on the order of the list.
            names[own] = f"{name[:55]}_{hashlib.sha256(own.encode()).hexdigest()[:8]}"
    return names


class _McpTool(Tool):
    def __init__(
        self, server: McpServer, tool: mcp.Tool, name: str, gated: bool, timeout: float
    ) -> None:
        schema = {"type": "object", **tool.input_schema}
        schema["properties"] = schema.get("properties") or {}
        super().__init__(
            name, tool.description or "", schema, needs_approval=gated, approval_timeout=timeout
        )
        self._server = server
        self._own_name = tool.name

    async def call(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """Cancellation tells the server to stop the call, and leaves the server running."""
        if self.parameters.keys() & NOT_AT_ROOT:  # the provider was not sent these rules
            await self._effective_args(args)
        result = await self._server.call(self._own_name, args)
        text, data = "\n".join(map(_as_text, result.content)), result.structured_content
        has_data = data not in (None, {})
        if result.is_error:
            said = "\n".join(filter(None, [text, as_json(data) if has_data else ""]))
            raise ToolError(said or "the tool failed, and its server did not say why")
        value = data if has_data or (data is not None and not text) else text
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
