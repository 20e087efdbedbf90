"""The accept loop and its connections. A connection's failure stays in that connection."""

import errno
import logging
import math
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from trio.lowlevel import wait_readable, wait_writable

from ..._nursery import leaves
from .endpoint import Routes
from .http import Limits

READ_SIZE = 64 * 1024

_LINGER_SECONDS = 2.0

logger = logging.getLogger("trio_ambient.triggers.webhook")

# How long a connection may be idle while a new client waits for its place. It is not 0, because
# a client that has only just connected, or been answered, is probably sending its next request.
IDLE_SECONDS_WHEN_FULL = 1.0

_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}


class Connection(trio.abc.Stream):
    """A byte stream that takes one trip through the scheduler to read, and usually none to write.

    ``trio.SocketStream`` takes two or three for each request, which is most of a request's cost.
    Engines use ``open_stream()``, which is this or TLS over it, and say when they are ``idle``.
    While ``others_are_waiting()`` for a place, they close the connection after their next reply.
    """

    def __init__(
        self,
        sock: socket.socket,
        limits: Limits,
        tls: ssl.SSLContext | None,
        others_are_waiting: Callable[[], bool],
        read_buffer: memoryview,
    ) -> None:
        self._socket = sock
        self._read_buffer = read_buffer
        self._tls = tls
        self.limits = limits
        self.scope = trio.CancelScope()
        self.others_are_waiting = others_are_waiting
        self._now = trio.lowlevel.current_clock().current_time  # half the cost of Trio's function
        self.idle_since = self._now()  # infinite while a request is under way

    def open_stream(self) -> trio.abc.Stream:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._tls is None:
            return self
        return trio.SSLStream(self, self._tls, server_side=True, https_compatible=True)

    def idle(self) -> None:
        """No request is under way: the listener cancels ``scope`` unless one starts in time."""
        self.idle_since = self._now()

    def busy(self) -> None:
        self.idle_since = math.inf

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await wait_readable(self._socket)
            try:
                # `recv` would allocate READ_SIZE and shrink it. Under load that fragments the heap.
                size = self._socket.recv_into(self._read_buffer[: max_bytes or READ_SIZE])
                return bytes(self._read_buffer[:size])
            except BlockingIOError:
                continue

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        sent = self._send_some(data)
        if sent < len(data):
            with trio.fail_after(self.limits.reply_timeout):
                while sent < len(data):
                    await wait_writable(self._socket)
                    sent += self._send_some(memoryview(data)[sent:])

    async def wait_send_all_might_not_block(self) -> None:
        await wait_writable(self._socket)

    async def linger(self) -> None:
        """Let a client that is still uploading read its refusal: closing now would reset it."""
        self.idle()
        with suppress(OSError), trio.move_on_after(_LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.receive_some():
                pass

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    def _send_some(self, data: bytes | bytearray | memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0


Engine = Callable[[Connection, Routes], Awaitable[None]]


class Listener:
    def __init__(
        self, engine: Engine, routes: Routes, limits: Limits, tls: ssl.SSLContext | None
    ) -> None:
        self._engine = engine
        self._routes = routes
        self._limits = limits
        self._tls = tls
        self._connections: set[Connection] = set()
        self._changed = trio.lowlevel.ParkingLot()  # woken when a connection comes or goes
        self._client_is_waiting = False
        self._read_buffer = memoryview(bytearray(READ_SIZE))  # shared: none holds it over an await

    async def accept(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        """Accept until cancelled, or ``listening`` is closed. Connections run in ``nursery``."""
        nursery.start_soon(self._close_timed_out)
        while listening.fileno() != -1:  # a cancel closes it, perhaps while this task is ready
            await trio.lowlevel.wait_readable(listening)
            await self._make_room()
            try:
                self._accept_waiting(listening, nursery)
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    logger.error("cannot accept a connection: %s", error.strerror)
                    await trio.sleep(0.1)

    def _is_full(self) -> bool:
        return len(self._connections) >= self._limits.max_connections

    def _others_are_waiting(self) -> bool:
        return self._client_is_waiting and self._is_full()

    async def _make_room(self) -> None:
        """Wait for a place for the client at the head of the kernel's backlog.

        While it waits, keep-alive is off, and the connection that has been idle longest is closed.
        """
        self._client_is_waiting = True
        try:
            while self._is_full():
                now = trio.current_time()
                oldest = min(self._connections, key=lambda connection: connection.idle_since)
                deadline = min(oldest.idle_since, now) + IDLE_SECONDS_WHEN_FULL
                if deadline <= now:
                    oldest.scope.cancel("another client needs its place")
                    deadline = now + IDLE_SECONDS_WHEN_FULL
                with trio.move_on_at(deadline):
                    await self._changed.park()
        finally:
            self._client_is_waiting = False

    def _accept_waiting(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        """Usually ends by raising ``BlockingIOError``, when the backlog is empty."""
        while not self._is_full():
            sock = listening.accept()[0]
            connection = Connection(
                sock, self._limits, self._tls, self._others_are_waiting, self._read_buffer
            )
            self._connections.add(connection)
            nursery.start_soon(self._serve_one, connection, name="webhook connection")
            self._changed.unpark_all()

    async def _serve_one(self, connection: Connection) -> None:
        try:
            with connection.scope:
                try:
                    await self._engine(connection, self._routes)
                except* Exception as group:
                    # Only the types: a parser's message may quote a header that holds a secret.
                    kinds = sorted({type(error).__name__ for error in leaves(group)})
                    logger.info("a connection was dropped: %s", ", ".join(kinds))
                await connection.linger()
        finally:
            connection.close()
            self._connections.remove(connection)
            self._changed.unpark_all()

    async def _close_timed_out(self) -> None:
        # One task enforces `header_timeout` for all connections. A deadline on each one's own
        # cancel scope would have to move twice for every request, which is slow.
        timeout = self._limits.header_timeout
        while True:
            while not self._connections:
                await self._changed.park()
            now = trio.current_time()
            soonest = now + timeout
            for connection in self._connections:
                if connection.idle_since + timeout <= now:
                    connection.scope.cancel("no request arrived in time")
                else:
                    soonest = min(soonest, connection.idle_since + timeout)
            await trio.sleep_until(max(soonest, now + timeout / 20))
