"""HTTP/1.1 and HTTP/2 by Hypercorn's protocol layer: a task for each connection and request.

Hypercorn's own ``serve()`` and ``TCPServer`` are not used. In 0.18, one odd request can crash them
and the nursery around them; their writes are shielded without a deadline; replying before the
body is read can deadlock; and a closed client's descriptor is kept for five seconds. So we drive
the undocumented layer below them, which turns bytes into ASGI calls and does no I/O.
"""

import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, cast

import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import ProtocolWrapper
from hypercorn.trio.worker_context import WorkerContext

from .endpoint import Routes, answer, refuse_without_path
from .http import (
    CONTINUE,
    MAX_UNFINISHED_HEAD,
    STREAM_HEADERS,
    AsgiExchange,
    ClientLeft,
    Message,
    Refusal,
    check_head,
    declares_body,
    decode_headers,
    encode,
    expects_continue,
)
from .listener import Connection

_QUEUED_MESSAGES = 10  # pieces of a body that its request's task has not read yet

AppSend = Callable[[Message | None], Awaitable[None]]
"""ASGI's ``send``. Hypercorn also expects ``None``, once the application has returned."""

AppPut = Callable[[Message], Awaitable[None]]
"""Hands a message to the application, whose ``receive`` returns it."""

_CONFIG = Config()
_CONFIG.errorlog = None
_CONFIG.include_server_header = False
_CONFIG.keep_alive_max_requests = sys.maxsize
_CONFIG.h2_max_concurrent_streams = 16  # each may buffer a whole body

_HEAD = re.compile(rb"[^\r\n]+\r\n((?:[!-9;-~]+:[\t -~\x80-\xff]*\r\n)*)\r\n")


async def serve(connection: Connection, routes: Routes) -> None:
    with ExitStack() as afterwards:
        async with trio.open_nursery() as nursery:
            handler = _ConnectionHandler(connection, routes, nursery)
            afterwards.callback(handler.protocol.close)
            await handler.read()


class _ConnectionHandler:
    def __init__(self, connection: Connection, routes: Routes, nursery: trio.Nursery) -> None:
        self._connection = connection
        self._stream = connection.open_stream()
        self._routes = routes
        self._nursery = nursery
        self.protocol = HttpProtocol(nursery, self._write, self._start_request)
        self._writing = trio.StrictFIFOLock()
        self._open_requests = 0

    async def read(self) -> None:
        try:
            while data := await self._stream.receive_some():
                await self.protocol.receive(bytes(data))
        except Refusal as refusal:
            if self.protocol.between_requests:
                reply = refuse_without_path(self._routes, refusal)
                await self._write(encode(reply, "GET", close=True))
            else:  # the request's own task replies, and sees this only if it needs more body
                await self._put_to_newest({"type": "refusal", "refusal": refusal})
        else:
            await self.protocol.receive_eof()

    def _start_request(self, scope: Message, send: AppSend) -> AppPut:
        to_request, from_client = trio.open_memory_channel[Message](_QUEUED_MESSAGES)

        async def put(message: Message) -> None:
            with suppress(trio.BrokenResourceError):  # it was answered without its body
                try:
                    to_request.send_nowait(message)
                except trio.WouldBlock:
                    await to_request.send(message)

        self._put_to_newest = put
        self._open_requests += 1
        self._connection.busy()
        self._nursery.start_soon(self._answer, scope, from_client, send, name="webhook request")
        return put

    async def _answer(
        self, scope: Message, from_client: trio.MemoryReceiveChannel[Message], send: AppSend
    ) -> None:
        invited = False
        headers: dict[str, str] | None = None

        async def receive() -> Message:
            nonlocal invited
            if not invited and expects_continue(scope["http_version"], headers):
                invited = True
                if self.protocol.body_is_incomplete:
                    await self._write(CONTINUE)
            if (message := await from_client.receive())["type"] == "refusal":
                raise message["refusal"]
            return message

        async def reply(message: Message) -> None:
            is_stream = message.get("more_body") or message.get("headers") == STREAM_HEADERS
            if not is_stream:  # a stream goes on reading, to learn when its client leaves
                from_client.close()  # or Hypercorn would wait for room in a queue that nobody reads
            if "headers" in message and self._connection.others_are_waiting():
                await self.protocol.stop_after_open_requests()
                close = (b"connection", b"close")
                if scope["http_version"] != "2" and close not in message["headers"]:
                    message["headers"].append(close)
            await send(message)

        exchange = AsgiExchange(scope, receive, reply, self._connection.limits)
        headers = exchange.headers  # `receive` must not refer to `exchange`: that would be a cycle
        with from_client, suppress(ClientLeft):
            await answer(self._routes, exchange)
        self._open_requests -= 1
        if not self._open_requests:
            self._connection.idle()
        await send(None)

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self._stream.send_all(data)


