"""An MCP server on stdio, for the tests."""

import os

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
cancelled = []


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def status() -> dict[str, object]:
    return {"pid": os.getpid(), "cancelled": len(cancelled), "env": dict(os.environ)}


@server.tool(structured_output=False)
def picture():
    return ["a cat", Image(data=b"", format="png")]


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
async def hang() -> str:
    try:
        await anyio.sleep_forever()
    finally:
        cancelled.append(True)


@server.tool()
def crash() -> str:
    os._exit(1)


server.run()
