"""A store's database for callers outside Trio: one connection for each process, used in turns."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from ..errors import AmbientError
from .drivers.driver import Driver, InDoubt, Transaction, Unavailable
from .store import driver_for

T = TypeVar("T")


class BlockingDatabase:
    """Safe across threads and forks. It connects when it needs to."""

    def __init__(self, location: str) -> None:
        driver = driver_for(location)
        self.name = driver.name
        self.has_opened = False  # so the store's tables exist
        self._is_closed = False
        # A file's path is made absolute, since a server may change its directory later.
        self._location = str(driver.files[0]) if driver.files else location
        # By process id, since some servers fork without running Python's hooks. A child neither
        # uses nor closes its parent's connection.
        self._connections: dict[int, _Connection] = {}
        weakref.finalize(self, _disconnect, self._connections).atexit = False
        with _databases_lock:
            _databases.add(self)

    def read(self, fn: Callable[[Transaction], T]) -> T:
        return self._run(fn, (), False)

    def write(self, fn: Callable[[Transaction], T], locks: Sequence[int] = ()) -> T:
        """It takes effect once at most. After ``store.unavailable``, it may have."""
        return self._run(fn, locks, True)

    def check_open(self) -> None:
        if self._is_closed:
            raise AmbientError("store.closed", f"the client of {self.name} has been closed")

    def close(self) -> None:
        with self._connection().lock:
            self._is_closed = True
            _disconnect(self._connections)

    def _connection(self) -> "_Connection":
        pid = os.getpid()
        return self._connections.get(pid) or self._connections.setdefault(pid, _Connection())

    def _run(self, fn: Callable[[Transaction], T], locks: Sequence[int], writes: bool) -> T:
        connection, called_at = self._connection(), time.monotonic()
        with connection.lock:
            self.check_open()
            # Those who waited behind a failure share it, or the last would wait out all timeouts.
            if connection.failed_at <= called_at:
                try:
                    if connection.driver is None:
                        connection.driver = self._open()
                    elif connection.driver.broadcasts:  # a server may have dropped it meanwhile
                        with suppress(_NotCommitted):
                            return _commit(connection.driver, fn, locks, writes)
                    return _commit(connection.driver, fn, locks, writes)
                except Unavailable as cause:
                    connection.failure = f"{self.name} is unavailable: {cause}"
                except AmbientError as error:
                    if error.code != "store.unavailable":
                        raise
                    connection.failure = error.message
                connection.failed_at = time.monotonic()
            raise AmbientError("store.unavailable", connection.failure)

    def _open(self) -> Driver:
        driver = driver_for(self._location, may_share=True)
        try:
            driver.open(True, None)
        except BaseException:
            driver.close()
            raise
        self.has_opened = True
        return driver


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.driver: Driver | None = None
        self.failed_at = -math.inf
        self.failure = ""


def _disconnect(connections: dict[int, _Connection]) -> None:
    if (connection := connections.get(os.getpid())) and (driver := connection.driver):
        connection.driver = None
        driver.close()


class _NotCommitted(Unavailable):
    """The transaction certainly had no effect, so it may be tried again."""


def _commit(
    driver: Driver, fn: Callable[[Transaction], T], locks: Sequence[int], writes: bool
) -> T:
    try:
        with driver.transaction(locks, writes, None) as tx:
            result = fn(tx)
    except Unavailable as cause:
        if not (isinstance(cause, InDoubt) and cause.was_committed()):
            raise _NotCommitted(cause) from None
    return result


# SQLite keeps a record of its locks for the whole process. A child that inherited one would take no
# locks of its own, even on a new connection. So every connection is closed just before a fork.
_databases: weakref.WeakSet[BlockingDatabase] = weakref.WeakSet()
_databases_lock = threading.Lock()
_held_during_fork = ExitStack()


def _before_fork() -> None:
    _databases_lock.acquire()
    for database in list(_databases):
        _held_during_fork.enter_context(database._connection().lock)
        _disconnect(database._connections)


def _after_fork() -> None:
    _held_during_fork.close()
    _databases_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