class HttpProtocol:
    """HTTP/1 or HTTP/2 for one connection. ``start_request`` is called with each ASGI scope."""

    def __init__(
        self,
        nursery: trio.Nursery,
        write: Callable[[bytes], Awaitable[None]],
        start_request: Callable[[Message, AppSend], AppPut],
    ) -> None:
        self._nursery = nursery
        self._write = write
        self._start_request = start_request
        self._context = WorkerContext(None)
        unused: Any = None  # the application and the addresses, which `spawn_app` does not need
        self._protocol = ProtocolWrapper(
            app=unused,
            config=_CONFIG,
            context=cast(Any, self._context),
            task_group=cast(Any, self),
            state=cast(Any, {}),
            ssl=False,  # only sets the scope's "scheme", which we do not read
            client=unused,
            server=unused,
            send=self._on_event,
        )
        self._parser = _Http1Parser(h11.SERVER, MAX_UNFINISHED_HEAD)
        cast(Any, self._protocol.protocol).connection = self._parser

    @property
    def between_requests(self) -> bool:
        """Whether the HTTP/1 parser last read, or failed to read, the start of a request."""
        return self._parser.between_requests

    @property
    def body_is_incomplete(self) -> bool:
        return self._parser.their_state is h11.SEND_BODY

    async def receive(self, data: bytes) -> None:
        """Raises ``Refusal`` for bad HTTP/1, after which no more data may be given."""
        await self._protocol.handle(RawData(data))

    async def receive_eof(self) -> None:
        await self._protocol.handle(Closed())

    async def stop_after_open_requests(self) -> None:
        """Take no more requests. An HTTP/2 client is told so once its open ones are answered."""
        await self._context.terminated.set()

    def close(self) -> None:
        """Break the reference cycles, once the connection's tasks have ended.

        Under overload each request has a connection of its own. Left to the garbage collector's
        rare full passes, the dead ones would pile up.
        """
        vars(self._protocol.protocol).clear()
        vars(self).clear()

    # Hypercorn calls the methods below. The first two are what it expects of a task group.

    def spawn(self, fn: Callable[..., Awaitable[object]], *args: object) -> None:
        self._nursery.start_soon(fn, *args)

    async def spawn_app(self, app: object, config: Config, scope: Message, send: AppSend) -> AppPut:
        return self._start_request(scope, send)

    async def _on_event(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._nursery.cancel_scope.cancel()
        elif isinstance(event, RawData) and event.data:
            await self._write(event.data)


class _Http1Parser(h11.Connection):
    """h11, made to refuse a request that a proxy in front could read differently."""

    between_requests = True

    @property
    def they_are_waiting_for_100_continue(self) -> bool:
        return False  # or Hypercorn would invite a body that we may be about to refuse

    def next_event(self) -> Any:
        self.between_requests = self.their_state is h11.IDLE
        try:
            return self._next_request() if self.between_requests else super().next_event()
        except h11.RemoteProtocolError as error:
            # Hypercorn would reply at once, even in place of the reply to a whole request.
            too_large = error.error_status_hint == 431
            raise Refusal("headers_too_large" if too_large else "malformed_request") from None

    def _next_request(self) -> Any:
        data = self.trailing_data[0]
        request = super().next_event()
        if not isinstance(request, h11.Request) or data.startswith(b"PRI * HTTP/2.0\r\n\r\n"):
            return request
        # h11 has already mended bare line feeds, folded lines and repeated lengths, so the
        # check needs the bytes as they came.
        if (head := _HEAD.match(data)) is None:
            raise Refusal("malformed_request")
        headers = decode_headers(line.partition(b":")[::2] for line in head[1].splitlines())
        method, version = request.method.decode(), request.http_version.decode()
        check_head(method, request.target, version, headers)
        if "upgrade" in (headers or ()) and (method == "GET" or not declares_body(headers)):
            # Hypercorn would switch to h2c or WebSocket. A server is free to decline.
            kept = [(name, value) for name, value in request.headers if name != b"upgrade"]
            return h11.Request(
                method=method, target=request.target, headers=kept, http_version=version
            )
        return request
