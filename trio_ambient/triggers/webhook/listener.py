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
        self._changed = trio.lowlevel.ParkingLot()

    async def accept(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        """Accept until cancelled. Each connection is a task in ``nursery``, and closes with it."""
        nursery.start_soon(self._evict_idle)
        while True:
            # At the cap, newcomers wait in the kernel's backlog and cost us nothing.
            while len(self._connections) >= self._limits.max_connections:
                await self._changed.park()
            await trio.lowlevel.wait_readable(listening)
            try:
                self._accept_waiting(listening, nursery)
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    logger.error("cannot accept a connection: %s", error.strerror)
                    await trio.sleep(0.1)

    def _accept_waiting(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        """Usually ends by raising ``BlockingIOError``."""
        while len(self._connections) < self._limits.max_connections:
            connection = Connection(listening.accept()[0], self._limits, self._tls)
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

    async def _evict_idle(self) -> None:
        # One timer for all. Moving a cancel scope's deadline twice per request is too dear.
        patience = self._limits.header_timeout
        while True:
            while not self._connections:
                await self._changed.park()
            now = trio.current_time()
            soonest = now + patience
            for connection in self._connections:
                if connection.idle_until <= now:
                    connection.scope.cancel("no request arrived in time")
                else:
                    soonest = min(soonest, connection.idle_until)
            await trio.sleep_until(max(soonest, now + patience / 20))
