"""What the store needs of a database. All of it blocks, and runs in the store's thread."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Row = tuple[Any, ...]


class Unavailable(Exception):
    """The transaction failed for a reason that may pass: a full disk, a lock, a lost server."""


class Transaction:
    """Takes PostgreSQL's dialect with ``?`` for parameters. SQLite ignores ``FOR UPDATE``."""

    def __init__(
        self, execute: Callable[[str, Sequence[object]], list[Row]], now: float, began: float
    ) -> None:
        self._execute = execute
        self.now = now  # the database's clock, in seconds since the epoch
        self.began = began  # this process's monotonic clock, read no later than `now`
        self.woken: set[int] = set()  # topics whose workers are told of work after the commit

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self._execute(sql, parameters)

    def one(self, sql: str, *parameters: object) -> Row | None:
        return next(iter(self._execute(sql, parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.one(sql, *parameters)
        return None if row is None else row[0]


class Driver(Protocol):
    name: str  # for messages, so without any password
    poll_interval: float

    def open(self, create: bool, wake: Callable[[int | None], None]) -> None:
        """Connect and migrate. ``wake`` hears other processes' topics; ``None`` means any."""

    def transaction(
        self, locks: Collection[int], writes: bool
    ) -> AbstractContextManager[Transaction]:
        """Commits durably on exit, and excludes all others that name one of ``locks``."""

    def interrupt(self) -> None:
        """Make a transaction under way fail soon. Called from another thread; does not block."""

    def close(self) -> None: ...


def marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
