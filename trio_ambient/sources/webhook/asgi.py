"""An ``Exchange`` over ASGI, for Hypercorn and for the user's own application."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import trio

from .exchange import declares_body, decode_headers, render
from .limits import Limits
from .request import Reply

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class ClientLeft(Exception):
    """The client went away before its request was whole."""


class AsgiExchange:
    def __init__(self, scope: Message, receive: Receive, send: Send, limits: Limits) -> None:
        self.method: str = scope.get("method", "GET")  # a WebSocket handshake names none
        self.path: str = scope["path"]
        self.query: str = scope.get("query_string", b"").decode("latin-1")
        self.headers = decode_headers(scope["headers"])
        self._scope = scope
        self._receive = receive
        self._send = send
        self._limits = limits
        self._body_unread = declares_body(self.headers)

    async def read_body(self, limit: int) -> bytes | None:
        body = bytearray()
        with trio.fail_after(self._limits.body_timeout):
            while True:
                message = await self._receive()
                if message["type"] != "http.request":
                    raise ClientLeft
                body += message.get("body", b"")
                if len(body) > limit:
                    return None
                if not message.get("more_body"):
                    self._body_unread = False
                    return bytes(body)

    async def send(self, reply: Reply) -> None:
        close = self._body_unread and self._scope.get("http_version", "1.1").startswith("1")
        headers, body = render(reply, self.method, close=close)
        kind = "http.response" if self._scope["type"] == "http" else "websocket.http.response"
        with trio.fail_after(self._limits.reply_timeout):
            await self._send({"type": f"{kind}.start", "status": reply.status, "headers": headers})
            await self._send({"type": f"{kind}.body", "body": body})
