"""SQLite: one file, in WAL mode, synced at every commit."""

import itertools
import json
import math
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from ...errors import AmbientError
from .. import schema
from .driver import Answer, Dialect, NoRoom, Row, Transaction, Unavailable, insert_statement

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"TrAm")
MIN_VERSION = (3, 35)

_LOCK_WAIT_SECONDS = 5.0
_MIGRATION_WAIT_SECONDS = 600.0  # another process may be migrating a large store
_REWRITE_WAIT_SECONDS = 30.0
_LOOK_EVERY_SECONDS = 0.05
_MAX_ROWS = 32
# Without `fullfsync`, a sync on macOS leaves the data in the drive's cache.
_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "foreign_keys = ON")
# A quota or a limit on a file's size shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)

_DIALECT = Dialect(
    {
        "in_list": "IN (SELECT value FROM json_each(?))",
        # A transaction here holds the only write lock, so it needs none on rows.
        "for_update": "",
        "for_share": "",
        "skip_locked": "",
        "name": "TEXT",
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "number_key": "INTEGER PRIMARY KEY",
        "run_numbers": "CREATE TABLE IF NOT EXISTS ambient_run_numbers AS SELECT 0 AS last",
    },
    indexed_by="INDEXED BY {index}",
)
spell = lru_cache(maxsize=256)(_DIALECT.spell)


@lru_cache(maxsize=256)
def _insert(
    table: str, columns: tuple[str, ...], count: int, on_conflict: str, returning: str
) -> str:
    row = f"({', '.join('?' * len(columns))})"
    values = f"VALUES {', '.join([row] * count)}"
    return insert_statement(table, columns, values, on_conflict, returning)


class SqliteTransaction(Transaction):
    is_postgres = False

    def __init__(self, connection: sqlite3.Connection, now: float | None) -> None:
        super().__init__(time.monotonic(), now)
        self._connection = connection

    def ask(self, sql: str, *parameters: object) -> Answer:
        values = [json.dumps(each) if type(each) is list else each for each in parameters]
        return self._connection.execute(spell(sql), values).fetchall().copy

    def ask_each(self, sql: str, rows: Sequence[Sequence[object]]) -> Answer:
        execute = self._connection.cursor().execute
        return [found for row in rows for found in execute(spell(sql), row)].copy

    def insert(
        self,
        table: str,
        columns: tuple[str, ...],
        rows: Sequence[Sequence[object]],
        *,
        on_conflict: str = "",
        returning: str = "",
    ) -> Answer:
        # Many rows to a statement, since each statement releases the GIL and waits to get it back.
        returned: list[Row] = []
        while rows:
            # Only powers of two, so that SQLite's cache of prepared statements holds them all.
            count = min(1 << (len(rows).bit_length() - 1), _MAX_ROWS)
            values = [*itertools.chain.from_iterable(rows[:count])]
            sql = _insert(table, columns, count, on_conflict, returning)
            returned += self._connection.execute(sql, values)
            rows = rows[count:]
        return returned.copy

    def ask_for_run_numbers(self, count: int) -> Callable[[int], Sequence[int]]:
        def take(used: int) -> Sequence[int]:
            last = self.value("UPDATE ambient_run_numbers SET last = last + ? RETURNING last", used)
            return range(last - used + 1, last + 1)

        return take

    def _read_clock(self) -> float:
        return time.time()


