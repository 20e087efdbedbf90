"""HTTP/1.1 and HTTP/2 by Hypercorn's protocol layer: a task for each connection and request."""

from contextlib import suppress

import trio

from .. import http1
from ..asgi import AsgiExchange, ClientLeft, Message
from ..connection import Connection
from ..refusals import Refusal
from ..replies import answer, refuse_without_path
from ..routes import Routes
from .hypercorn_internals import AppPut, AppSend, HttpProtocol

_QUEUED_MESSAGES = 10  # pieces of a body that its request's task has not read yet


async def serve(connection: Connection, routes: Routes) -> None:
    async with trio.open_nursery() as nursery:
        await _ConnectionHandler(connection, routes, nursery).read()


class _ConnectionHandler:
    def __init__(self, connection: Connection, routes: Routes, nursery: trio.Nursery) -> None:
        self._connection = connection
        self._stream = connection.open_stream()
        self._routes = routes
        self._nursery = nursery
        self._protocol = HttpProtocol(nursery, self._write, self._start_request)
        self._writing = trio.StrictFIFOLock()
        self._open_requests = 0

    async def read(self) -> None:
        try:
            while data := await self._stream.receive_some():
                await self._protocol.receive(bytes(data))
        except Refusal as refusal:
            if self._protocol.between_requests:
                reply = refuse_without_path(self._routes, refusal)
                await self._write(http1.encode(reply, "GET", close=True))
            else:  # the request's own task replies, and sees this only if it needs more body
                await self._put_to_newest({"type": "refusal", "refusal": refusal})
        else:
            await self._protocol.receive_eof()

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

        async def receive() -> Message:
            nonlocal invited
            if not invited and http1.expects_continue(scope["http_version"], exchange.headers):
                invited = True
                if self._protocol.body_is_incomplete:
                    await self._write(http1.CONTINUE)
            if (message := await from_client.receive())["type"] == "refusal":
                raise message["refusal"]
            return message

        async def reply(message: Message) -> None:
            from_client.close()  # or Hypercorn would wait for room in a queue that nobody reads
            if "headers" in message and self._connection.others_are_waiting():
                await self._protocol.stop_after_open_requests()
                close = (b"connection", b"close")
                if scope["http_version"] != "2" and close not in message["headers"]:
                    message["headers"].append(close)
            await send(message)

        exchange = AsgiExchange(scope, receive, reply, self._connection.limits)
        with from_client, suppress(ClientLeft):
            await answer(self._routes, exchange)
        self._open_requests -= 1
        if not self._open_requests:
            self._connection.idle()
        await send(None)

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self._stream.send_all(data)
