"""An MCP server that does what an SDK would not. As a program, it speaks over stdio."""

import json
import os
import sys

PAGES = {None: ["files.read", "files_read", "files/read"], "": ["pid", "echo"]}


def result_of(message):
    params = message.get("params") or {}
    match message["method"]:
        case "initialize":
            info = {"name": "odd", "version": "1"}
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": info,
            }
        case "tools/list":
            names = PAGES[params.get("cursor")]
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
            for tool in tools:
                if tool["name"] == "echo":
                    tool["inputSchema"]["not"] = {"required": ["forbidden"]}
            return {"tools": tools, "nextCursor": ""}
        case "tools/call" if params["name"] == "echo":
            return params["arguments"]
        case "tools/call":
            text = str(os.getpid()) if params["name"] == "pid" else params["name"]
            return {"content": [{"type": "text", "text": text}]}
    return None


def reply_to(message):
    result = result_of(message)
    outcome = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    text = json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}).encode()
    return text.replace(b"<bad byte>", b"\xe9")


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            sys.stdout.buffer.write(reply_to(request) + b"\n")
            sys.stdout.buffer.flush()