class SqliteDriver:
    broadcasts = False
    started_at = -math.inf

    def __init__(self, path: Path, *, may_share: bool = False) -> None:
        """With ``may_share``, a file that has an application's tables may become a store too."""
        self._path = path
        self._may_share = may_share
        self.name = repr(str(path))
        self.files = [Path(f"{path.absolute()}{end}") for end in ("", "-wal", "-shm", "-journal")]
        self._connection: sqlite3.Connection | None = None
        self._guard = WalGuard()
        self._hear: Callable[[str | None], None] = lambda message: None
        self._data_version = None
        self._next_look = 0.0
        self._interrupted = False

    def open(self, create: bool, hear: Callable[[str | None], None] | None) -> None:
        if not create and not self._path.exists():
            raise schema.not_found(self.name)
        self._hear = hear or self._hear
        try:
            # For its owner alone. SQLite gives the files beside it the same permissions.
            with suppress(FileExistsError):
                self._path.resolve().touch(0o600, exist_ok=False)
            # SQLite's own wait for a lock backs off and cannot be interrupted, so keep it short.
            self._connection = sqlite3.connect(
                self._path,
                timeout=0.01,
                isolation_level=None,
                cached_statements=256,
                check_same_thread=False,  # a `Client` is used by one thread after another
            )
            self._check_library()
            version = self._version()  # before any write, since it may be another program's file
            if not version and not create:
                raise schema.not_found(self.name)
            for pragma in _PRAGMAS:
                self._execute_when_free(f"PRAGMA {pragma}")
            # A read creates the WAL file, which must exist for the guard to lock it.
            self._version()
            self._guard.open(self._execute_when_free("PRAGMA database_list")[0][2])
            if version < schema.VERSION:
                self._migrate(_MIGRATION_WAIT_SECONDS if version else _LOCK_WAIT_SECONDS)
            self.look_for_changes()
        except (sqlite3.Error, OSError, Unavailable) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise self._foreign() from error
            raise AmbientError("store.unavailable", f"cannot open {self.name}: {error}") from error

    @contextmanager
    def transaction(
        self,
        locks: Collection[int],
        writes: bool,
        now: float | None,
        patience: float = _LOCK_WAIT_SECONDS,
    ) -> Iterator[Transaction]:
        assert self._connection is not None
        try:
            try:
                if writes:
                    self._when_free(self._begin_writing, patience)
                else:
                    self._connection.execute("BEGIN")
                yield SqliteTransaction(self._connection, now)
                self._connection.commit()
            finally:
                self._connection.rollback()
                self._guard.release()
        except (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except (sqlite3.Error, OSError) as error:
            is_full = getattr(error, "sqlite_errorcode", None) in _NO_ROOM
            raise (NoRoom if is_full else Unavailable)(str(error)) from error

    def rewrite(self) -> None:
        """Open the file, rid it and its log of the bytes of all deleted rows, and close it.

        ``secure_delete`` would not do: it slows every write, and misses what was deleted without
        it, as by an older release or through the application's own connection.
        """
        try:
            self.open(False, None)
            for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
                self._when_free(partial(self._execute_alone, statement), _REWRITE_WAIT_SECONDS)
        except (sqlite3.Error, OSError, Unavailable) as error:
            message = f"the rows are deleted, but {self.name} could not be rewritten: {error}"
            raise AmbientError("store.unavailable", message) from error
        finally:
            self.close()

    def look_for_changes(self) -> float:
        """Polling is the only way to learn of another process's commits. It reads no table."""
        assert self._connection is not None
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS
            with suppress(sqlite3.Error):  # the next transaction reports any outage
                [(version,)] = self._connection.execute("PRAGMA data_version")
                if self._data_version not in (version, None):
                    self._hear(None)
                self._data_version = version
        return _LOOK_EVERY_SECONDS

    def interrupt(self) -> None:
        self._interrupted = True
        if self._connection is not None:
            with suppress(sqlite3.ProgrammingError):  # it closed meanwhile
                self._connection.interrupt()

    def close(self) -> None:
        self._guard.close()
        if self._connection is not None:
            self._connection.close()

    def _begin_writing(self) -> None:
        assert self._connection is not None
        self._guard.acquire_nowait()
        try:
            self._connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error:
            self._guard.release()
            raise

    def _execute_alone(self, sql: str) -> None:
        assert self._connection is not None
        self._guard.acquire_nowait()
        try:
            for is_busy, *_ in self._connection.execute(sql).fetchall():
                if is_busy:  # a checkpoint says so in its result
                    raise BlockingIOError
        finally:
            self._guard.release()

    def _execute_when_free(self, sql: str) -> list[Row]:
        assert self._connection is not None
        return self._when_free(partial(self._connection.execute, sql)).fetchall()

    def _when_free(self, fn: Callable[[], T], patience: float = _LOCK_WAIT_SECONDS) -> T:
        give_up = time.monotonic() + patience
        while True:
            try:
                return fn()
            except BlockingIOError:
                pass
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            if self._interrupted or time.monotonic() > give_up:
                raise Unavailable("database is locked")
            time.sleep(0.001)

    def _check_library(self) -> None:
        try:
            self._execute_when_free("SELECT json('1')")
        except sqlite3.OperationalError as error:
            has_json = "no such function" not in str(error)
        else:
            has_json = True
        if sqlite3.sqlite_version_info < MIN_VERSION or not has_json:
            raise AmbientError(
                "store.unsupported",
                "a store needs SQLite 3.35 or later, with its JSON functions, "
                f"and this Python has {sqlite3.sqlite_version}",
            )

    def _version(self) -> int:
        [(application, version, tables)] = self._execute_when_free(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if application != APPLICATION_ID and (
            application or version or (tables and not self._may_share)
        ):
            raise self._foreign()
        schema.check_version(version, self.name)
        return int(version)

    def _migrate(self, patience: float) -> None:
        with self.transaction((), True, None, patience) as tx:
            schema.migrate(tx, self._version())  # read again: another process may have been first
            tx.run(f"PRAGMA application_id = {APPLICATION_ID}")
            tx.run(f"PRAGMA user_version = {schema.VERSION}")

    def _foreign(self) -> AmbientError:
        return AmbientError(
            "store.foreign",
            f"{self.name} is not a trio_ambient store, and was left untouched. To keep a store "
            "in your application's own database, open that once with trio_ambient.client.Client",
        )


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    backported = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not backported


class WalGuard:
    """Avoids SQLite's "WAL-reset bug", which can lose committed writes.

    The bug needs one connection to commit while another starts a checkpoint. SQLite checkpoints at
    the end of a commit, just after it has given up its write lock. So on a version with the bug,
    our writers also hold a lock of their own until the commit has returned. Where SQLite is fixed,
    or there is no ``flock``, this does nothing.

    That lock is on the log's file. SQLite takes none on that file itself, which matters: closing
    any descriptor of a file drops all of the process's POSIX locks on it.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._held = False

    def open(self, database_file: str) -> None:
        if sys.platform != "win32" and has_wal_reset_bug(sqlite3.sqlite_version_info):
            self._descriptor = os.open(f"{database_file}-wal", os.O_RDONLY)

    def acquire_nowait(self) -> None:
        """Raises ``BlockingIOError`` if another connection is writing."""
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._held = True

    def release(self) -> None:
        if self._descriptor is not None and self._held:
            self._held = False
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
