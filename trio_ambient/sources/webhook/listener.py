"""The accept loop. A connection's failure stays in that connection."""

import errno
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable

import trio

from ..._nursery import leaves
from .connection import Connection
from .limits import Limits
from .routes import Routes

logger = logging.getLogger("trio_ambient.triggers.webhook")

Engine = Callable[[Connection, Routes], Awaitable[None]]

# How long a connection may be idle while a new client waits for its place. It is not 0, because
# a client that has only just connected, or been answered, is probably sending its next request.
IDLE_SECONDS_WHEN_FULL = 1.0

_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}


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
            connection = Connection(sock, self._limits, self._tls, self._others_are_waiting)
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
