"""One accepted socket, with its deadlines."""

import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import trio
from trio.lowlevel import wait_readable, wait_writable

from .limits import Limits

READ_SIZE = 64 * 1024

_LINGER_SECONDS = 2.0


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
    ) -> None:
        self._socket = sock
        self._tls = tls
        self.limits = limits
        self.scope = trio.CancelScope()
        self.others_are_waiting = others_are_waiting
        self.idle_since = trio.current_time()  # infinite while a request is under way

    def open_stream(self) -> trio.abc.Stream:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._tls is None:
            return self
        return trio.SSLStream(self, self._tls, server_side=True, https_compatible=True)

    def idle(self) -> None:
        """No request is under way: the listener cancels ``scope`` unless one starts in time."""
        self.idle_since = trio.current_time()

    def busy(self) -> None:
        self.idle_since = math.inf

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await wait_readable(self._socket)
            try:
                return self._socket.recv(max_bytes or READ_SIZE)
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
