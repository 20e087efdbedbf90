"""Where webhook triggers answer: on a port of their own, or in the user's ASGI application."""

import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta

import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError, missing_extra
from ...values import seconds
from .endpoint import Routes, answer
from .http import AsgiExchange, ClientLeft, Limits, Message, Receive, Send
from .listener import Engine, Listener

_DEFAULT = Limits()


class WebhookServer:
    """Pass one to several ``WebhookTrigger``s in place of a port, or to one for its settings.

    It has no task of its own. The port is bound while any of its triggers runs, and the one that
    started first owns the connections. If that one stops, they close, and the next takes over.

    Args:
        port: The port to listen on, or 0 for a free one.
        host: The address to listen on. Any but loopback needs a verifier on each trigger.
        engine: ``"hypercorn"``, or ``"httptools"``, which is faster and has no HTTP/2.
        tls: A server-side context, to serve HTTPS.
        health_path: A path where GET gives 200 while any of the triggers runs.
        max_connections: How many connections may be open. Idle ones make way for new clients.
        header_timeout: The time from connecting, or the last reply, to the end of the headers.
        body_timeout: The time for a whole body to arrive.
        reply_timeout: The time for a client to take its reply.
    """

    def __init__(
        self,
        port: int,
        *,
        host: str = "127.0.0.1",
        engine: str = "hypercorn",
        tls: ssl.SSLContext | None = None,
        health_path: str | None = None,
        max_connections: int = _DEFAULT.max_connections,
        header_timeout: float | timedelta = _DEFAULT.header_timeout,
        body_timeout: float | timedelta = _DEFAULT.body_timeout,
        reply_timeout: float | timedelta = _DEFAULT.reply_timeout,
    ) -> None:
        if not isinstance(port, int) or not 0 <= port <= 65535:
            raise ValueError(f"port must be an integer from 0 to 65535, not {port!r}")
        limits = Limits(
            max_connections=max_connections,
            header_timeout=seconds(header_timeout, "header_timeout"),
            body_timeout=seconds(body_timeout, "body_timeout"),
            reply_timeout=seconds(reply_timeout, "reply_timeout"),
        )
        self._host = "127.0.0.1" if host == "localhost" else host or "0.0.0.0"
        self._port = port
        self._scheme = "http" if tls is None else "https"
        self._routes = Routes(health_path, max_connections)
        self._listener = Listener(_load_engine(engine), self._routes, limits, tls)
        self._socket: socket.socket | None = None
        self._running_triggers = 0
        self._accepting = trio.StrictFIFOLock()

    @property
    def port(self) -> int | None:
        """The bound port, or ``None`` while not listening."""
        return None if self._socket is None else int(self._socket.getsockname()[1])

    @property
    def url(self) -> str | None:
        """The server's address, with no path, or ``None`` while not listening."""
        host = f"[{self._host}]" if ":" in self._host else self._host
        return None if self._socket is None else f"{self._scheme}://{host}:{self.port}"

    def _why_verifier_is_needed(self) -> str | None:
        try:
            if ipaddress.ip_address(self._host).is_loopback:
                return None
        except ValueError:
            pass  # a name, which may resolve to anything
        return f"other machines can reach {self._host!r}: pass `verifier=`, or use 127.0.0.1"

    async def _serve(self, task_status: trio.TaskStatus[None]) -> None:
        listening = await self._bind()
        async with open_plain_nursery() as nursery:
            with ExitStack() as stack:
                self._running_triggers += 1
                stack.callback(self._release, listening)
                # Callbacks run in reverse, so nothing waits on the socket when it is closed.
                stack.callback((scope := trio.CancelScope()).cancel)
                nursery.start_soon(self._accept, listening, nursery, scope, name="webhook accept")
                task_status.started()
                # Cancelled tasks unwind in no fixed order, so a `finally` here might run after a
                # thousand connections and runs. This frees the port before any of them.
                await _sleep_forever(on_cancel=stack.close)

    async def _accept(
        self, listening: socket.socket, nursery: trio.Nursery, scope: trio.CancelScope
    ) -> None:
        with scope:
            async with self._accepting:  # triggers that share the server accept one at a time
                await self._listener.accept(listening, nursery)

    def _release(self, listening: socket.socket) -> None:
        self._running_triggers -= 1
        if not self._running_triggers:
            self._socket = None
            trio.lowlevel.notify_closing(listening)
            listening.close()

    async def _bind(self) -> socket.socket:
        try:
            found = await trio.socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            if self._socket is None:
                family, *_, address = found[0]
                self._socket = socket.create_server(
                    address, family=family, backlog=4096, dualstack_ipv6=self._host == "::"
                )
                self._socket.setblocking(False)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise AmbientError(
                "agent.ambient.webhook_bind_failed",
                f"cannot listen on {self._host} port {self._port}: {cause}",
            ) from error
        return self._socket


def _load_engine(name: str) -> Engine:
    """Each engine is imported only when it is chosen."""
    if name == "hypercorn":
        from . import hypercorn_engine

        return hypercorn_engine.serve
    if name == "httptools":
        try:
            from . import httptools_engine
        except ModuleNotFoundError as error:
            raise missing_extra("fast", "engine='httptools'") from error
        return httptools_engine.serve
    raise ValueError(f"engine must be 'hypercorn' or 'httptools', not {name!r}")


async def _sleep_forever(on_cancel: Callable[[], None]) -> None:
    """Like ``trio.sleep_forever``, but ``on_cancel`` is called from within ``cancel()`` itself."""

    def abort(_: object) -> trio.lowlevel.Abort:
        on_cancel()
        return trio.lowlevel.Abort.SUCCEEDED

    await trio.lowlevel.wait_task_rescheduled(abort)


class WebhookMount:
    """An ASGI application. Pass it to ``WebhookTrigger``s in place of a port, and mount it.

    The host server must run under Trio, in the same thread, and owns the requests' tasks. While
    a trigger is not running its path answers 503.

    Args:
        allow_unauthenticated: Let triggers run without a verifier, because the host
            application checks who calls them.
    """

    port = url = None

    def __init__(self, *, allow_unauthenticated: bool = False) -> None:
        self._allow_unauthenticated = allow_unauthenticated
        self._limits = Limits()
        self._routes = Routes(None, self._limits.max_connections)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Answer one ASGI call. If cancelled, no reply is sent; the trigger may be accepted."""
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            exchange = AsgiExchange(scope, receive, send, self._limits)
            if self._routes.find(exchange.path)[0] is None:
                exchange.path = exchange.path.removeprefix(scope.get("root_path", ""))
            with suppress(ClientLeft):
                await answer(self._routes, exchange)

    def _why_verifier_is_needed(self) -> str | None:
        if self._allow_unauthenticated:
            return None
        return (
            "a mount cannot know who can reach it: pass `verifier=`, "
            "or use WebhookMount(allow_unauthenticated=True)"
        )

    async def _serve(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        await trio.sleep_forever()
