"""Serves an ASGI application on the webhooks' listener, whose stop no client can delay."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import trio
from starlette.types import ASGIApp

from .._nursery import open_plain_nursery
from ..errors import AmbientError
from ..sources.webhook import WebhookServer
from ..sources.webhook.http import Limits, Message
from ..sources.webhook.hypercorn_engine import AppPut, AppSend, HttpProtocol
from ..sources.webhook.listener import Connection, Listener

is_serving: ContextVar[bool] = ContextVar("is_serving_console", default=False)
"""True in the server's own tasks, which the task tree shows as one."""

_LIMITS = Limits(max_connections=64)
_QUEUED_MESSAGES = 10  # pieces of a body that its request's task has not read yet


class _Server(WebhookServer):
    def __init__(self, app: ASGIApp, port: int, host: str) -> None:
        super().__init__(port, host=host)
        engine = partial(_serve_connection, app)
        self._listener = Listener(lambda client, _: engine(client), self._routes, _LIMITS, None)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        is_serving.set(True)
        try:
            await self._serve(task_status)
        except AmbientError as error:
            raise AmbientError("console.bind_failed", f"the console {error.message}") from error


async def serve(
    app: ASGIApp, port: int, host: str, prefix: str, task_status: trio.TaskStatus[str]
) -> None:
    server = _Server(app, port, host)
    async with open_plain_nursery() as nursery:
        await nursery.start(server.run, name="console")
        task_status.started(f"{server.url}{prefix}")


async def _serve_connection(app: ASGIApp, connection: Connection) -> None:
    stream, writing = connection.open_stream(), trio.StrictFIFOLock()
    open_requests = 0

    async def write(data: bytes) -> None:
        async with writing:
            await stream.send_all(data)

    def start_request(scope: Message, send: AppSend) -> AppPut:
        nonlocal open_requests
        to_request, from_client = trio.open_memory_channel[Message](_QUEUED_MESSAGES)

        async def put(message: Message) -> None:
            with suppress(trio.BrokenResourceError):  # it was answered without its body
                await to_request.send(message)

        open_requests += 1
        connection.busy()
        nursery.start_soon(answer, scope, from_client, send)
        return put

    async def answer(
        scope: Message, from_client: trio.MemoryReceiveChannel[Message], send: AppSend
    ) -> None:
        nonlocal open_requests

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                from_client.close()  # or Hypercorn would wait for room in a queue that nobody reads
            with trio.fail_after(_LIMITS.reply_timeout):
                await send(message)

        with from_client:
            await app(scope, from_client.receive, reply)
        open_requests -= 1
        if not open_requests:
            connection.idle()
        await send(None)

    async with trio.open_nursery() as nursery:
        protocol = HttpProtocol(nursery, write, start_request)
        while data := await stream.receive_some():
            await protocol.receive(bytes(data))
        await protocol.receive_eof()
