"""PostgreSQL through synchronous psycopg, whose async form needs asyncio."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from ...errors import AmbientError
from . import schema
from .driver import Row, Transaction, Unavailable

Connection = psycopg.Connection[Row]

_CHANNEL = "trio_ambient"
_MIGRATION_LOCK = int.from_bytes(b"TrAmbSch")
_HUNG_SECONDS = 20.0

_CONNECT_DEFAULTS = {
    "application_name": "trio_ambient",
    "connect_timeout": 3,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}

# A replica that freezes inside a transaction must not keep its locks from the rest.
# A queue's size swings faster than its statistics: a plan made while it was empty would scan it
# once it is full. Every statement here has an index, so the other plans are ruled out.
_SETTINGS = """
SET idle_in_transaction_session_timeout = '2s'; SET statement_timeout = '15s';
SET default_transaction_isolation = 'read committed'; SET jit = off;
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
SET enable_hashjoin = off; SET enable_mergejoin = off
"""


def _parse(url: str) -> dict[str, Any]:
    # psycopg's messages quote the URL, and a stray "@" or "/" moves part of a password into the
    # host, the port or the database's name, which are then quoted too.
    with suppress(psycopg.Error, UnicodeError):
        found = conninfo_to_dict(url)
        ports = str(found.get("port", "")).replace(",", "") or "0"
        if ports.isdigit() and "@" not in f"{found.get('host')}{found.get('dbname')}":
            return _CONNECT_DEFAULTS | found | {"autocommit": True}
    raise AmbientError(
        "store.bad_url", "the PostgreSQL URL is malformed: percent-encode any @ / % in its password"
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _configure(connection: Connection) -> None:
    connection.execute(_SETTINGS)


def _execute(cursor: psycopg.Cursor[Row], sql: str, parameters: Sequence[object]) -> list[Row]:
    cursor.execute(sql.replace("?", "%s"), parameters)
    return cursor.fetchall() if cursor.rownumber is not None else []


class PostgresDriver:
    poll_interval = 1.0  # behind LISTEN, in case a notification is lost

    def __init__(self, url: str) -> None:
        self._options = _parse(url)
        where = ":".join(str(self._options.get(part, "")) for part in ("host", "port"))
        self.name = f"PostgreSQL at {where.rstrip(':')}/{self._options.get('dbname', '')}"
        self._pool = ConnectionPool[Connection](
            kwargs=self._options,
            configure=_configure,
            min_size=1,
            num_workers=1,
            timeout=1.0,
            reconnect_timeout=1.0,  # we retry; the pool's own backoff would grow to minutes
            open=False,
        )
        self._closing = threading.Event()
        self._listener: threading.Thread | None = None
        self._in_use = threading.Lock()
        self._active: tuple[socket.socket, float] | None = None
        self._backend = 0

    def open(self, create: bool, wake: Callable[[int | None], None]) -> None:
        try:
            with psycopg.connect(**self._options) as connection, self._interruptible(connection):
                self._migrate(connection, create)
        except psycopg.Error as error:
            message = f"cannot open {self.name}: {_first_line(error)}"
            raise AmbientError("store.unavailable", message) from None
        self._pool.open()
        self._listener = threading.Thread(
            target=self._listen, args=(wake,), name="trio_ambient listener", daemon=True
        )
        self._listener.start()

    @contextmanager
    def transaction(self, locks: Collection[int], writes: bool) -> Iterator[Transaction]:
        # All locks first and in order, so that two replicas cannot each hold what the other needs.
        locking = "".join(f"SELECT pg_advisory_xact_lock({lock:d});" for lock in sorted(locks))
        try:
            with self._pool.connection() as connection, self._interruptible(connection):
                self._backend = connection.info.backend_pid
                cursor = connection.cursor()
                began = time.monotonic()
                cursor.execute(f"BEGIN; {locking} SELECT date_part('epoch', clock_timestamp())")
                [(now,)] = cursor.set_result(-1).fetchall()
                tx = Transaction(partial(_execute, cursor), now, began)
                yield tx
                notices = "".join(f"NOTIFY {_CHANNEL}, '{topic:d}';" for topic in tx.woken)
                cursor.execute(f"{notices} COMMIT", prepare=False)
        except (psycopg.DataError, psycopg.IntegrityError, psycopg.ProgrammingError):
            raise
        except psycopg.Error as error:
            raise Unavailable(_first_line(error)) from None

    def interrupt(self) -> None:
        # Unlike a cancel request, this needs no answer from the server.
        with self._in_use, suppress(OSError):
            if self._active is not None:
                self._active[0].shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closing.set()
        self._pool.close(timeout=0.2)
        if self._listener is not None:
            self._listener.join(0.2)

    @contextmanager
    def _interruptible(self, connection: Connection) -> Iterator[None]:
        # A copy of the descriptor, since libpq may close its own and the number be reused.
        with socket.socket(fileno=os.dup(connection.fileno())) as copy:
            self._active = (copy, time.monotonic())
            try:
                yield
            finally:
                with self._in_use:
                    self._active = None

    def _migrate(self, connection: Connection, create: bool) -> None:
        connection.execute("SET statement_timeout = '60s'")
        with connection.transaction():
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
            if connection.execute("SELECT to_regclass('ambient_schema')").fetchone() == (None,):
                if not create:
                    raise schema.not_found(self.name)
                connection.execute("CREATE TABLE ambient_schema AS SELECT 0 AS version")
            [(version,)] = connection.execute("SELECT version FROM ambient_schema")
            serial = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
            for statement in schema.statements_after(version, self.name, serial=serial):
                connection.execute(statement)
            if version < schema.VERSION:
                connection.execute("UPDATE ambient_schema SET version = %s", [schema.VERSION])

    def _listen(self, wake: Callable[[int | None], None]) -> None:
        """Pass on other replicas' notices, and meanwhile watch for a transaction that hangs."""
        while self._keep_watch(0):
            # The transactions report an outage. Until it is over, polling covers for us.
            with suppress(psycopg.Error), psycopg.connect(**self._options) as connection:
                connection.execute(f"LISTEN {_CHANNEL}")
                wake(None)
                while self._keep_watch(0):
                    for notice in connection.notifies(timeout=0.05):
                        if notice.pid != self._backend and notice.payload.isdecimal():
                            wake(int(notice.payload))
            self._keep_watch(0.5)

    def _keep_watch(self, seconds: float) -> bool:
        active = self._active
        if active is not None and time.monotonic() - active[1] > _HUNG_SECONDS:
            self.interrupt()
        return not self._closing.wait(seconds)
