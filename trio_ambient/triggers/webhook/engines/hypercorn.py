"""HTTP/1.1 and HTTP/2 by Hypercorn's protocol layer, on our socket and in our nursery.

Its own ``serve()`` and ``TCPServer`` are not used. In 0.18, one odd request can crash them and
the nursery around them; their writes are shielded without a deadline; replying before the body
is read can deadlock; and a closed client's descriptor is kept for five seconds.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, cast

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import ProtocolWrapper
from hypercorn.trio.worker_context import WorkerContext

from ..asgi import AsgiExchange, ClientLeft, Message
from ..connection import Connection
from ..exchange import MAX_HEADER_BYTES
from ..replies import answer
from ..routes import Routes

_CONFIG = Config()
_CONFIG.errorlog = None
_CONFIG.include_server_header = False
_CONFIG.keep_alive_max_requests = sys.maxsize
_CONFIG.h11_max_incomplete_size = 2 * MAX_HEADER_BYTES
_CONFIG.h2_max_concurrent_streams = 16  # each may buffer a whole body


async def serve(connection: Connection, routes: Routes) -> None:
    async with trio.open_nursery() as nursery:
        await _Host(connection, routes, nursery).read()


class _Host:
    """What Hypercorn's protocols expect around them: a transport and a task group."""

    def __init__(self, connection: Connection, routes: Routes, nursery: trio.Nursery) -> None:
        self._connection = connection
        self._stream = connection.open_stream()
        self._routes = routes
        self._nursery = nursery
        self._writing = trio.StrictFIFOLock()
        self._requests = 0

    async def read(self) -> None:
        unused: Any = None  # the application and the addresses, which `spawn_app` does not need
        protocol = ProtocolWrapper(
            app=unused,
            config=_CONFIG,
            context=cast(Any, WorkerContext(None)),
            task_group=cast(Any, self),
            state=cast(Any, {}),
            ssl=self._stream is not self._connection,
            client=unused,
            server=unused,
            send=self._write,
        )
        await protocol.initiate()
        while data := await self._stream.receive_some():
            await protocol.handle(RawData(bytes(data)))
        await protocol.handle(Closed())

    def spawn(self, fn: Callable[..., Awaitable[object]], *args: object) -> None:
        self._nursery.start_soon(fn, *args)

    async def spawn_app(
        self, app: object, config: Config, scope: Message, send: Callable[[Any], Awaitable[None]]
    ) -> Callable[[Message], Awaitable[None]]:
        to_request, from_client = trio.open_memory_channel[Message](config.max_app_queue_size)

        async def put(message: Message) -> None:
            with suppress(trio.BrokenResourceError):
                try:
                    to_request.send_nowait(message)
                except trio.WouldBlock:
                    await to_request.send(message)

        self._requests += 1
        self._connection.busy()
        self._nursery.start_soon(self._answer, scope, from_client, send, name="webhook request")
        return put

    async def _answer(
        self,
        scope: Message,
        from_client: trio.MemoryReceiveChannel[Message],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        async def reply(message: Message) -> None:
            from_client.close()  # or Hypercorn would wait for room in a queue that nobody reads
            await send(message)

        exchange = AsgiExchange(scope, from_client.receive, reply, self._connection.limits)
        with from_client, suppress(ClientLeft):
            await answer(self._routes, exchange)
        self._requests -= 1
        if not self._requests:
            self._connection.idle()
        await send(None)  # tells Hypercorn that the application has returned

    async def _write(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._nursery.cancel_scope.cancel()
        elif isinstance(event, RawData) and event.data:
            async with self._writing:
                await self._stream.send_all(event.data)
