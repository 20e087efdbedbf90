"""One file, in WAL mode, synced at every commit."""

import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from ...errors import AmbientError
from . import schema
from .driver import Row, Transaction, Unavailable

APPLICATION_ID = int.from_bytes(b"TrAm")

_LOCK_WAIT_SECONDS = 5.0


@lru_cache(maxsize=256)
def _translate(sql: str) -> str:
    # A transaction here holds the only write lock, so it needs none on rows.
    return re.sub(r"FOR UPDATE( SKIP LOCKED)?", "", sql)


class SqliteDriver:
    poll_interval = 0.25  # the only way to learn of another process's triggers

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = repr(str(path))
        self._connection: sqlite3.Connection | None = None
        self._interrupted = False

    def open(self, create: bool, wake: Callable[[int | None], None]) -> None:
        if not create and not self._path.exists():
            raise schema.not_found(self.name)
        try:
            # SQLite's own wait for a lock backs off and cannot be interrupted, so keep it short.
            self._connection = sqlite3.connect(self._path, timeout=0.01, isolation_level=None)
            version = self._version()  # before anything that would write to a stranger's file
            if not version and not create:
                raise schema.not_found(self.name)
            outdated = any(schema.statements_after(version, self.name, serial=""))
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                self._execute_when_free(f"PRAGMA {pragma}")
            if outdated:
                self._migrate()
        except (sqlite3.Error, Unavailable) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise self._foreign() from error
            raise AmbientError("store.unavailable", f"cannot open {self.name}: {error}") from error

    @contextmanager
    def transaction(self, locks: Collection[int], writes: bool) -> Iterator[Transaction]:
        assert self._connection is not None
        try:
            try:
                self._execute_when_free("BEGIN IMMEDIATE" if writes else "BEGIN")
                began = time.monotonic()
                yield Transaction(self._execute, time.time(), began)
                self._connection.commit()
            finally:
                self._connection.rollback()
        except (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.Error as error:
            raise Unavailable(str(error)) from error

    def interrupt(self) -> None:
        self._interrupted = True
        if self._connection is not None:
            with suppress(sqlite3.ProgrammingError):  # it closed meanwhile
                self._connection.interrupt()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        assert self._connection is not None
        return self._connection.execute(_translate(sql), parameters).fetchall()

    def _execute_when_free(self, sql: str) -> list[Row]:
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                return self._execute(sql)
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or self._interrupted or time.monotonic() > give_up:
                    raise
            time.sleep(0.001)

    def _version(self) -> int:
        [(application, version, tables)] = self._execute_when_free(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if application != APPLICATION_ID and (application or version or tables):
            raise self._foreign()
        return int(version)

    def _migrate(self) -> None:
        serial = "INTEGER PRIMARY KEY AUTOINCREMENT"
        with self.transaction((), writes=True) as tx:
            # Read again under the lock: another process may have been first.
            for statement in schema.statements_after(self._version(), self.name, serial=serial):
                tx.all(statement)
            tx.all(f"PRAGMA application_id = {APPLICATION_ID}")
            tx.all(f"PRAGMA user_version = {schema.VERSION}")

    def _foreign(self) -> AmbientError:
        return AmbientError(
            "store.foreign", f"{self.name} is not a trio_ambient store, and was left untouched"
        )
